// Resampling optical flow among its valid vectors. Needs `round_down` and `round_nearest` for the lane type.
#pragma once

#include "pixel/lanes.h"
#include "plan/flow.h"

namespace torchaug {

// Exact ties are common, and this keeps rounding errors from deciding them.
inline constexpr float kFlowTieBreak = 0x1p-9f;

template <class Lanes>
struct FlowTap {
  Lanes index;  // a whole number inside the window
  Lanes weight;
};

// Tap 0 is the pixel that holds the position, and tap 1 its nearer neighbor.
template <class Lanes>
TORCHAUG_INLINE FlowTap<Lanes> interpolating_tap(Lanes position, int tap) {
  const Lanes nearest = round_down(position + kFlowTieBreak), distance = position - (nearest + 0.5f);
  if (tap == 0) return {nearest, 1 - magnitude(distance)};
  return {distance < 0 ? nearest - 1 : nearest + 1, magnitude(distance)};
}

// The output in which a source pixel's center lands, where a position is `step * (output + 0.5) + offset`.
// The nearer to that one's center, the more it weighs. Weights are whole, so that equals stay equal.
template <class Lanes>
TORCHAUG_INLINE FlowTap<Lanes> scatter_landing(Lanes index, float step, float offset) {
  const Lanes landing = (index + 0.5f - offset) / step;
  const Lanes output = round_down(landing + (step < 0 ? -kFlowTieBreak : kFlowTieBreak));
  return {output, round_nearest((1 - magnitude(landing - (output + 0.5f))) * 251)};
}

// The source pixels that land in `output`.
template <class Lanes>
TORCHAUG_INLINE FlowTap<Lanes> scattering_tap(Lanes output, float step, float offset, int tap, Range window) {
  const Lanes start = (output + 0.5f) * step + (offset - 0.525f * magnitude(step) - 0.5f);
  const Lanes index = maximum(-round_down(-start), splat<Lanes>(float(window.start))) + float(tap);
  const FlowTap<Lanes> landing = scatter_landing(index, step, offset);
  return {index, landing.index == output ? landing.weight : Lanes{}};
}

// `row` is 0 for the horizontal taps and 1 for the vertical ones. `output` is that axis' index, and `position` its
// source.
template <class Lanes>
TORCHAUG_INLINE FlowTap<Lanes> flow_tap(const FlowMap& map, int row, Lanes output, Lanes position, int tap) {
  const Range window = row ? map.window.rows : map.window.columns, shown = row ? map.shown.rows : map.shown.columns;
  const FlowTap<Lanes> found =
      map.scatters ? scattering_tap(output, map.to_source[4 * row], map.to_source[3 * row + 2], tap, window)
                   : interpolating_tap(position, tap);
  const Lanes index =
      clamp_nan_to_low(found.index, splat<Lanes>(float(window.start)), splat<Lanes>(float(window.end() - 1)));
  const auto counts = (index == found.index) & (output >= float(shown.start)) & (output < float(shown.end()));
  return {index, counts ? found.weight : Lanes{}};
}

template <class Lanes>
struct FlowSum {
  Lanes u{}, v{}, weight{};
  Lanes anchor{};  // above 0 where the result is valid
};

template <class Lanes>
TORCHAUG_INLINE FlowSum<Lanes> flow_sample(Lanes u, Lanes v, Lanes mask, float limit) {
  const auto is_valid = (magnitude(u) < limit) & (magnitude(v) < limit) & (mask != 0);
  const Lanes zero{}, weight = is_valid ? splat<Lanes>(1.f) : zero;
  return {is_valid ? u : zero, is_valid ? v : zero, weight, weight};
}

// Adds a sample, or the sum of a line of them. Of scattered vectors the heaviest is kept, and of equals the first.
template <class Lanes>
TORCHAUG_INLINE void add_flow_tap(FlowSum<Lanes>& sum, const FlowSum<Lanes>& part, Lanes weight, int tap,
                                  bool scatters) {
  if (scatters) {
    const Lanes part_weight = part.weight * weight;
    const auto is_heavier = part_weight > sum.weight;
    const Lanes max_weight = maximum(part_weight, sum.weight);
    sum = {is_heavier ? part.u : sum.u, is_heavier ? part.v : sum.v, max_weight, max_weight};
  } else if (tap == 0) {
    sum = {part.u * weight, part.v * weight, part.weight * weight, part.anchor * weight};
  } else {
    sum = {sum.u + part.u * weight, sum.v + part.v * weight, sum.weight + part.weight * weight, sum.anchor};
  }
}

template <class Lanes>
TORCHAUG_INLINE Lanes project_row(const float* matrix, int row, Lanes x, float y) {
  return multiply_add(x + 0.5f, matrix[3 * row], multiply_add(matrix[3 * row + 1], y + 0.5f, matrix[3 * row + 2]));
}

template <class Lanes>
struct FlowVector {
  Lanes u, v;
};

// The result at the output (x, y), or NaN. It never subtracts two positions, so a crop keeps every bit of a vector.
template <class Lanes>
TORCHAUG_INLINE FlowVector<Lanes> finish_flow(const FlowMap& map, const FlowSum<Lanes>& sum, Lanes x, float y,
                                              bool is_normalized) {
  const auto is_valid = sum.anchor > 0;
  Lanes scale = is_normalized ? splat<Lanes>(1.f) : 1 / sum.weight;
  if (!map.is_affine) scale *= project_row(map.to_source, 2, x, y);
  const Lanes u = sum.u * scale, v = sum.v * scale;
  const auto moved = [&](int row) {
    const Lanes turned = u * map.turn[2 * row] + v * map.turn[2 * row + 1];
    return map.drifts ? turned + project_row(map.drift, row, x, y) : turned;
  };
  FlowVector<Lanes> result{moved(0), moved(1)};
  if (!map.is_affine) {
    const Lanes depth_change = moved(2), depth = maximum(depth_change + 1, splat<Lanes>(1e-6f));
    result = {(result.u - (x + 0.5f) * depth_change) / depth, (result.v - (y + 0.5f) * depth_change) / depth};
  }
  const Lanes invalid = splat<Lanes>(NAN);
  return {is_valid ? result.u : invalid, is_valid ? result.v : invalid};
}

// The result at (x, y) under any map. `read(rows, columns)` gives the source's `flow_sample`s.
template <class Lanes, class Read>
TORCHAUG_INLINE FlowVector<Lanes> flow_at(const FlowMap& map, Lanes x, float y, Read read) {
  const Lanes depth = project_row(map.to_source, 2, x, y);
  const Lanes source_x = project_row(map.to_source, 0, x, y) / depth;
  const Lanes source_y = project_row(map.to_source, 1, x, y) / depth;
  FlowSum<Lanes> sum;
  for (int row = 0; row < map.vertical_tap_count; ++row) {
    const FlowTap<Lanes> vertical = flow_tap(map, 1, splat<Lanes>(y), source_y, row);
    FlowSum<Lanes> part;
    for (int column = 0; column < map.horizontal_tap_count; ++column) {
      const FlowTap<Lanes> horizontal = flow_tap(map, 0, x, source_x, column);
      add_flow_tap(part, read(vertical.index, horizontal.index), horizontal.weight, column, map.scatters);
    }
    add_flow_tap(sum, part, vertical.weight, row, map.scatters);
  }
  return finish_flow(map, sum, x, y, map.scatters);
}

}  // namespace torchaug
