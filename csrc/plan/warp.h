// The parameters of a warp or a remap, in the form that the kernels of every device read.
#pragma once

#include <array>
#include <cmath>

#include "plan/record.h"

namespace torchaug {

struct WarpMap {
  std::array<double, 9> matrix;  // from output positions to input positions, before any displacement
  int tap_count;                 // along each axis
  Border border;
  int row_spacing;  // of a remap's displacement field, or 0 for a warp

  static WarpMap from_record(Record record) {
    if (record.op() == Op::kRemap) {
      const auto step = record.as<RemapStep>();
      return {
          {1, 0, 0, 0, 1, 0, 0, 0, 1}, count_taps(step.filter), to_enum<Border>(step.border), int(step.row_spacing)};
    }
    const auto step = record.as<WarpStep>();
    return {{step.xx, step.xy, step.x1, step.yx, step.yy, step.y1, step.wx, step.wy, step.w1},
            count_taps(step.filter),
            to_enum<Border>(step.border),
            0};
  }

  bool is_affine() const { return matrix[6] == 0 && matrix[7] == 0 && matrix[8] == 1; }

  // Whether every position lies on the center of a column (axis 0) or of a row (axis 1).
  bool is_on_centers(int axis) const {
    const double* row = &matrix[3 * axis];
    const bool is_shift = row[axis] == 1 && row[1 - axis] == 0 && row[2] == std::floor(row[2]);
    return is_shift && is_affine() && !row_spacing;
  }

 private:
  static int count_taps(double code) {
    const auto filter = to_enum<Filter>(code);
    return filter == Filter::kBicubic ? 4 : filter == Filter::kBilinear ? 2 : 1;
  }
};

// The two rows of a displacement field between which an image row lies.
struct FieldRows {
  int above, below;
  float fraction;

  static constexpr FieldRows locate(int y, int row_spacing) {
    const int above = y / row_spacing, remainder = y - above * row_spacing;
    return {above, above + (remainder > 0), float(remainder) / float(row_spacing)};
  }
};

}  // namespace torchaug
