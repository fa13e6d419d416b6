// Running a program on the CPU: the choice of instruction set, and the work that threads share.
#pragma once

#include <atomic>
#include <exception>
#include <optional>
#include <string>
#include <vector>

#include "plan/program.h"

namespace torchaug::cpu {

struct Task {
  const Job* job;
  int frame;
  Range rows{};  // a row partition of a single-stage job; empty for all of it
};

// Distributes frames one at a time, since the costs of samples vary too much for a static partition.
class Queue {
 public:
  // `output_bytes` is the size of everything that the program writes.
  Queue(const Program& program, int64_t output_bytes, const std::string& isa);

  // The number of threads that the amount of work justifies.
  int64_t count_useful_threads() const;
  // Partitions tasks by rows where possible, if there are fewer than `threads`.
  void partition_for_threads(int64_t threads);
  // Takes tasks until none is left. Any number of threads may call it at once.
  void work() noexcept;
  // Throws the first error that any thread raised.
  void finish() const;

  std::optional<Task> take();

  const Program& program;
  const bool streams;  // the output is too large to stay in cache, so it should not pass through it

 private:
  void (*kernels_)(Queue&);
  std::vector<Task> tasks_;
  std::atomic<size_t> next_{0};
  size_t next_unshared_ = 0;
  bool is_shared_ = false;  // several threads take tasks
  std::atomic<bool> has_failed_{false};
  std::exception_ptr error_;
};

// The instruction sets that this build and this CPU have in common, best first.
std::vector<std::string> list_supported_isas();

namespace baseline {
void work(Queue& queue);
}
namespace avx2 {
void work(Queue& queue);
}
namespace avx512 {
void work(Queue& queue);
}

}  // namespace torchaug::cpu
