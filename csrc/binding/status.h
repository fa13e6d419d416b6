// Returns expected failures to Python as data, because torch does not preserve the type of an operator's exception.
#pragma once

#include <cstdio>
#include <cstring>
#include <new>
#include <stdexcept>

#include "binding/arrays.h"
#include "plan/error.h"

namespace torchaug {

// The layout of Status in torchaug_ext/_native/status.py.
struct Status {
  int64_t code;
  int64_t input_index;
  Error::Values values;
  char text[kStatusTextLength];
};

// Calls `body` and writes its outcome to `status`, a uint8 CPU tensor. Other exceptions are bugs, and propagate.
template <class Body>
void report_status(const Tensor& status, Body body) {
  if (!status.is_cpu() || status.scalar_type() != ScalarType::Byte || !status.is_contiguous() ||
      status.numel() != sizeof(Status)) {
    throw std::logic_error(join_text("status must be a contiguous uint8 CPU tensor of ", sizeof(Status),
                                     " elements, got ", describe_tensor(status)));
  }
  Status outcome{};
  const auto set_error = [&](const Error& error) {
    outcome = {int64_t(error.code), error.input_index, error.values, {}};
    std::snprintf(outcome.text, sizeof outcome.text, "%s", error.what());
  };
  try {
    body();
  } catch (const Error& error) {
    set_error(error);
  } catch (const std::invalid_argument& error) {
    set_error({ErrorCode::kInvalidArgument, error.what()});
  } catch (const std::bad_alloc&) {
    outcome = {int64_t(ErrorCode::kOutOfMemory), Error::kNoInput, {}, {}};
  }
  std::memcpy(status.mutable_data_ptr(), &outcome, sizeof outcome);
}

}  // namespace torchaug
