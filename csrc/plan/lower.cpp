// Fusing a plan's steps into stages. A step joins the open stage only where no pixel changes by it.
#include <vector>

#include "plan/program.h"
#include "plan/validate.h"

namespace torchaug {
namespace {

class Lowering {
 public:
  Lowering(size_t stream_length, std::span<const TensorView> inputs, std::optional<std::span<const TensorView>> outputs)
      : inputs_(inputs), outputs_(outputs) {
    // Reallocating these is a measurable cost for a batch of small images. A typical sample has 40 numbers.
    const size_t samples = stream_length / 40 + 1;
    program_.stages.reserve(2 * samples);
    program_.views.reserve(3 * samples);
    program_.ops.reserve(5 * samples);
    program_.jobs.reserve(samples);
    closed_.reserve(2 * samples);
  }

  void add(Record record) {
    if (size_t(record.buffer()) >= open_.size())
      open_.resize(std::max<size_t>(record.buffer() + 1, 2 * open_.size()), kNone);
    switch (record.op()) {
      case Op::kLoad:
        return load(record);
      case Op::kDecode:
        return decode(record);
      case Op::kFork:
        return fork(record);
      case Op::kStore:
        return store(record);
      case Op::kCheckRange:
        return add_range_check(record);
      case TORCHAUG_FETCH_OPS:
      case TORCHAUG_COLOR_OPS:
      case TORCHAUG_FORMAT_OPS:
      case TORCHAUG_REGION_OPS:
      case Op::kCount:
        break;
    }
    const int buffer = validate_buffer(record, record.buffer());
    Format result = stage(buffer).format;
    apply_to_format(record, result);
    switch (record.op()) {
      case Op::kCrop:
      case Op::kFlip:
      case Op::kPad:
      case Op::kShift:
        add_index_map(record, buffer);
        break;
      case Op::kResize:
        if (result != stage(buffer).format) add_filter(record, buffer, result);
        break;
      case Op::kConvolve:
        add_filter(record, buffer, result);
        break;
      case Op::kWarp:
      case Op::kSharpness:
      case Op::kFlow:
      case Op::kRemap:
      case Op::kFilter2D:
      case Op::kMedian:
        if (!is_identity(stage(buffer))) restart(buffer);
        if (record.op() == Op::kRemap) add_displacement(record, buffer);
        if (record.op() == Op::kFlow && record.as<FlowStep>().source) add_mask(record, buffer);
        stage(buffer).fetch = record;
        stage(buffer).rows = Axis(result.height);
        stage(buffer).columns = Axis(result.width);
        break;
      case TORCHAUG_BINDING_OPS:
      case TORCHAUG_COLOR_OPS:
      case TORCHAUG_FORMAT_OPS:
      case TORCHAUG_REGION_OPS:
        add_point_op(record, buffer, result);
    }
    stage(buffer).format = result;
  }

  // Walks backwards, so that each stage computes only what its readers need.
  Program finish() {
    for (auto index = closed_.rbegin(); index != closed_.rend(); ++index) {
      const Stage& reader = program_.stages[*index];
      if (reader.region.empty()) continue;
      if (reader.input.stage != kNone) {
        add_required_region(reader.input,
                            reader.needs_statistic ? reader.input.format.rect() : get_input_region(reader));
      }
      for (int op = reader.first_op; op != kNone; op = program_.ops[op].next) {
        const PointOp& point_op = program_.ops[op];
        if (point_op.other != kNone)
          add_required_region(program_.others[point_op.other], get_other_region(point_op, reader.region));
      }
    }
    if (!program_.files.empty()) plan_files(program_);
    return std::move(program_);
  }

 private:
  static bool is_identity(const Stage& stage) { return stage.first_op == kNone && !stage.moves_pixels(); }

  // What a blend or a paste reads of its second image. It is never empty, so that the image's stage runs.
  static Rect get_other_region(const PointOp& op, Rect region) {
    if (op.record.op() != Op::kPaste) return region;
    const Rect pasted = Rect::of(op.record.as<PasteStep>()) & region;
    return pasted.empty() ? Rect{{region.rows.start, 1}, {region.columns.start, 1}} : pasted;
  }

  Stage& stage(int buffer) { return program_.stages[open_[buffer]]; }

  int validate_buffer(Record record, double buffer) {
    const int index = to_checked_int(buffer, 0, int64_t(open_.size()) - 1, record);
    require(open_[index] != kNone, record, "names a buffer that holds nothing");
    return index;
  }

  int source_buffer(Record record) { return validate_buffer(record, record.buffer() + record.as<ForkStep>().source); }

  void open(int buffer, const Source& input, int job) {
    open_[buffer] = int(program_.stages.size());
    program_.stages.emplace_back(input, job);
  }

  // Closing order is an order in which stages can run.
  void close(int buffer) {
    const int index = open_[buffer];
    append(program_.jobs[find_job(buffer)], index, index);
    closed_.push_back(index);
  }

  void append(Job& job, int first_stage, int last_stage) {
    (job.last_stage == kNone ? job.first_stage : program_.stages[job.last_stage].next) = first_stage;
    job.last_stage = last_stage;
  }

