// How the decoder passes a file to Pillow after it has accepted the header.
#pragma once

#include "plan/error.h"

namespace torchaug::jpeg {

[[noreturn]] inline void reject_damaged_file(const char* reason) { throw Error(ErrorCode::kDecodeFailed, reason); }
[[noreturn]] inline void reject_unsupported_file(const char* reason) {
  throw Error(ErrorCode::kDecodeUnsupported, reason);
}

}  // namespace torchaug::jpeg
