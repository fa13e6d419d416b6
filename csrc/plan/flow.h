// A flow step's parameters, in the form that the kernels of every device read.
#pragma once

#include <algorithm>
#include <cmath>

#include "plan/record.h"
#include "plan/view.h"

namespace torchaug {

struct FlowMap {
  static constexpr size_t kListLength = 24;

  float to_source[9];  // from an output position
  float drift[9];      // how far the second frame's map takes that position from itself
  float turn[6];       // the first two columns of the second frame's map
  Rect window, shown;
  float limit;
  bool scatters;
  bool is_affine, is_axis_aligned, drifts;
  int horizontal_tap_count, vertical_tap_count;

  static FlowMap of(Record record) {
    const auto step = record.as<FlowStep>();
    const std::span<const double> list = record.list();
    FlowMap map;
    std::copy_n(&list[0], 9, map.to_source);
    std::copy_n(&list[9], 9, map.drift);
    std::copy_n(&list[18], 6, map.turn);
    map.window = {{int(step.top), int(step.rows)}, {int(step.left), int(step.columns)}};
    map.shown = {{int(step.shown_top), int(step.shown_rows)}, {int(step.shown_left), int(step.shown_columns)}};
    map.limit = float(step.limit);
    map.scatters = step.scatter;
    const bool is_flat = list[6] == 0 && list[7] == 0 && list[8] == 1;
    map.is_affine = is_flat && list[15] == 0 && list[16] == 0 && list[17] == 0 && list[22] == 0 && list[23] == 0;
    map.drifts = std::ranges::any_of(map.drift, [](float entry) { return entry != 0; });
    map.is_axis_aligned = is_flat && list[1] == 0 && list[3] == 0;
    map.horizontal_tap_count = map.tap_count(list[0], list[2], map.window.columns.length);
    map.vertical_tap_count = map.tap_count(list[4], list[5], map.window.rows.length);
    return map;
  }

 private:
  int tap_count(double step, double offset, int length) const {
    if (is_axis_aligned && std::abs(step) == 1 && offset == std::round(offset)) return 1;
    if (scatters) return int(std::min<double>(std::abs(step) * 1.05 + 1, length));
    return 2;
  }
};

}  // namespace torchaug
