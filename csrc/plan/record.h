// Reading one record of a plan.
#pragma once

#include <cstring>
#include <span>

#include "plan/op_classes.h"
#include "records.h"

namespace torchaug {

class Record {
 public:
  Record() = default;
  explicit Record(const double* start) : start_(start) {}

  explicit operator bool() const { return start_ != nullptr; }
  Op op() const { return static_cast<Op>(static_cast<int>(start_[0])); }
  int buffer() const { return static_cast<int>(start_[1]); }
  const Layout& layout() const { return kLayouts[static_cast<int>(op())]; }
  std::span<const double> parameters() const { return {start_ + kHeaderLength, size_t(static_cast<int>(start_[2]))}; }
  size_t length() const { return kHeaderLength + parameters().size(); }
  std::span<const double> list() const { return parameters().subspan(layout().fixed_count); }

  // The list's entry for a channel; a list of one serves them all.
  double for_channel(int channel) const { return list()[list().size() == 1 ? 0 : channel]; }

  template <class Step>
  Step as() const {
    Step step;
    std::memcpy(&step, start_ + kHeaderLength, sizeof step);
    return step;
  }

 private:
  const double* start_ = nullptr;
};

template <class Enum>
Enum to_enum(double code) {
  return static_cast<Enum>(static_cast<int>(code));
}

}  // namespace torchaug
