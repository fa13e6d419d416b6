// Runs a lowered program on as many of torch's threads as it can use.
#pragma once

#include <string>

#include "cpu/run.h"
#include "cpu/threads.h"

namespace torchaug::cpu {

inline void execute(const Program& program, int64_t output_bytes, const std::string& isa) {
  Queue queue(program, output_bytes, isa);
  const int64_t thread_count = limit_thread_count(queue.count_useful_threads());
  if (thread_count > 1) queue.partition_for_threads(thread_count);
  run_on_threads(thread_count, [&]() noexcept { queue.work(); });
  queue.finish();
}

}  // namespace torchaug::cpu
