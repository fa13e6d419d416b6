#pragma once

namespace torchaug::cpu {

// Whether this process was forked and has not executed a new program since, even if this library was loaded later.
bool is_forked_process();

}  // namespace torchaug::cpu
