#include "cuda/instructions.h"

#include <algorithm>
#include <cmath>

#include "pixel/color.h"

namespace torchaug::cuda {
namespace {

class Encoder {
 public:
  Encoder(const Stage& stage, Upload& upload, PixelTask& task)
      : stage_(stage),
        upload_(upload),
        program_(upload.schedule.program),
        task_(task),
        channel_count_(stage.input.format.channels),
        is_byte_(!stage.input.format.is_float()) {}

  void encode() {
    int op = stage_.first_op;
    const Record selection = find_fetch_selection(program_, stage_);
    if (selection) {
      task_.input_channels = upload_.to_device(append_selection(selection));
      op = program_.ops[op].next;
    }
    task_.fetched_channels = channel_count_;
    task_.instructions = upload_.to_device(upload_.allocate<Instruction>(0));

    const bool has_fill = stage_.pad_mode == PadMode::kConstant && stage_.is_padded();
    if (has_fill && !stage_.fills_last) encode_padding(selection);
    for (; op != kNone; op = program_.ops[op].next) encode_point_op(program_.ops[op]);
    if (has_fill && stage_.fills_last) encode_padding({});
  }

 private:
  // `rounding` applies to uint8 only. `append_payload()` appends what follows the instruction.
  template <class AppendPayload>
  void emit(Opcode opcode, Rounding rounding, double first, double second, AppendPayload append_payload) {
    const size_t start = upload_.get_size();
    Instruction* const instruction = upload_.allocate<Instruction>(1);
    const bool is_byte_input = is_byte_;
    append_payload();
    const auto stride = int((upload_.get_size() - start) / sizeof(Instruction));
    *instruction = {opcode, is_byte_ ? rounding : Rounding::kNone, is_byte_input, stride, float(first), float(second)};
    ++task_.instruction_count;
  }
  void emit(Opcode opcode, Rounding rounding, double first = 0, double second = 0) {
    emit(opcode, rounding, first, second, [] {});
  }

  double get_white() const { return is_byte_ ? 255 : 1; }
  double to_threshold(double fraction) const { return is_byte_ ? to_threshold_level(fraction) : fraction; }

  const ChannelValues* append_selection(Record record) {
    channel_count_ = int(record.list().size());
    return upload_.append_channel_values(channel_count_, [&](int channel) { return record.list()[channel]; });
  }

  void append_statistics() {
    const ScheduledStage& producer = upload_.schedule.stages[stage_.input.stage];
    const Format& format = stage_.input.format;
    const float mean_scale = float((is_byte_ ? 1 : kSumUnit) / (double(format.height) * format.width));
    upload_.append(StatisticsPayload{upload_.device + producer.statistics_offset, channel_count_, mean_scale});
  }

  // `selection`, if set, maps the present channels to those of the record's list.
  void emit_fill(Opcode opcode, Rect rect, Record record, Record selection) {
    emit(opcode, Rounding::kNone, 0, 0, [&] {
      upload_.append(rect);
      upload_.append_channel_values(channel_count_, [&](int channel) {
        const auto value = float(record.for_channel(selection ? int(selection.list()[channel]) : channel));
        return is_byte_ ? std::nearbyint(clamp_nan_to_low(value, 0.f, 255.f)) : value;
      });
    });
  }

  void encode_padding(Record selection) {
    const Rect unpadded{stage_.rows.unpadded_outputs(), stage_.columns.unpadded_outputs()};
    emit_fill(Opcode::kFillOutside, unpadded, stage_.pad, selection);
  }

  void encode_normalization(std::span<const double> means_then_stds) {
    emit(Opcode::kNormalize, Rounding::kNone, 0, 0, [&] {
      for (int first = 0; first < channel_count_; first += kChannelGroup) {
        const int count = std::min(channel_count_ - first, kChannelGroup);
        upload_.append_channel_values(count, [&](int index) { return means_then_stds[first + index]; });
        upload_.append_channel_values(count,
                                      [&](int index) { return 1 / means_then_stds[channel_count_ + first + index]; });
      }
    });
  }