  int find_job(int buffer) {
    int& job = stage(buffer).job;
    while (program_.jobs[job].merged_into != kNone) job = program_.jobs[job].merged_into;
    return job;
  }

  // A stage's result is local to the thread that computed it, so its readers must be in the same job.
  void merge_jobs(int kept, int merged) {
    if (kept == merged) return;
    Job& job = program_.jobs[merged];
    append(program_.jobs[kept], job.first_stage, job.last_stage);
    job = {kNone, kNone, 0, kept};
  }

  void restart(int buffer) {
    close(buffer);
    open(buffer, {kNone, open_[buffer], stage(buffer).format}, stage(buffer).job);
  }

  // The buffer's present pixels, in a source that its later steps do not modify.
  Source snapshot(int buffer) {
    if (!is_identity(stage(buffer))) restart(buffer);
    return stage(buffer).input;
  }

  void add_required_region(const Source& source, Rect rect) {
    if (source.stage == kNone) return;
    Stage& writer = program_.stages[source.stage];
    writer.region = writer.region | rect;
    ++writer.readers;
  }

  void load(Record record) {
    Source input{int(program_.views.size()), kNone, {}};
    program_.views.push_back(validate_frames(record, inputs_, input.format));
    start_job(record, input);
  }

  void decode(Record record) {
    Source input{int(program_.views.size()), kNone, {}, int(program_.files.size())};
    File& file =
        program_.files.emplace_back(validate_file(record, inputs_, program_.views.emplace_back(), input.format));
    file.view_index = input.view_index;
    start_job(record, input);
  }

  void start_job(Record record, const Source& input) {
    program_.jobs.push_back({kNone, kNone, input.format.frames});
    open(record.buffer(), input, int(program_.jobs.size()) - 1);
  }

  void add_range_check(Record record) {
    Source& input = stage(validate_buffer(record, record.buffer())).input;
    require(input.stage == kNone && input.format.is_float(), record, "must follow the load of a float image",
            input.format);
    to_checked_int(record.as<CheckRangeStep>().slot, 0, INT32_MAX, record);
    input.range_check = record;
  }

  void fork(Record record) {
    const int source = source_buffer(record);
    const Source input = snapshot(source);
    open(record.buffer(), input, stage(source).job);
  }

  void store(Record record) {
    const int buffer = validate_buffer(record, record.buffer());
    stage(buffer).destination = bind_output(record, stage(buffer).format);
    stage(buffer).region = stage(buffer).format.rect();
    close(buffer);
    open_[buffer] = kNone;
  }

  // Returns the index of the output's clip.
  int bind_output(Record record, const Format& expected) {
    if (!outputs_) return kNone;
    Format format;
    const FrameSequenceView clip = validate_frames(record, *outputs_, format);
    require(format == expected, record, "needs a tensor with the shape and dtype of its buffer", format);
    const int size = element_size(format.dtype);
    const bool is_interleaved =
        clip.first.channel_stride == size && clip.first.column_stride == ptrdiff_t(size) * format.channels;
    require(clip.first.column_stride == size || is_interleaved, record, "needs dense rows");
    program_.views.push_back(clip);
    return int(program_.views.size()) - 1;
  }

  void add_index_map(Record record, int buffer) {
    const Stage& before = stage(buffer);
    // Crops and flips commute with point operations. Padding does not, so a fill after them is painted last.
    const bool pads = record.op() == Op::kPad || record.op() == Op::kShift;
    const bool fills = record.op() == Op::kPad && to_enum<PadMode>(record.as<PadStep>().mode) == PadMode::kConstant;
    const bool fits = !before.uses_position && (!pads || (!before.is_padded() && (before.first_op == kNone || fills)));
    if (!fits || !before.is_axis_aligned() || (pads && before.fetches(Op::kConvolve))) restart(buffer);

    Stage& current = stage(buffer);
    if (record.op() == Op::kCrop) {
      current.rows.crop(int(record.as<CropStep>().top));
      current.columns.crop(int(record.as<CropStep>().left));
    } else if (record.op() == Op::kPad) {
      const auto pad = record.as<PadStep>();
      add_padding(current, record, pad.top, pad.left, pad.mode);
    } else if (record.op() == Op::kShift) {
      const auto shift = record.as<ShiftStep>();
      add_padding(current, record, shift.down, shift.right, shift.mode);
    } else if (record.as<FlipStep>().vertical) {
      current.rows.flip(current.format.height);
    } else {
      current.columns.flip(current.format.width);
    }
  }

  static void add_padding(Stage& stage, Record record, double top, double left, double mode) {
    stage.rows.pad(stage.format.height, int(top));
    stage.columns.pad(stage.format.width, int(left));
    stage.pad = record;
    stage.fills_last = stage.first_op != kNone;
    stage.pad_mode = to_enum<PadMode>(mode);
  }

