#include "cuda/tasks.h"

#include <algorithm>
#include <cstring>
#include <string>

#include "cuda/instructions.h"

namespace torchaug::cuda {
namespace {

class TaskWriter {
 public:
  TaskWriter(Upload& upload, std::span<float> range_report)
      : upload_(upload), schedule_(upload.schedule), program_(schedule_.program), range_report_(range_report) {}

  std::vector<Launch> write_launches() {
    std::vector<Launch> launches;
    // Each pixel task writes its own axis tasks.
    axis_tasks_ = upload_.allocate<AxisTask>(schedule_.tables.size());
    if (!schedule_.tables.empty()) {
      launches.push_back(make_launch(Kernel::kTables, axis_tasks_, schedule_.tables.size(), [&](size_t index) {
        return divide_rounding_up(schedule_.tables[index].entry_count, get_block_size(Kernel::kTables));
      }));
    }
    for (const Schedule::Level& level : schedule_.levels) {
      for (size_t kernel = 0; kernel < level.size(); ++kernel) {
        if (!level[kernel].empty()) launches.push_back(write_launch(Kernel(kernel), level[kernel]));
      }
    }
    return launches;
  }

 private:
  // `write_task(index)` returns the task's number of blocks.
  template <class Task, class WriteTask>
  Launch make_launch(Kernel kernel, const Task* tasks, size_t task_count, WriteTask write_task) {
    int* const first_blocks = upload_.allocate<int>(task_count);
    double block_count = 0, blocks_per_task = 0;
    for (size_t index = 0; index < task_count; ++index) {
      first_blocks[index] = int(block_count);
      const double task_blocks = write_task(index);
      blocks_per_task = index == 0 || task_blocks == blocks_per_task ? task_blocks : 0;
      block_count += task_blocks;
      if (block_count > kMaxBlockCount) {
        throw std::invalid_argument(join_text("a stage of a batch may have at most 2^38 pixels on a GPU, got about ",
                                              block_count * 1024, " in ", index + 1, " of ", task_count,
                                              " images; use smaller batches"));
      }
    }
    return {kernel,
            int(task_count),
            int(block_count),
            int(blocks_per_task),
            upload_.to_device(first_blocks),
            upload_.to_device(tasks)};
  }

  Launch write_launch(Kernel kernel, std::span<const int> stages) {
    if (is_pixel_kernel(kernel)) {
      PixelTask* const tasks = upload_.allocate<PixelTask>(stages.size());
      return make_launch(kernel, tasks, stages.size(),
                         [&](size_t index) { return write_pixel_task(stages[index], tasks + index); });
    }
    if (kernel == Kernel::kTileTables) {
      TileTableTask* const tasks = upload_.allocate<TileTableTask>(stages.size());
      return make_launch(kernel, tasks, stages.size(), [&](size_t index) {
        const Stage& stage = program_.stages[stages[index]];
        const TileGrid grid = get_tile_grid(program_, stage);
        new (tasks + index) TileTableTask{upload_.locate_source(stage.input), grid,
                                          upload_.scratch + schedule_.stages[stages[index]].tile_table_offset};
        return double(stage.format.frames) * grid.get_tile_count();
      });
    }
    HistogramTask* const tasks = upload_.allocate<HistogramTask>(stages.size());
    return make_launch(kernel, tasks, stages.size(), [&](size_t index) {
      const HistogramTask& task = *new (tasks + index) HistogramTask(make_histogram_task(stages[index]));
      const Format& format = program_.stages[stages[index]].format;
      return double(format.frames) * format.channels * (kernel == Kernel::kHistogram ? task.blocks_per_plane : 1);
    });
  }

  HistogramTask make_histogram_task(int index) const {
    const Stage& stage = program_.stages[index];
    const ScheduledStage& scheduled = schedule_.stages[index];
    const int pixel_count = stage.format.height * stage.format.width;
    return {upload_.locate_source({kNone, index}), pixel_count,
            divide_rounding_up(pixel_count, HistogramTask::kPixelsPerBlock),
            reinterpret_cast<uint32_t*>(upload_.device + scheduled.histogram_offset),
            upload_.scratch + scheduled.equalization_offset};
  }

