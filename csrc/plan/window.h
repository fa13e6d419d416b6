// The neighborhood that a sharpening, a 2-D filter or a median reads for each pixel.
#pragma once

#include <vector>

#include "plan/record.h"
#include "plan/view.h"

namespace torchaug {

struct Window {
  int radius_y, radius_x;
  PadMode mode;

  static Window from_record(Record record) {
    if (record.op() == Op::kFilter2D) {
      const auto step = record.as<Filter2DStep>();
      return {int(record.list().size() / size_t(step.width) / 2), int(step.width) / 2, to_enum<PadMode>(step.mode)};
    }
    const int radius = record.op() == Op::kMedian ? int(record.as<MedianStep>().size) / 2 : 1;
    return {radius, radius, PadMode::kEdge};
  }

  // The positions that `outputs` read, which may lie outside the image.
  constexpr Rect expand(Rect outputs) const {
    return {{outputs.rows.start - radius_y, outputs.rows.length + 2 * radius_y},
            {outputs.columns.start - radius_x, outputs.columns.length + 2 * radius_x}};
  }
};

// A weight of a 2-D filter, and its position relative to the output.
struct alignas(16) WindowTap {
  int offset_y, offset_x;
  float weight;
};

// The taps whose weight is not 0.
inline std::vector<WindowTap> list_window_taps(Record record) {
  const Window window = Window::from_record(record);
  const double* weight = record.list().data();
  std::vector<WindowTap> taps;
  for (int y = -window.radius_y; y <= window.radius_y; ++y) {
    for (int x = -window.radius_x; x <= window.radius_x; ++x, ++weight) {
      if (*weight != 0) taps.push_back({y, x, float(*weight)});
    }
  }
  return taps;
}

}  // namespace torchaug
