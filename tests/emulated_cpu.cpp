// Runs the plans that arrive on stdin with the best kernels of this CPU, which may be an emulated one that torch
// could not run on. emulated_cpu.py writes them, and reads the outputs.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "cpu/run.h"

namespace torchaug {
namespace {

template <class T>
std::vector<T> read_list() {
  int64_t length;
  if (std::fread(&length, sizeof length, 1, stdin) != 1) std::exit(0);
  std::vector<T> items(length);
  if (std::fread(items.data(), sizeof(T), length, stdin) != size_t(length)) std::exit(1);
  return items;
}

struct Tensors {
  std::vector<std::vector<uint8_t>> memory;
  std::vector<TensorView> arrays;

  // Each is its dtype followed by a size and a stride for each dimension, and then its bytes.
  explicit Tensors(int64_t count) {
    while (int64_t(arrays.size()) < count) {
      const std::vector<int64_t> layout = read_list<int64_t>();
      TensorView array{
          memory.emplace_back(read_list<uint8_t>()).data(), DType(layout[0]), int(layout.size() / 2), {}, {}};
      for (int dim = 0; dim < array.rank; ++dim) {
        array.sizes[dim] = layout[1 + 2 * dim];
        array.strides[dim] = layout[2 + 2 * dim];
      }
      arrays.push_back(array);
    }
  }
};

void run_one() {
  const std::vector<int64_t> counts = read_list<int64_t>();  // of records' numbers, inputs and outputs
  const std::vector<double> numbers = read_list<double>();
  const Tensors inputs(counts[1]), outputs(counts[2]);
  const Program program = lower(numbers, counts[0], inputs.arrays, outputs.arrays);
  cpu::Queue queue(program, INT32_MAX, cpu::list_supported_isas()[0]);
  queue.work();
  queue.finish();
  for (const std::vector<uint8_t>& bytes : outputs.memory) std::fwrite(bytes.data(), 1, bytes.size(), stdout);
  std::fflush(stdout);
}

}  // namespace
}  // namespace torchaug

int main() {
  while (true) torchaug::run_one();
}
