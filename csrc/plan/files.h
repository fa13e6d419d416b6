// Encoded inputs, and the region and scale of each that a program reads.
#pragma once

#include <span>

#include "plan/view.h"

namespace torchaug {

// An EXIF orientation, from 1 to 8.
struct Orientation {
  int code = 1;

  bool transposes() const { return code > 4; }
  bool mirrors_stored_rows() const { return code == 3 || code == 4 || code == 6 || code == 7; }
  bool mirrors_stored_columns() const { return code == 2 || code == 3 || code == 7 || code == 8; }
  // Of the upright image.
  bool mirrors_rows() const { return transposes() ? mirrors_stored_columns() : mirrors_stored_rows(); }
  bool mirrors_columns() const { return transposes() ? mirrors_stored_rows() : mirrors_stored_columns(); }
};

struct File {
  int input;                       // its index among the plan's tensors
  int view_index;                  // which has no data, unless the tensor holds decoded pixels
  std::span<const uint8_t> bytes;  // empty in that case
  int height, width;               // upright, at full scale
  Orientation orientation;
  int reduction;  // 1, 2, 4 or 8
  bool may_reduce;
  Rect region{};  // upright, at the reduced scale
  int reader_count = 0;

  int reduced(int length) const { return (length + reduction - 1) / reduction; }
};

struct Program;

// Chooses each file's reduction and region, and fits the stages that read it to them.
void plan_files(Program& program);

}  // namespace torchaug
