// Runs a function on several threads: torch's, or new ones in a forked process.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <system_error>
#include <thread>
#include <vector>

#include "cpu/fork.h"

namespace torchaug::cpu {

// Returns at most `useful_count`, and at most torch's intra-op thread count.
inline int64_t limit_thread_count(int64_t useful_count) {
  return useful_count > 1 ? std::min<int64_t>(useful_count, torch::stable::get_num_threads()) : 1;
}

// Calls `work` on up to `thread_count` threads, and waits for them. Each call must take tasks until none is left.
template <class Work>
void run_on_threads(int64_t thread_count, const Work& work) {
  static_assert(noexcept(work()));
  if (thread_count <= 1) return work();
  if (!is_forked_process()) return torch::stable::parallel_for(0, thread_count, 1, [&](int64_t, int64_t) { work(); });
  // OpenMP's threads do not survive a fork, and a child that waits for them hangs.
  std::vector<std::jthread> threads;
  try {
    while (int64_t(threads.size()) + 1 < thread_count) threads.emplace_back(std::cref(work));
  } catch (const std::system_error&) {  // the threads that did start take all tasks
  }
  work();
}

}  // namespace torchaug::cpu
