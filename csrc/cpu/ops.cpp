// The CPU library's torch operators.
#include <array>
#include <string>
#include <vector>

#include "binding/arrays.h"
#include "binding/status.h"
#include "cpu/execute.h"

namespace torchaug::cpu {
namespace {

// The dispatcher sends a call here only if every tensor is a dense one on the CPU.
void run_plan(const Tensor& records, int64_t length, const std::vector<Tensor>& inputs,
              const std::vector<Tensor>& outputs, const std::string& isa) {
  const std::vector<TensorView> written = to_arrays(outputs, true);
  const Program program = to_program(records, length, inputs, written);
  int64_t output_bytes = 0;
  for (size_t i = 0; i < outputs.size(); ++i) output_bytes += outputs[i].numel() * element_size(written[i].dtype);
  execute(program, output_bytes, isa);
}

void run(const Tensor& records, int64_t length, const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
         const std::string& isa, const Tensor& status) {
  report_status(status, [&] { run_plan(records, length, inputs, outputs, isa); });
}

// For each input that is a file, its reduction and its region's top, left, height and width.
void file_regions(const Tensor& records, int64_t length, const std::vector<Tensor>& inputs, const Tensor& regions,
                  const Tensor& status) {
  report_status(status, [&] {
    const std::span<int64_t> numbers = get_elements<int64_t>(regions, 5 * inputs.size());
    for (const File& file : to_program(records, length, inputs, std::nullopt).files) {
      const auto [rows, columns] = file.region;
      std::ranges::copy(std::array{file.reduction, rows.start, columns.start, rows.length, columns.length},
                        &numbers[5 * size_t(file.input)]);
    }
  });
}

// Writes the names of the instruction sets, best first.
void describe(const Tensor& answer) {
  std::string text;
  for (const std::string& name : list_supported_isas()) text.append(name).append(" ");
  std::ranges::copy(text, get_elements<uint8_t>(answer, text.size()).begin());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torchaug_ext, library) {
  library.def(
      "run(Tensor records, int length, Tensor[] inputs, Tensor(a!)[] outputs, str isa, Tensor(b!) status) -> ()");
  library.def("file_regions(Tensor records, int length, Tensor[] inputs, Tensor(a!) regions, Tensor(b!) status) -> ()");
  library.def("describe(Tensor(a!) answer) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(torchaug_ext, CPU, library) {
  library.impl("run", TORCH_BOX(&run));
  library.impl("file_regions", TORCH_BOX(&file_regions));
  library.impl("describe", TORCH_BOX(&describe));
}

}  // namespace torchaug::cpu