  // Returns the number of blocks.
  double write_pixel_task(int index, PixelTask* address) {
    const Stage& stage = program_.stages[index];
    const ScheduledStage& scheduled = schedule_.stages[index];
    const bool is_intermediate = stage.destination == kNone;
    PixelTask& task = *new (address) PixelTask;
    task.input = upload_.locate_source(stage.input);
    task.output = is_intermediate ? upload_.locate_source({kNone, index}) : program_.views[stage.destination];
    task.input_height = stage.input.format.height;
    task.input_width = stage.input.format.width;
    task.fetch = scheduled.fetch;
    task.input_layout = scheduled.input_layout;
    task.stores_words = is_intermediate && is_rgb(stage.format);
    encode_instructions(stage, upload_, task);
    write_fetch(stage, scheduled, task);
    initialize_statistics(stage.format, scheduled, task);
    if (stage.input.range_check) bind_range_report(stage.input.range_check.as<CheckRangeStep>(), task);

    task.tile_columns = divide_rounding_up(stage.region.columns.length, kTileWidth);
    task.tiles_per_plane = task.tile_columns * divide_rounding_up(stage.region.rows.length, kTileHeight);
    task.group_count = divide_rounding_up(task.fetched_channels, kChannelGroup);
    const double tile_count = double(task.tiles_per_plane) * task.group_count * stage.format.frames;
    if (tile_count > kMaxBlockCount * kTilesPerBlock) return tile_count;  // which make_launch rejects
    task.tile_count = int(tile_count);
    return divide_rounding_up(task.tile_count, kTilesPerBlock);
  }

  void write_fetch(const Stage& stage, const ScheduledStage& scheduled, PixelTask& task) {
    switch (scheduled.fetch) {
      case PixelTask::Fetch::kCopy:
        task.copy = {make_index_map(stage.rows, scheduled.row_table, stage.region.rows),
                     make_index_map(stage.columns, scheduled.column_table, stage.region.columns)};
        return;
      case PixelTask::Fetch::kFilter: {
        const AxisTask& rows = write_axis_task(scheduled.row_table, stage.region.rows);
        AxisTask& columns = write_axis_task(scheduled.column_table, stage.region.columns);
        columns.input_end = task.input.first.rect.columns.end();
        task.filter = {static_cast<const RowBand*>(rows.starts),
                       static_cast<const RowWeights*>(rows.weights),
                       static_cast<const int*>(columns.starts),
                       columns.weights,
                       rows.capacity,
                       columns.capacity,
                       stage.rows.reversed ? -1 : 1,
                       stage.columns.reversed ? -1 : 1};
        return;
      }
      case PixelTask::Fetch::kWarp:
        task.warp = make_warp(stage, task.fetched_channels);
        return;
      case PixelTask::Fetch::kSharpen:
        task.sharpness = float(stage.fetch.as<SharpnessStep>().factor);
        return;
      case PixelTask::Fetch::kWindow:
        task.window = {Window::from_record(stage.fetch), 0, nullptr};
        if (stage.fetches(Op::kFilter2D)) {
          const std::vector<WindowTap> taps = list_window_taps(stage.fetch);
          WindowTap* const uploaded = upload_.allocate<WindowTap>(taps.size());
          std::ranges::copy(taps, uploaded);
          task.window.tap_count = int(taps.size());
          task.window.taps = upload_.to_device(uploaded);
        }
        return;
      case PixelTask::Fetch::kFlow:
        task.flow = {upload_.to_device(upload_.append(FlowMap::of(stage.fetch))), nullptr};
        if (stage.guide != kNone) {
          task.flow.mask = upload_.to_device(upload_.append(upload_.locate_source(program_.others[stage.guide])));
        }
        return;
    }
  }

