// Validates records against the format of their buffer.
#pragma once

#include <cmath>
#include <limits>
#include <span>

#include "plan/error.h"
#include "plan/files.h"
#include "plan/record.h"
#include "plan/view.h"

namespace torchaug {

[[noreturn]] void throw_invalid_header(std::span<const double> stream);
// The message lists the record's parameters, and `format` if that is set.
[[noreturn]] void throw_invalid_record(Record record, const char* problem, const Format* format);
[[noreturn]] void throw_out_of_range(Record record, double value, int64_t low, int64_t high);

inline void require(bool condition, Record record, const char* problem) {
  if (!condition) throw_invalid_record(record, problem, nullptr);
}

// For a requirement on the format of an image.
inline void require(bool condition, Record record, const char* problem, const Format& format) {
  if (!condition) throw_invalid_record(record, problem, &format);
}

// `value` as an int, if it is a whole number in [low, high].
inline int to_checked_int(double value, int64_t low, int64_t high, Record record) {
  if (!(std::abs(value) <= INT32_MAX)) throw_out_of_range(record, value, low, high);
  const int integer = int(value);
  if (integer < low || integer > high || integer != value) throw_out_of_range(record, value, low, high);
  return integer;
}

inline void require_finite(std::span<const double> values, Record record) {
  for (double value : values) {
    require(std::abs(value) <= std::numeric_limits<float>::max(), record, "has a parameter that is not finite");
  }
}

// The record at the start of `stream`, once its header and length are validated.
inline Record read_record(std::span<const double> stream, int64_t buffer_count) {
  if (stream.size() < kHeaderLength || !(stream[0] >= 0 && stream[0] < int(Op::kCount))) throw_invalid_header(stream);
  const Record record(stream.data());
  to_checked_int(stream[1], 0, buffer_count - 1, record);
  const Layout& layout = record.layout();
  const int count = to_checked_int(stream[2], layout.fixed_count, int64_t(stream.size()) - kHeaderLength, record);
  require(layout.has_list == (count > layout.fixed_count), record, "has the wrong length");
  // Fills and values may be anything that a float image can hold.
  require_finite(stream.subspan(kHeaderLength, layout.fixed_count), record);
  return record;
}

// Validates a step for a buffer of `format`, and updates that to the step's result.
void apply_to_format(Record record, Format& format);

// The sample that a load or a store names, and its format.
FrameSequenceView validate_frames(Record record, std::span<const TensorView> arrays, Format& format);

// The file that a decode names, and its format. `pixels` is set if it is decoded already.
File validate_file(Record record, std::span<const TensorView> arrays, FrameSequenceView& pixels, Format& format);

}  // namespace torchaug
