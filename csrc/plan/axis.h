// Crop, flip, resize and pad along one axis, folded into one map.
#pragma once

#include <algorithm>

#include "plan/view.h"

namespace torchaug {

// Maps `index` into [0, length) under a padding mode. Constant padding maps to the edge.
constexpr int wrap_index(int index, int length, PadMode mode) {
  if (index >= 0 && index < length) return index;
  if (mode == PadMode::kConstant || mode == PadMode::kEdge || length == 1) return index < 0 ? 0 : length - 1;
  const int repeats_edge = mode == PadMode::kSymmetric;
  const int period = 2 * (length - 1 + repeats_edge);
  const int phase = (index % period + period) % period;
  return phase < length ? phase : period - repeats_edge - phase;
}

// Calls `visit(position)` in increasing order for each of `positions` that `wrap_index` maps to `index`.
// `positions` starts below `length`.
template <class Visit>
constexpr void for_each_wrapped_position(int index, Range positions, int length, PadMode mode, Visit visit) {
  const auto visit_range = [&](int start, int end) {
    for (int position = std::max(start, positions.start); position < std::min(end, positions.end()); ++position) {
      visit(position);
    }
  };
  if (mode == PadMode::kConstant || mode == PadMode::kEdge || length == 1) {
    return visit_range(index == 0 ? positions.start : index, index == length - 1 ? positions.end() : index + 1);
  }
  const int repeats_edge = mode == PadMode::kSymmetric;
  const int period = 2 * (length - 1 + repeats_edge), mirrored = period - repeats_edge - index;
  int base = 0;
  while (base > positions.start) base -= period;
  for (; base < positions.end(); base += period) {
    visit_range(base + index, base + index + 1);
    if (mirrored != index && mirrored < period) visit_range(base + mirrored, base + mirrored + 1);
  }
}

// In order: `source` is cut from the input and perhaps reversed; it is filtered to `filtered_length`;
// `window` is cut from that and padded without bound; output i is the window's `offset + step * i`.
struct Axis {
  Range source;
  bool reversed = false;
  int filtered_length = 0;
  Range window;
  int offset = 0;
  int step = 1;
  // The fractions of a pixel that the filter leaves out: at the start of `source`, and in all.
  float leading_trim = 0, trimmed = 0;

  Axis() = default;
  explicit Axis(int length) : source{0, length}, filtered_length(length), window{0, length} {}

  // The window positions that a range of outputs shows.
  constexpr Range positions(Range outputs) const {
    return {step > 0 ? offset + outputs.start : offset - (outputs.end() - 1), outputs.length};
  }
  // The outputs that show the window, not its padding.
  constexpr Range unpadded_outputs() const {
    return {step > 0 ? -offset : offset - (window.length - 1), window.length};
  }
  constexpr bool is_padded(Range outputs) const { return (outputs & unpadded_outputs()) != outputs; }

  constexpr int filtered_index(int output, PadMode mode) const {
    return window.start + wrap_index(offset + step * output, window.length, mode);
  }
  constexpr int input_index(int source_index) const {
    return reversed ? source.end() - 1 - source_index : source.start + source_index;
  }

  void crop(int start) { offset += step * start; }
  void flip(int length) {
    offset += step * (length - 1);
    step = -step;
  }
  // For a filtered axis whose input becomes `factor` times smaller, with `phase` pixels put before it.
  void reduce(int factor, int phase) {
    const int start = source.start + phase, end = source.end() + phase;
    source = Range::between(start / factor, (end + factor - 1) / factor);
    leading_trim = float(reversed ? source.end() * factor - end : start - source.start * factor) / factor;
    trimmed = float(source.length * factor - (end - start)) / factor;
  }
  // Both of these need an axis whose `length` outputs show no padding.
  void pad(int length, int before) {
    window = {window.start + positions({0, length}).start, length};
    offset = step > 0 ? -before : length - 1 + before;
  }
  void filter(int length, int new_length) {
    source = {window.start + positions({0, length}).start, length};
    reversed = step < 0;
    filtered_length = new_length;
    window = {0, new_length};
    offset = 0;
    step = 1;
  }
};

}  // namespace torchaug
