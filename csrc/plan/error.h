// An expected failure. Operators catch it and return it as data; see binding/status.h.
#pragma once

#include <array>
#include <locale>
#include <sstream>
#include <stdexcept>
#include <string>

#include "records.h"

namespace torchaug {

// The text of an error message, from strings and numbers.
template <class... Parts>
std::string join_text(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

// ErrorCode in torchaug_ext/_ir/ops.py defines the meaning of `text` and `values` for each code.
struct Error : std::runtime_error {
  using Values = std::array<double, 3>;
  static constexpr int kNoInput = -1;

  Error(ErrorCode code, const std::string& text, Values values = {}, int input_index = kNoInput)
      : std::runtime_error(text), code(code), values(values), input_index(input_index) {}

  ErrorCode code;
  Values values;
  int input_index;  // among the plan's inputs, which identifies the sample
};

}  // namespace torchaug
