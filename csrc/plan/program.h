// A plan in the form that kernels run: each sample's steps fused into a few stages.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "plan/axis.h"
#include "plan/files.h"
#include "plan/record.h"
#include "plan/tile_grid.h"
#include "plan/view.h"
#include "plan/warp.h"
#include "plan/window.h"

namespace torchaug {

inline constexpr int kNone = -1;
// In a stage that has more channels than this, groups of this many are independent after the fetch.
inline constexpr int kChannelGroup = 4;

// Pixels that a stage reads: an input tensor's, or an earlier stage's.
struct Source {
  int view_index = kNone;
  int stage = kNone;
  Format format;
  int file = kNone;      // in Program::files, if the clip is one's
  Record range_check{};  // of the clip's values
};

// A step whose output pixel depends on that pixel alone, given a statistic or a second image.
struct PointOp {
  PointOp(Record record, int other, int destination) : record(record), other(other), destination(destination) {}

  Record record;
  int other;        // in Program::others
  int destination;  // of validity, in Program::views
  int next = kNone;
};

// One pass over memory: fetch pixels from the input, apply the point operations, write them once.
struct Stage {
  // A stage that copies its input.
  Stage(const Source& input, int job)
      : input(input),
        rows(input.format.height),
        columns(input.format.width),
        max_channels(input.format.channels),
        format(input.format),
        job(job) {}

  Source input;
  Axis rows;
  Axis columns;
  Record fetch;       // the step that resamples or filters; without one, pixels are copied
  int guide = kNone;  // a flow step's mask or a remap's displacement, in Program::others
  Record pad;         // its list is the fill
  PadMode pad_mode = PadMode::kEdge;
  bool fills_last = false;  // the constant padding came after the point operations
  int first_op = kNone;
  int last_op = kNone;
  int op_count = 0;
  bool needs_statistic = false;  // of its whole input, for its first operation
  bool uses_position = false;
  bool works_in_place = true;  // no operation converts, normalizes or changes the channels
  int max_channels;

  Format format;
  int destination = kNone;  // in Program::views; without one, later stages read it
  Rect region;              // the part that anything needs
  int readers = 0;
  int job;
  int next = kNone;

  bool fetches(Op op) const { return fetch && fetch.op() == op; }
  bool warps() const { return fetches(Op::kWarp) || fetches(Op::kRemap); }
  bool filters_window() const { return fetches(Op::kSharpness) || fetches(Op::kFilter2D) || fetches(Op::kMedian); }
  bool is_axis_aligned() const { return !fetch || fetches(Op::kResize) || fetches(Op::kConvolve); }
  bool is_padded() const { return rows.is_padded({0, format.height}) || columns.is_padded({0, format.width}); }
  bool moves_pixels() const {
    return fetch || format.rect() != input.format.rect() || rows.window.start + rows.offset != 0 ||
           columns.window.start + columns.offset != 0 || rows.step < 0 || columns.step < 0 || is_padded();
  }
};

// The stages that descend from one input, each after those that it reads. Jobs share nothing writable.
struct Job {
  int first_stage = kNone;
  int last_stage = kNone;
  int frames = 1;
  int merged_into = kNone;
};

struct Program {
  std::vector<FrameSequenceView> views;
  std::vector<Stage> stages;
  std::vector<PointOp> ops;
  std::vector<Source> others;
  std::vector<Job> jobs;
  std::vector<File> files;

  File* find_file(const Source& source) { return source.file == kNone ? nullptr : &files[source.file]; }
};

// Checks and fuses a plan. Throws std::invalid_argument for any that the kernels could not run safely.
// The program refers to `numbers`, of which the first `length` are records and the rest their columns.
// Without outputs, the program only tells what would be read.
Program lower(std::span<const double> numbers, size_t length, std::span<const TensorView> inputs,
              std::optional<std::span<const TensorView>> outputs);

// The part of its input that a stage reads to make its region.
Rect get_input_region(const Stage& stage);

}  // namespace torchaug