  void encode_conversion(ConvertStep step) {
    const bool is_byte_output = to_enum<DType>(step.dtype) == DType::kUint8;
    if (is_byte_output == is_byte_) return;  // half precision is rounded by the store
    const double scale = !step.scale ? 1 : is_byte_output ? 255 : 1.0 / 255;
    emit(Opcode::kScale, Rounding::kClampAndRound, scale, 0, [&] { is_byte_ = is_byte_output; });
  }

  void encode_point_op(const PointOp& op) {
    const Record record = op.record;
    const auto emit_with_image = [&](Opcode opcode, Rounding rounding, double weight, const FrameSequenceView& image,
                                     Rect rect) {
      const bool holds_words =
          op.other != kNone && program_.others[op.other].stage != kNone && is_rgb(program_.others[op.other].format);
      emit(opcode, rounding, weight, 0, [&] { upload_.append(ImagePayload{image, rect, holds_words}); });
    };
    const auto locate_other = [&] { return upload_.locate_source(program_.others[op.other]); };

    switch (record.op()) {
      case Op::kBrightness:
        return emit(Opcode::kBrightness, Rounding::kRound, record.as<BrightnessStep>().factor);
      case Op::kContrast:
        return emit(Opcode::kContrast, Rounding::kRound, record.as<ContrastStep>().factor, 0,
                    [&] { append_statistics(); });
      case Op::kSaturation:
        if (channel_count_ == 3) emit(Opcode::kSaturation, Rounding::kRound, record.as<SaturationStep>().factor);
        return;
      case Op::kHue: {
        const HueTurn turn = HueTurn::of(record.as<HueStep>().turns);
        if (channel_count_ == 3) emit(Opcode::kHue, Rounding::kRound, turn.sixths, turn.thirds);
        return;
      }
      case Op::kOffset:
        return emit(Opcode::kOffset, Rounding::kRound, 0, 0, [&] {
          upload_.append_channel_values(channel_count_,
                                        [&](int channel) { return record.for_channel(channel) * get_white(); });
        });
      case Op::kLookup:
        return emit(Opcode::kLookup, Rounding::kNone, double(record.list().size() / kLookupLength), 0, [&] {
          std::ranges::transform(record.list(), upload_.allocate<float>(record.list().size()), [&](double fraction) {
            const float entry = clamp_nan_to_low(float(fraction), 0.f, 1.f);
            return is_byte_ ? std::floor(entry * 255 + 0.5f) : entry;
          });
        });
      case Op::kSaturationValue: {
        const auto step = record.as<SaturationValueStep>();
        return emit(Opcode::kSaturationValue, Rounding::kRound, channel_count_, 0, [&] {
          upload_.append(SaturationValueMap{float(step.saturation_gain), float(step.saturation_shift),
                                            float(step.value_gain), float(step.value_shift * get_white())});
        });
      }
      case Op::kLab:
        return emit(record.as<LabStep>().inverse ? Opcode::kLabToRgb : Opcode::kRgbToLab, Rounding::kClampAndRound);
      case Op::kEqualizeTiles:
        return emit(Opcode::kEqualizeTiles, Rounding::kRound, 0, 0, [&] {
          const size_t offset = upload_.schedule.stages[&stage_ - program_.stages.data()].tile_table_offset;
          upload_.append(TilePayload{get_tile_grid(program_, stage_), upload_.scratch + offset});
        });
      case Op::kGrayscale:
        if (channel_count_ == 3) emit(Opcode::kGrayscale, Rounding::kRound);
        channel_count_ = 1;
        return;
      case Op::kChannels:
        return emit(Opcode::kSelectChannels, Rounding::kNone, 0, 0, [&] { append_selection(record); });
      case Op::kInvert:
        return emit(Opcode::kInvert, Rounding::kNone);
      case Op::kPosterize:
        return emit(Opcode::kPosterize, Rounding::kNone, 1 << int(record.as<PosterizeStep>().bits));
      case Op::kSolarize:
        return emit(Opcode::kSolarize, Rounding::kNone, to_threshold(record.as<SolarizeStep>().threshold));
      case Op::kSolarizeAdd: {
        const auto step = record.as<SolarizeAddStep>();
        return emit(Opcode::kSolarizeAdd, Rounding::kRound, to_threshold(step.threshold), step.amount * get_white());
      }
      case Op::kAutocontrast:
        return emit(Opcode::kAutocontrast, Rounding::kRound, 0, 0, [&] { append_statistics(); });
      case Op::kEqualize:
        return emit(Opcode::kEqualize, Rounding::kNone, 0, 0, [&] {
          const size_t offset = upload_.schedule.stages[stage_.input.stage].equalization_offset;
          upload_.append(StatisticsPayload{upload_.scratch + offset, channel_count_, 0});
        });
      case Op::kNormalize:
        return encode_normalization(record.list());
      case Op::kConvert:
        return encode_conversion(record.as<ConvertStep>());
      case Op::kErase:
        return emit_fill(Opcode::kFillInside, Rect::of(record.as<EraseStep>()), record, {});
      case Op::kEraseWithMean:
        return emit(Opcode::kFillWithMean, Rounding::kRound, double(record.list().size() / 4), 0, [&] {
          append_statistics();
          for (auto rest = record.list(); !rest.empty(); rest = rest.subspan(4))
            upload_.append(Rect::listed(rest.data()));
        });
      case Op::kNoise: {
        const auto step = record.as<NoiseStep>();
        return emit(Opcode::kNoise, Rounding::kClampAndRound, step.mean, step.sigma, [&] {
          upload_.append(NoisePayload{Rect::of(step), uint32_t(step.seed), step.add ? channel_count_ : 0, step.add != 0,
                                      step.clip != 0, step.per_channel != 0});
        });
      }
      case Op::kBlend:
        return emit_with_image(Opcode::kBlend, Rounding::kClampAndRound, record.as<BlendStep>().weight, locate_other(),
                               stage_.region);
      case Op::kPaste:
        return emit_with_image(Opcode::kPaste, Rounding::kNone, 0, locate_other(), Rect::of(record.as<PasteStep>()));
      case Op::kStoreValidity:
        return emit_with_image(Opcode::kStoreValidity, Rounding::kNone, 0, program_.views[op.destination], {});
      case TORCHAUG_BINDING_OPS:
      case TORCHAUG_FETCH_OPS:
        throw std::logic_error(std::string(record.layout().name) + " is not a point operation");
    }
  }