  void add_filter(Record record, int buffer, const Format& result) {
    const Stage& before = stage(buffer);
    if (before.fetch || before.first_op != kNone || before.is_padded()) restart(buffer);
    Stage& current = stage(buffer);
    current.rows.filter(current.format.height, result.height);
    current.columns.filter(current.format.width, result.width);
    current.fetch = record;
    current.pad_mode = PadMode::kEdge;
  }

  void add_point_op(Record record, int buffer, const Format& result) {
    if (stage(buffer).fills_last) restart(buffer);
    int other = kNone, destination = kNone;
    switch (record.op()) {
      case Op::kContrast:
      case Op::kAutocontrast:
      case Op::kEqualize:
      case Op::kEraseWithMean:
      case Op::kEqualizeTiles:
        // Statistics read a stage's planar result, never the caller's strides.
        if (!is_identity(stage(buffer)) || stage(buffer).input.stage == kNone) restart(buffer);
        stage(buffer).needs_statistic = true;
        stage(buffer).uses_position = record.op() == Op::kEraseWithMean || record.op() == Op::kEqualizeTiles;
        break;
      case Op::kBlend:
      case Op::kPaste:
        other = add_other(record, buffer);
        [[fallthrough]];
      case Op::kErase:
      case Op::kNoise:
        stage(buffer).uses_position = true;
        break;
      case Op::kStoreValidity:
        destination = bind_output(record, {DType::kUint8, result.frames, 1, result.height, result.width});
        stage(buffer).region = result.rect();
        stage(buffer).uses_position = true;
        break;
      case Op::kChannels:
        // A GPU thread holds few channels, so it can choose among more only as it fetches them.
        if (stage(buffer).first_op != kNone && std::max(result.channels, stage(buffer).format.channels) > kChannelGroup)
          restart(buffer);
        [[fallthrough]];
      case Op::kConvert:
      case Op::kNormalize:
      case Op::kGrayscale:
        stage(buffer).works_in_place = false;
        break;
      case TORCHAUG_BINDING_OPS:
      case TORCHAUG_FETCH_OPS:
      case Op::kBrightness:
      case Op::kSaturation:
      case Op::kHue:
      case Op::kOffset:
      case Op::kInvert:
      case Op::kPosterize:
      case Op::kSolarize:
      case Op::kSolarizeAdd:
      case Op::kLookup:
      case Op::kSaturationValue:
      case Op::kLab:
        break;
    }
    Stage& current = stage(buffer);
    const int index = int(program_.ops.size());
    program_.ops.emplace_back(record, other, destination);
    (current.last_op == kNone ? current.first_op : program_.ops[current.last_op].next) = index;
    current.last_op = index;
    ++current.op_count;
    current.max_channels = std::max(current.max_channels, result.channels);
  }

  void add_mask(Record record, int buffer) {
    const Format& flow = stage(buffer).format;
    add_guide(record, buffer, {DType::kUint8, flow.frames, 1, flow.height, flow.width},
              "needs a mask that is just loaded, with one byte a vector");
  }

  void add_displacement(Record record, int buffer) {
    const Format& image = stage(buffer).format;
    const int row_count = FieldRows::locate(image.height - 1, int(record.as<RemapStep>().row_spacing)).below + 1;
    const Source& field =
        add_guide(record, buffer, {DType::kFloat32, 1, 2, row_count, image.width},
                  "needs a displacement that is just loaded, as 2 planes of float32 that cover the image");
    require(program_.views[field.view_index].first.column_stride == sizeof(float), record, "needs dense rows");
  }

  const Source& add_guide(Record record, int buffer, Format expected, const char* requirement) {
    const Source guide = snapshot(source_buffer(record));
    require(guide.stage == kNone && guide.format == expected, record, requirement, guide.format);
    stage(buffer).guide = int(program_.others.size());
    return program_.others.emplace_back(guide);
  }

  int add_other(Record record, int buffer) {
    const int source = source_buffer(record);
    const Source other = snapshot(source);
    Format expected = stage(buffer).format;
    if (record.op() == Op::kBlend) expected.dtype = other.format.dtype;
    require(other.format == expected, record, "needs a source with the shape of its buffer", other.format);
    if (other.stage != kNone) merge_jobs(find_job(buffer), find_job(source));
    program_.others.push_back(other);
    return int(program_.others.size()) - 1;
  }

  std::span<const TensorView> inputs_;
  std::optional<std::span<const TensorView>> outputs_;
  Program program_;
  std::vector<int> open_;  // each buffer's open stage
  std::vector<int> closed_;
};

}  // namespace

Program lower(std::span<const double> numbers, size_t length, std::span<const TensorView> inputs,
              std::optional<std::span<const TensorView>> outputs) {
  std::span<const double> records = numbers.first(length);

  // Buffers are numbered nearly densely, so a much larger number is rejected before anything is allocated for it.
  const int64_t buffer_count = std::min<int64_t>(records.size() + (1 << 24), INT32_MAX);
  Lowering lowering(records.size(), inputs, outputs);
  while (!records.empty()) {
    const Record record = read_record(records, buffer_count);
    lowering.add(record);
    records = records.subspan(record.length());
  }
  return lowering.finish();
}

}  // namespace torchaug
