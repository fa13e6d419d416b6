// From the region that a stage makes back to the region that it reads.
#include <algorithm>
#include <cmath>

#include "plan/program.h"
#include "plan/taps.h"

namespace torchaug {
namespace {

// The pixels within a cubic's support around the positions [low, high]. The range is never empty.
Range get_covering_range(double low, double high, int length) {
  const auto pixel = [&](double position) { return int(std::clamp(position, 0.0, length - 1.0)); };
  // Kernels compute positions in float32.
  const double reach = 3 + length * 1e-6;
  return Range::between(pixel(low - reach), pixel(high + reach) + 1);
}

// `matrix` takes output positions to input positions.
Rect project_region(const Stage& stage, const double* matrix) {
  const Format& input = stage.input.format;
  double left = INFINITY, right = -INFINITY, top = INFINITY, bottom = -INFINITY;
  for (double y : {stage.region.rows.start, stage.region.rows.end()}) {
    for (double x : {stage.region.columns.start, stage.region.columns.end()}) {
      const auto project = [&](int row) { return matrix[3 * row] * x + matrix[3 * row + 1] * y + matrix[3 * row + 2]; };
      const double depth = project(2);
      // Across the horizon, the corners no longer bound the rest.
      if (depth < 1e-6) return input.rect();
      const double source_x = project(0) / depth;
      const double source_y = project(1) / depth;
      left = std::min(left, source_x);
      right = std::max(right, source_x);
      top = std::min(top, source_y);
      bottom = std::max(bottom, source_y);
    }
  }
  return {get_covering_range(top, bottom, input.height), get_covering_range(left, right, input.width)};
}

}  // namespace

Rect get_input_region(const Stage& stage) {
  const Rect& region = stage.region;
  if (stage.warps()) {
    const WarpMap map = WarpMap::from_record(stage.fetch);
    const bool is_unbounded = map.border > Border::kEdge || map.row_spacing;
    return is_unbounded ? stage.input.format.rect() : project_region(stage, map.matrix.data());
  }
  if (stage.fetches(Op::kFlow)) return project_region(stage, stage.fetch.list().data());
  if (stage.filters_window()) return Window::from_record(stage.fetch).expand(region) & stage.input.format.rect();
  return {AxisSampler::for_rows(stage).get_input_range(region.rows),
          AxisSampler::for_columns(stage).get_input_range(region.columns)};
}

}  // namespace torchaug