  IndexMap make_index_map(const Axis& axis, int table, Range outputs) {
    if (table != kNone) return {static_cast<const int*>(write_axis_task(table, outputs).starts)};
    const int first = axis.input_index(axis.window.start), last = axis.input_index(axis.window.end() - 1);
    const int direction = axis.reversed ? -1 : 1;
    return {nullptr, first + direction * axis.offset, direction * axis.step, std::min(first, last),
            std::max(first, last)};
  }

  AxisTask& write_axis_task(int index, Range outputs) {
    const AxisTable& table = schedule_.tables[index];
    const std::span<const double> kernel = table.sampler.kernel();
    float* const kernel_floats = upload_.allocate<float>(kernel.size());
    std::ranges::transform(kernel, kernel_floats, [](double weight) { return float(weight); });
    return *new (axis_tasks_ + index) AxisTask{table.sampler,
                                               table.table,
                                               table.is_fixed_point,
                                               table.entry_count,
                                               table.capacity,
                                               0,
                                               outputs,
                                               upload_.to_device(kernel_floats),
                                               upload_.scratch + table.starts_offset,
                                               upload_.scratch + table.weights_offset};
  }

  WarpFetch make_warp(const Stage& stage, int channel_count) {
    const WarpMap map = WarpMap::from_record(stage.fetch);
    const Record selection = find_fetch_selection(program_, stage);
    const ChannelValues* const fill = upload_.append_channel_values(channel_count, [&](int channel) {
      return stage.fetch.for_channel(selection ? int(selection.list()[channel]) : channel);
    });
    WarpFetch warp{{}, uint8_t(map.tap_count), map.is_affine(), map.border, map.row_spacing, upload_.to_device(fill)};
    std::ranges::copy(map.matrix, warp.matrix);
    if (map.row_spacing) {
      const View field = upload_.locate_source(program_.others[stage.guide]).first;
      warp.field = reinterpret_cast<const float*>(field.data);
      warp.field_row_stride = int(field.row_stride / ptrdiff_t(sizeof(float)));
      warp.field_plane_stride = int(field.channel_stride / ptrdiff_t(sizeof(float)));
    }
    return warp;
  }

  // The accumulators start from their uploaded values, which spares a launch.
  void initialize_statistics(const Format& format, const ScheduledStage& scheduled, PixelTask& task) {
    const size_t plane_count = size_t(format.frames) * format.channels;
    if (scheduled.histogram_offset != kNoOffset) {
      std::memset(upload_.host + scheduled.histogram_offset, 0, plane_count * kLevelCount * sizeof(uint32_t));
    }
    if (scheduled.statistics_offset == kNoOffset) return;
    std::fill_n(reinterpret_cast<ChannelStatistics*>(upload_.host + scheduled.statistics_offset), plane_count,
                ChannelStatistics{0, INT32_MAX, INT32_MIN});
    task.statistics = reinterpret_cast<ChannelStatistics*>(upload_.device + scheduled.statistics_offset);
    task.tracks_extremes = scheduled.tracks_extremes;
  }

  void bind_range_report(CheckRangeStep check, PixelTask& task) const {
    if (check.slot >= double(range_report_.size())) {
      throw std::invalid_argument(join_text("check_range: slot must be below the range report's length ",
                                            range_report_.size(), ", got ", int(check.slot)));
    }
    task.range_report = &range_report_[size_t(check.slot)];
    task.range_low = float(check.low);
    task.range_high = float(check.high);
  }

  static constexpr double kMaxBlockCount = 1 << 28;  // of 2^10 pixels each

  Upload& upload_;
  const Schedule& schedule_;
  const Program& program_;
  std::span<float> range_report_;
  AxisTask* axis_tasks_ = nullptr;
};

}  // namespace

std::vector<Launch> write_tasks(Upload& upload, std::span<float> range_report) {
  return TaskWriter(upload, range_report).write_launches();
}

}  // namespace torchaug::cuda
