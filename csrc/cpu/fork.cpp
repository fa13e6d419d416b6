#include "cpu/fork.h"

#include <pthread.h>

#include <cstdio>
#include <cstring>

namespace torchaug::cpu {
namespace {

// Reads the kernel's PF_FORKNOEXEC flag from the ninth field of /proc/self/stat.
bool read_fork_flag() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  char text[256] = {};
  if (std::FILE* const file = std::fopen("/proc/self/stat", "re")) {
    text[std::fread(text, 1, sizeof text - 1, file)] = 0;
    std::fclose(file);
  }
  const char* const after_name = std::strrchr(text, ')');
  unsigned flags = 0;
  return after_name && std::sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags) == 1 &&
         flags & kForkedWithoutExec;
}

bool is_forked = read_fork_flag();
[[maybe_unused]] const int kForkHandlerStatus = pthread_atfork(nullptr, nullptr, [] { is_forked = true; });

}  // namespace

bool is_forked_process() { return is_forked; }

}  // namespace torchaug::cpu
