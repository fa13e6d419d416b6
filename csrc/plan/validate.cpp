#include "plan/validate.h"

#include <bit>
#include <cmath>
#include <limits>
#include <string>

#include "plan/flow.h"

namespace torchaug {
namespace {

constexpr int kMaxChannels = 1 << 20;

template <class Enum>
Enum to_checked_enum(double code, Record record, Enum last = Enum(int(Enum::kCount) - 1)) {
  return Enum(to_checked_int(code, 0, int(last), record));
}

void set_size(Format& format, double height, double width, Record record) {
  format.height = to_checked_int(height, 1, kMaxPixels, record);
  format.width = to_checked_int(width, 1, kMaxPixels, record);
  if (height * width > kMaxPixels) {
    throw Error(ErrorCode::kTooManyPixels, record.layout().name, {height, width, kMaxPixels});
  }
}

// `rect` is top, left, height and width.
void require_inside(const double (&rect)[4], const Format& format, int min_side, Record record) {
  to_checked_int(rect[2], min_side, format.height - to_checked_int(rect[0], 0, format.height, record), record);
  to_checked_int(rect[3], min_side, format.width - to_checked_int(rect[1], 0, format.width, record), record);
}

template <class Step>
Step validate_rect(Record record, const Format& format, int min_side) {
  const auto step = record.as<Step>();
  require_inside({step.top, step.left, step.height, step.width}, format, min_side, record);
  return step;
}

void require_flow(Record record, const Format& format) {
  require(format.dtype == DType::kFloat32 && format.channels == 2, record, "needs two channels of float32", format);
}

void apply_flow_to_format(Record record, Format& format) {
  const auto step = record.as<FlowStep>();
  require_flow(record, format);
  require(record.list().size() == FlowMap::kListLength, record, "has the wrong length");
  require_finite(record.list(), record);
  require_inside({step.top, step.left, step.rows, step.columns}, format, 1, record);
  set_size(format, step.height, step.width, record);
  require_inside({step.shown_top, step.shown_left, step.shown_rows, step.shown_columns}, format, 0, record);
  require(!step.scatter || FlowMap::of(record).is_axis_aligned, record, "scatters only along the axes");
}

// Sample `index` of a stacked tensor, or with -1 the whole of it.
FrameSequenceView select_frames(const TensorView& array, double index, Record record, Format& format) {
  const int is_stacked = index >= 0;
  const int rank = array.rank - is_stacked;
  require(rank == 3 || rank == 4, record, "needs a tensor of [frames,] channels, height and width");
  const int row = is_stacked ? to_checked_int(index, 0, std::min<int64_t>(array.sizes[0], INT32_MAX) - 1, record) : 0;

  const int64_t* sizes = array.sizes + array.rank - 3;
  const int64_t* strides = array.strides + array.rank - 3;
  format.dtype = array.dtype;
  format.frames = rank == 4 ? to_checked_int(double(sizes[-1]), 1, kMaxPixels, record) : 1;
  format.channels = to_checked_int(double(sizes[0]), 1, kMaxChannels, record);
  set_size(format, double(sizes[1]), double(sizes[2]), record);

  // A dimension of one may carry any stride, so give it that of a dense image.
  const int size = element_size(array.dtype);
  const View first{array.data + row * array.strides[0],
                   array.dtype,
                   format.channels,
                   format.rect(),
                   format.channels > 1 ? strides[0] : 0,
                   strides[1],
                   format.width > 1 ? strides[2] : size};
  return {first, rank == 4 ? strides[-1] : 0};
}

void require_channel_list(Record record, const Format& format) {
  const size_t count = record.list().size();
  require(count == 1 || count == size_t(format.channels), record, "needs one value, or one for each channel", format);
}

void require_color(Record record, const Format& format) {
  require(format.channels == 1 || format.channels == 3, record, "needs 1 or 3 channels", format);
}

}  // namespace

void throw_invalid_header(std::span<const double> stream) {
  throw Error(ErrorCode::kInvalidPlan,
              join_text("a record needs ", kHeaderLength, " numbers and an operation below ", int(Op::kCount), ", got ",
                        stream.size(), " numbers and operation ", stream[0]));
}

void throw_invalid_record(Record record, const char* problem, const Format* format) {
  constexpr size_t kMaxListedCount = 6;
  const std::span<const double> parameters = record.parameters();
  std::string text = join_text(record.layout().name, " ", problem, ", got ");
  if (format) {
    text += join_text(format->frames, "x", format->channels, "x", format->height, "x", format->width, " ",
                      kDTypeNames[int(format->dtype)], " and ");
  }
  text += join_text(parameters.size(), " parameters:");
  for (double value : parameters.first(std::min(parameters.size(), kMaxListedCount))) text += join_text(" ", value);
  throw Error(ErrorCode::kInvalidPlan, parameters.size() > kMaxListedCount ? text + " ..." : text);
}

void throw_out_of_range(Record record, double value, int64_t low, int64_t high) {
  throw Error(ErrorCode::kIntegerOutOfRange, record.layout().name, {value, double(low), double(high)});
}

void apply_to_format(Record record, Format& format) {
  switch (record.op()) {
    case Op::kCrop: {
      const auto crop = validate_rect<CropStep>(record, format, 1);
      set_size(format, crop.height, crop.width, record);
      break;
    }
    case Op::kPad: {
      const auto pad = record.as<PadStep>();
      for (double side : {pad.left, pad.top, pad.right, pad.bottom}) to_checked_int(side, 0, kMaxPixels, record);
      to_checked_enum<PadMode>(pad.mode, record);
      require_channel_list(record, format);
      set_size(format, format.height + pad.top + pad.bottom, format.width + pad.left + pad.right, record);
      break;
    }
    case Op::kShift: {
      const auto shift = record.as<ShiftStep>();
      for (double amount : {shift.right, shift.down}) to_checked_int(amount, -kMaxPixels, kMaxPixels, record);
      to_checked_enum<PadMode>(shift.mode, record);
      require_channel_list(record, format);
      break;
    }
    case Op::kResize: {
      const auto resize = record.as<ResizeStep>();
      to_checked_enum<Filter>(resize.filter, record);
      set_size(format, resize.height, resize.width, record);
      break;
    }
    case Op::kWarp: {
      const auto warp = record.as<WarpStep>();
      to_checked_enum(warp.filter, record, Filter::kBicubic);
      to_checked_enum<Border>(warp.border, record);
      require_channel_list(record, format);
      set_size(format, warp.height, warp.width, record);
      break;
    }
    case Op::kConvolve: {
      const auto convolve = record.as<ConvolveStep>();
      require(to_checked_enum<PadMode>(convolve.mode, record) != PadMode::kConstant, record, "has no fill");
      const int64_t count = record.list().size();
      const int width = to_checked_int(convolve.width, 1, count - 1, record);
      require(width % 2 == 1 && count % 2 == 0 && count <= kMaxPixels, record, "needs odd sizes");
      break;
    }
    case Op::kRemap: {
      const auto remap = record.as<RemapStep>();
      to_checked_enum(remap.filter, record, Filter::kBicubic);
      to_checked_enum<Border>(remap.border, record);
      to_checked_int(remap.row_spacing, 1, kMaxPixels, record);
      require_channel_list(record, format);
      break;
    }
    case Op::kFilter2D: {
      const auto filter = record.as<Filter2DStep>();
      require(to_checked_enum<PadMode>(filter.mode, record) != PadMode::kConstant, record, "has no fill");
      const int64_t count = record.list().size();
      require(count % to_checked_int(filter.width, 1, count, record) == 0 && count % 2 == 1 && count <= kMaxPixels,
              record, "needs odd sizes");
      break;
    }
    case Op::kMedian:
      require(to_checked_int(record.as<MedianStep>().size, 1, kMaxMedianSize, record) % 2 == 1, record,
              "needs an odd size");
      break;
    case Op::kLab:
      require(!format.is_float() && format.channels == 3, record, "needs 3 channels of uint8", format);
      break;
    case Op::kEqualizeTiles:
      require(!format.is_float(), record, "needs uint8", format);
      require_color(record, format);
      to_checked_int(record.as<EqualizeTilesStep>().tile_rows, 1, kMaxTilesPerSide, record);
      to_checked_int(record.as<EqualizeTilesStep>().tile_columns, 1, kMaxTilesPerSide, record);
      break;
    case Op::kStoreValidity:
      require(format.dtype == DType::kFloat32 && format.channels <= 2, record, "needs 1 or 2 channels of float32",
              format);
      break;
    case Op::kFlow:
      apply_flow_to_format(record, format);
      break;
    case Op::kContrast:
    case Op::kSaturation:
    case Op::kHue:
    case Op::kSaturationValue:
      require_color(record, format);
      break;
    case Op::kGrayscale:
      require_color(record, format);
      format.channels = 1;
      break;
    case Op::kChannels:
      for (double index : record.list()) to_checked_int(index, 0, format.channels - 1, record);
      format.channels = to_checked_int(double(record.list().size()), 1, kMaxChannels, record);
      break;
    case Op::kOffset:
      require_channel_list(record, format);
      break;
    case Op::kLookup: {
      const size_t length = record.list().size();
      require(length == kLookupLength || length == size_t(kLookupLength) * format.channels, record,
              "needs one table of 256 values, or one for each channel", format);
      break;
    }
    case Op::kPosterize:
      to_checked_int(record.as<PosterizeStep>().bits, 0, 8, record);
      break;
    case Op::kNormalize:
      require(format.is_float() && format.dtype != DType::kUint16, record, "needs floats", format);
      require(record.list().size() == 2 * size_t(format.channels), record, "needs two values for each channel", format);
      break;
    case Op::kConvert:
      format.dtype = record.as<ConvertStep>().dtype == double(DType::kUint16)
                         ? DType::kUint16
                         : to_checked_enum(record.as<ConvertStep>().dtype, record, DType::kBfloat16);
      break;
    case Op::kErase:
      validate_rect<EraseStep>(record, format, 0);
      require_channel_list(record, format);
      break;
    case Op::kEraseWithMean:
      require(record.list().size() % 4 == 0, record, "has the wrong length");
      for (auto rest = record.list(); !rest.empty(); rest = rest.subspan(4)) {
        require_inside({rest[0], rest[1], rest[2], rest[3]}, format, 0, record);
      }
      break;
    case Op::kNoise:
      to_checked_int(validate_rect<NoiseStep>(record, format, 0).seed, 0, std::numeric_limits<int>::max(), record);
      break;
    case Op::kPaste:
      validate_rect<PasteStep>(record, format, 0);
      break;
    case TORCHAUG_BINDING_OPS:
    case Op::kFlip:
    case Op::kSharpness:
    case Op::kBrightness:
    case Op::kInvert:
    case Op::kSolarize:
    case Op::kSolarizeAdd:
    case Op::kAutocontrast:
    case Op::kEqualize:
    case Op::kBlend:
      break;
  }
}

FrameSequenceView validate_frames(Record record, std::span<const TensorView> arrays, Format& format) {
  const auto step = record.as<LoadStep>();
  const TensorView& array = arrays[to_checked_int(step.tensor, 0, int64_t(arrays.size()) - 1, record)];
  return select_frames(array, step.index, record, format);
}

File validate_file(Record record, std::span<const TensorView> arrays, FrameSequenceView& pixels, Format& format) {
  const auto step = record.as<DecodeStep>();
  const int input = to_checked_int(step.tensor, 0, int64_t(arrays.size()) - 1, record);
  const int reduction = to_checked_int(step.reduction, 0, 8, record);
  require(std::popcount(unsigned(reduction)) <= 1, record, "reduces only by 2, 4 or 8");
  format = {DType::kUint8, 1, 3};
  set_size(format, step.height, step.width, record);
  File file{input,
            0,
            {},
            format.height,
            format.width,
            {to_checked_int(step.orientation, 1, 8, record)},
            reduction ? reduction : 8,
            !reduction};
  if (reduction) set_size(format, file.reduced(file.height), file.reduced(file.width), record);

  const TensorView& array = arrays[input];
  require(array.dtype == DType::kUint8, record, "needs bytes");
  if (array.rank == 1) {
    require(array.strides[0] == 1, record, "needs contiguous bytes");
    file.bytes = {array.data, size_t(array.sizes[0])};
  } else {
    Format held;
    pixels = select_frames(array, -1, record, held);
    require(held.frames == 1 && held.channels == 3, record, "needs one RGB image", held);
  }
  return file;
}

}  // namespace torchaug