  const Stage& stage_;
  Upload& upload_;
  const Program& program_;
  PixelTask& task_;
  // The format after the instructions so far.
  int channel_count_;
  bool is_byte_;
};

}  // namespace

Record find_fetch_selection(const Program& program, const Stage& stage) {
  if (stage.max_channels <= kChannelGroup || stage.first_op == kNone) return {};
  const Record record = program.ops[stage.first_op].record;
  return record.op() == Op::kChannels ? record : Record{};
}

TileGrid get_tile_grid(const Program& program, const Stage& stage) {
  return TileGrid::from_step(program.ops[stage.first_op].record.as<EqualizeTilesStep>(), stage.input.format);
}

bool needs_general_kernel(const Program& program, const Stage& stage) {
  for (int index = stage.first_op; index != kNone; index = program.ops[index].next) {
    const Op op = program.ops[index].record.op();
    if (op == Op::kLab || op == Op::kEqualizeTiles) return true;
  }
  return false;
}

size_t get_max_instruction_bytes(const Program& program, const Stage& stage) {
  const size_t bytes_each = sizeof(Instruction) + sizeof(ImagePayload) + 2 * get_channel_list_bytes(stage.max_channels);
  // Only the first operation can be one with a list of rectangles.
  const size_t rectangle_bytes =
      stage.needs_statistic ? program.ops[stage.first_op].record.list().size() * sizeof(int) : 0;
  size_t table_bytes = 0;
  for (int op = stage.first_op; op != kNone; op = program.ops[op].next) {
    const Record record = program.ops[op].record;
    if (record.op() == Op::kLookup) table_bytes += record.list().size() * sizeof(float);
  }
  return (stage.op_count + 1) * bytes_each + rectangle_bytes + table_bytes;
}

void encode_instructions(const Stage& stage, Upload& upload, PixelTask& task) { Encoder(stage, upload, task).encode(); }

}  // namespace torchaug::cuda
