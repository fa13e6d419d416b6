#include "cuda/schedule.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "cuda/instructions.h"
#include "plan/error.h"

namespace torchaug::cuda {
namespace {

// Of the results, so that a warp's 128-byte rows do not straddle cache lines needlessly.
constexpr int kCacheLineBytes = 128;

// The specialized kernels compute offsets within a frame in 32 bits.
bool has_32_bit_offsets(const View& view) {
  const auto [rows, columns] = view.rect;
  return view.row_stride >= 0 && view.column_stride >= 0 && view.channel_stride >= 0 &&
         double(view.row_stride) * rows.length + double(view.column_stride) * columns.length +
                 double(view.channel_stride) * view.channels <=
             INT32_MAX;
}

RgbLayout classify_layout(const FrameSequenceView& clip) {
  const View& view = clip.first;
  if (view.column_stride == 1) return RgbLayout::kPlanar;
  if (view.channel_stride != 1) return RgbLayout::kStrided;
  if (view.column_stride == 3) return RgbLayout::kInterleaved;
  const bool is_aligned = (reinterpret_cast<uintptr_t>(view.data) | view.row_stride | clip.frame_stride) % 4 == 0;
  return view.column_stride == 4 && is_aligned ? RgbLayout::kWords : RgbLayout::kStrided;
}

uint8_t* offset_address(uint8_t* base, size_t offset) { return base ? base + offset : nullptr; }

}  // namespace

FrameSequenceView make_scratch_view(const Stage& stage, uint8_t* address) {
  const Format& format = stage.format;
  const DType dtype = format.is_float() ? DType::kFloat32 : DType::kUint8;
  const ptrdiff_t column_stride = is_rgb(format) ? 4 : element_size(dtype);
  const ptrdiff_t row_stride = column_stride * stage.region.columns.length;
  const ptrdiff_t plane_bytes = row_stride * stage.region.rows.length;
  return {{address, dtype, format.channels, stage.region, is_rgb(format) ? 1 : plane_bytes, row_stride, column_stride},
          is_rgb(format) ? plane_bytes : plane_bytes * format.channels};
}

Schedule::Schedule(const Program& program, bool transfers_inputs) : program(program), stages(program.stages.size()) {
  for (const File& file : program.files) {
    if (!program.views[file.view_index].first.data && !file.region.empty()) {
      throw std::invalid_argument(
          join_text("inputs must be decoded on the CPU first, got an encoded file as input ", file.input));
    }
  }
  if (transfers_inputs) plan_transfers();
  tables.reserve(2 * program.jobs.size());
  for (const Job& job : program.jobs) {
    for (int index = job.first_stage; index != kNone; index = program.stages[index].next) {
      if (!program.stages[index].region.empty()) add_stage(index);
    }
  }
  allocate_results();
  descriptor_offset = reserve_upload(max_descriptor_bytes_);
}

FrameSequenceView Schedule::locate_source(const Source& source, uint8_t* upload, uint8_t* scratch) const {
  if (source.stage != kNone) {
    return make_scratch_view(program.stages[source.stage], offset_address(scratch, stages[source.stage].result_offset));
  }
  if (transfers.empty()) return program.views[source.view_index];
  return transfers[source.view_index].transfer.packed_at(offset_address(upload, transfers[source.view_index].offset));
}

// Calls `visit(source, get_region)`, where `get_region()` is the part that the stage reads.
template <class Visit>
void Schedule::for_each_source(const Stage& stage, Visit visit) const {
  visit(stage.input, [&] { return get_input_region(stage); });
  if (stage.guide != kNone) {
    const Source& guide = program.others[stage.guide];
    visit(guide, [&] { return stage.warps() ? guide.format.rect() : get_input_region(stage); });
  }
  if (program.others.empty()) return;
  for (int op = stage.first_op; op != kNone; op = program.ops[op].next) {
    if (program.ops[op].other != kNone) visit(program.others[program.ops[op].other], [&] { return stage.region; });
  }
}

void Schedule::plan_transfers() {
  std::vector<Rect> regions(program.views.size());
  std::vector<int> frame_counts(program.views.size());
  for (const Stage& stage : program.stages) {
    if (stage.region.empty()) continue;
    for_each_source(stage, [&](const Source& source, auto get_region) {
      if (source.stage != kNone) return;
      regions[source.view_index] = regions[source.view_index] | get_region();
      frame_counts[source.view_index] = source.format.frames;
    });
  }
  transfers.resize(regions.size());
  for (size_t clip = 0; clip < regions.size(); ++clip) {
    if (regions[clip].empty()) continue;
    const Transfer transfer(program.views[clip], frame_counts[clip], regions[clip]);
    transfers[clip] = {transfer, reserve_upload(transfer.bytes())};
  }
}

void Schedule::add_stage(int index) {
  const Stage& stage = program.stages[index];
  ScheduledStage& scheduled = stages[index];
  for_each_source(stage, [&](const Source& source, auto) {
    if (source.stage != kNone) scheduled.level = std::max(scheduled.level, stages[source.stage].level + 1);
  });
  for_each_source(stage, [&](const Source& source, auto) {
    if (source.stage == kNone) return;
    stages[source.stage].last_reader_level = std::max(stages[source.stage].last_reader_level, scheduled.level);
  });
  if (size_t(scheduled.level) == levels.size()) levels.emplace_back();

  select_kernel(stage, scheduled);
  std::vector<int>& tasks = levels[scheduled.level][size_t(scheduled.kernel)];
  if (tasks.empty()) tasks.reserve(std::min<size_t>(program.jobs.size(), 256));
  tasks.push_back(index);
  if (stage.needs_statistic) add_statistics(index);

  // Each task also has an entry in Launch::first_blocks.
  max_descriptor_bytes_ += sizeof(PixelTask) + kAlignment + get_max_instruction_bytes(program, stage);
  if (scheduled.fetch == PixelTask::Fetch::kWarp) max_descriptor_bytes_ += get_channel_list_bytes(stage.max_channels);
  if (stage.fetches(Op::kFilter2D)) max_descriptor_bytes_ += stage.fetch.list().size() * sizeof(WindowTap);
  if (scheduled.fetch == PixelTask::Fetch::kFlow)
    max_descriptor_bytes_ += align_size(sizeof(FlowMap)) + sizeof(FrameSequenceView);
}

void Schedule::select_kernel(const Stage& stage, ScheduledStage& scheduled) {
  using Fetch = PixelTask::Fetch;
  const FrameSequenceView input = locate_source(stage.input, nullptr, nullptr);
  const Format& format = stage.input.format;
  const bool is_specialized =
      stage.max_channels == format.channels && has_32_bit_offsets(input.first) && !needs_general_kernel(program, stage);
  if (is_specialized && is_rgb(format)) scheduled.input_layout = classify_layout(input);
  const auto select = [&](Fetch fetch, Kernel kernel) {
    const bool is_supported = is_specialized && format.channels == get_channel_count(kernel) &&
                              input.first.dtype == (is_float_kernel(kernel) ? DType::kFloat32 : DType::kUint8);
    scheduled.fetch = fetch;
    scheduled.kernel = is_supported ? kernel : Kernel::kGeneral;
  };

  if (stage.warps()) return select(Fetch::kWarp, stage.fetches(Op::kWarp) ? Kernel::kWarpRgb : Kernel::kGeneral);
  if (stage.fetches(Op::kSharpness)) return select(Fetch::kSharpen, Kernel::kSharpenRgb);
  if (stage.filters_window()) return select(Fetch::kWindow, Kernel::kGeneral);
  if (stage.fetches(Op::kFlow)) return select(Fetch::kFlow, Kernel::kFlow);
  select(Fetch::kCopy, format.is_float()      ? Kernel::kCopyFloat
                       : format.channels == 1 ? Kernel::kCopyGray
                                              : Kernel::kCopyRgb);
  const bool reflects = stage.pad_mode == PadMode::kReflect || stage.pad_mode == PadMode::kSymmetric;
  if (!stage.fetch && !reflects) return;

  const AxisSampler rows = AxisSampler::for_rows(stage), columns = AxisSampler::for_columns(stage);
  const int row_entries = divide_rounding_up(stage.region.rows.length, kTileHeight) * kTileHeight;
  const int column_entries = divide_rounding_up(stage.region.columns.length, kTileWidth) * kTileWidth;
  if (rows.copies() && columns.copies()) {
    if (reflects || !rows.is_identity()) scheduled.row_table = add_table(rows, AxisTask::Table::kIndices, row_entries);
    if (reflects || !columns.is_identity()) {
      scheduled.column_table = add_table(columns, AxisTask::Table::kIndices, column_entries);
    }
    return;
  }

  const bool is_fixed_point = !format.is_float() && columns.suits_fixed_point();
  const int tap_count = columns.get_footprint_length(), group_count = divide_rounding_up(tap_count, kTapGroup);
  const bool loads_groups = is_fixed_point && scheduled.input_layout != RgbLayout::kStrided &&
                            group_count * kTapGroup <= input.first.rect.columns.length;
  select(Fetch::kFilter, loads_groups ? Kernel::kResizeRgb : Kernel::kResizeFloat);
  scheduled.row_table = add_table(rows, AxisTask::Table::kRowBands, row_entries, rows.get_max_span(kTileHeight));
  scheduled.column_table =
      add_table(columns, loads_groups ? AxisTask::Table::kTapGroups : AxisTask::Table::kColumnWeights, column_entries,
                loads_groups ? group_count : tap_count, is_fixed_point);
}

int Schedule::add_table(const AxisSampler& sampler, AxisTask::Table table, int entry_count, int capacity,
                        bool is_fixed_point) {
  const size_t weight_bytes = table == AxisTask::Table::kTapGroups ? sizeof(TapGroupWeights) : sizeof(float);
  const size_t starts_bytes =
      table == AxisTask::Table::kRowBands ? entry_count / kTileHeight * sizeof(RowBand) : entry_count * sizeof(int);
  tables.push_back({sampler, table, is_fixed_point, entry_count, capacity, reserve_scratch(starts_bytes),
                    reserve_scratch(weight_bytes * entry_count * capacity)});
  max_descriptor_bytes_ += sizeof(AxisTask) + kAlignment + align_size(sampler.kernel().size() * sizeof(float));
  return int(tables.size()) - 1;
}

// For the input of a stage whose first operation needs them.
void Schedule::add_statistics(int index) {
  const Stage& stage = program.stages[index];
  ScheduledStage& producer = stages[stage.input.stage];
  const size_t plane_count = size_t(stage.input.format.frames) * stage.input.format.channels;
  const Op op = program.ops[stage.first_op].record.op();
  producer.tracks_extremes |= op == Op::kAutocontrast;
  if (op == Op::kEqualizeTiles) {
    const size_t table_count = size_t(stage.input.format.frames) * get_tile_grid(program, stage).get_tile_count();
    stages[index].tile_table_offset = reserve_scratch(table_count * kLevelCount);
    levels[stages[index].level][size_t(Kernel::kTileTables)].push_back(index);
    max_descriptor_bytes_ += sizeof(TileTableTask) + kAlignment;
  } else if (op != Op::kEqualize) {
    if (producer.statistics_offset == kNoOffset) {
      producer.statistics_offset = reserve_upload(plane_count * sizeof(ChannelStatistics));
    }
  } else if (producer.histogram_offset == kNoOffset) {
    producer.histogram_offset = reserve_upload(plane_count * kLevelCount * sizeof(uint32_t));
    producer.equalization_offset = reserve_scratch(plane_count * kLevelCount);
    for (Kernel kernel : {Kernel::kHistogram, Kernel::kEqualization}) {
      levels[producer.level + 1][size_t(kernel)].push_back(stage.input.stage);
      max_descriptor_bytes_ += sizeof(HistogramTask) + kAlignment;
    }
  }
}

// The results of a level share a slot, which a later level reuses once all of them have been read.
void Schedule::allocate_results() {
  struct Slot {
    size_t bytes = 0;
    int last_reader_level = -1;
    std::vector<int> levels;
  };
  const auto for_each_result = [&](int level, auto visit) {
    for (size_t kernel = 0; kernel < levels[level].size(); ++kernel) {
      if (!is_pixel_kernel(Kernel(kernel))) continue;
      for (int index : levels[level][kernel]) {
        if (program.stages[index].destination == kNone) visit(program.stages[index], stages[index]);
      }
    }
  };

  std::vector<Slot> slots;
  for (int level = 0; level < int(levels.size()); ++level) {
    auto slot = std::ranges::find_if(slots, [&](const Slot& slot) { return slot.last_reader_level < level; });
    if (slot == slots.end()) slot = slots.insert(slot, Slot{});
    size_t level_bytes = 0;
    for_each_result(level, [&](const Stage& stage, ScheduledStage& scheduled) {
      scheduled.result_offset = level_bytes;
      level_bytes += align_size(make_scratch_view(stage, nullptr).frame_stride * stage.format.frames, kCacheLineBytes);
      slot->last_reader_level = std::max(slot->last_reader_level, scheduled.last_reader_level);
    });
    slot->bytes = std::max(slot->bytes, level_bytes);
    slot->levels.push_back(level);
  }
  for (const Slot& slot : slots) {
    if (!slot.bytes) continue;
    scratch_bytes = align_size(scratch_bytes, kCacheLineBytes);
    const size_t slot_offset = reserve_scratch(slot.bytes);
    for (int level : slot.levels) {
      for_each_result(level, [&](const Stage&, ScheduledStage& scheduled) { scheduled.result_offset += slot_offset; });
    }
  }
}

size_t Schedule::reserve_upload(size_t bytes) {
  return std::exchange(max_upload_bytes, max_upload_bytes + align_size(bytes));
}

size_t Schedule::reserve_scratch(size_t bytes) {
  return std::exchange(scratch_bytes, scratch_bytes + align_size(bytes));
}

}  // namespace torchaug::cuda
