// Assigns a program's stages to kernels and launches, and lays out the memory that they need.
#pragma once

#include <array>
#include <vector>

#include "cuda/descriptors.h"
#include "cuda/transfer.h"
#include "plan/program.h"

namespace torchaug::cuda {

inline constexpr size_t kAlignment = 16;
inline constexpr size_t kNoOffset = SIZE_MAX;

template <class Integer>
constexpr Integer divide_rounding_up(Integer value, int divisor) {
  return (value + divisor - 1) / divisor;
}
constexpr size_t align_size(size_t bytes, int alignment = kAlignment) {
  return divide_rounding_up(bytes, alignment) * alignment;
}

// The table that an AxisTask writes for one axis of a stage.
struct AxisTable {
  AxisSampler sampler;
  AxisTask::Table table;
  bool is_fixed_point;
  int entry_count;
  int capacity;
  size_t starts_offset, weights_offset;  // in scratch
};

struct ScheduledStage {
  int level = 0;  // the number of stages on the longest path before it
  int last_reader_level = 0;
  Kernel kernel = Kernel::kGeneral;
  PixelTask::Fetch fetch = PixelTask::Fetch::kCopy;
  RgbLayout input_layout = RgbLayout::kStrided;
  bool tracks_extremes = false;
  int row_table = kNone, column_table = kNone;  // in Schedule::tables
  size_t result_offset = kNoOffset;             // in scratch
  size_t equalization_offset = kNoOffset;       // in scratch
  size_t tile_table_offset = kNoOffset;         // in scratch, for this stage's own first operation
  size_t statistics_offset = kNoOffset;         // in the upload
  size_t histogram_offset = kNoOffset;          // in the upload
};

constexpr bool is_rgb(const Format& format) { return !format.is_float() && format.channels == 3; }

// The dense layout in which a stage leaves its region for later stages: RgbLayout::kWords for 3-channel uint8, and
// otherwise planes of uint8 or float32.
FrameSequenceView make_scratch_view(const Stage& stage, uint8_t* address);

// The upload holds the initial statistics, the transferred pixels, and then the descriptors. The number of launches is
// bounded by the number of levels and kernels, whatever the number of samples.
class Schedule {
 public:
  struct InputTransfer {
    Transfer transfer;
    size_t offset = 0;  // in the upload
  };
  // The stage indices of each kernel's tasks.
  using Level = std::array<std::vector<int>, size_t(Kernel::kCount)>;

  // With `transfers_inputs`, the inputs are in host memory, and the regions that are read join the upload.
  Schedule(const Program& program, bool transfers_inputs);

  // Where `source` lies, given the device addresses of the two blocks. Null addresses give its layout alone.
  FrameSequenceView locate_source(const Source& source, uint8_t* upload, uint8_t* scratch) const;

  const Program& program;
  std::vector<ScheduledStage> stages;
  std::vector<AxisTable> tables;
  std::vector<Level> levels;
  std::vector<InputTransfer> transfers;  // by clip
  size_t descriptor_offset = 0;
  size_t max_upload_bytes = 0;
  size_t scratch_bytes = 0;

 private:
  template <class Visit>
  void for_each_source(const Stage& stage, Visit visit) const;
  void plan_transfers();
  void add_stage(int index);
  void select_kernel(const Stage& stage, ScheduledStage& scheduled);
  int add_table(const AxisSampler& sampler, AxisTask::Table table, int entry_count, int capacity = 0,
                bool is_fixed_point = false);
  void add_statistics(int index);
  void allocate_results();
  size_t reserve_upload(size_t bytes);
  size_t reserve_scratch(size_t bytes);

  size_t max_descriptor_bytes_ = 0;
};

}  // namespace torchaug::cuda
