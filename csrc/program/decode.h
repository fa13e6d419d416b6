// Splits an encoded program into its sections, and validates all that does not depend on control flow.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>

#include "instructions.h"

namespace torchaug::program {

inline constexpr int64_t kInstructionLength = sizeof(Instruction) / sizeof(int64_t);

constexpr bool is_index(int64_t index, int64_t count) { return uint64_t(index) < uint64_t(count); }

struct Sections {
  ProgramHeader header;
  std::span<const int64_t> constants, tables, instructions, results, records;

  int64_t sample_index_register() const { return header.constant_count + header.input_count; }
  int64_t first_temporary() const { return sample_index_register() + 1; }
  int64_t register_count() const { return first_temporary() + header.temporary_count; }

  Instruction get_instruction(int64_t index) const {
    Instruction instruction;
    std::memcpy(&instruction, &instructions[index * kInstructionLength], sizeof instruction);
    return instruction;
  }

  bool are_registers(std::span<const int64_t> indices) const {
    return std::ranges::all_of(indices, [count = register_count()](int64_t index) { return is_index(index, count); });
  }

  bool has_valid_records() const {
    int64_t plan_length = 0;
    for (auto rest = records; !rest.empty(); rest = rest.subspan(2 + rest[1])) {
      if (rest.size() < 2 || !is_index(rest[0], header.scope_count) || !is_index(rest[1], rest.size() - 1))
        return false;
      if (!are_registers(rest.subspan(2, rest[1]))) return false;
      plan_length += rest[1];
    }
    return plan_length <= header.max_plan_length;
  }
};

// Instructions are validated as they run, so that a sample does not pay for the branches that it skips.
inline std::optional<Sections> decode_sections(std::span<const int64_t> code) {
  constexpr size_t kHeaderWords = sizeof(ProgramHeader) / sizeof(int64_t);
  constexpr int64_t kMaxCount = 1 << 24;  // keeps the sums below from overflowing
  if (code.size() < kHeaderWords) return std::nullopt;
  if (!std::ranges::all_of(code.first(kHeaderWords), [](int64_t count) { return is_index(count, kMaxCount); })) {
    return std::nullopt;
  }
  Sections sections;
  std::memcpy(&sections.header, code.data(), sizeof(ProgramHeader));
  const ProgramHeader& header = sections.header;
  code = code.subspan(kHeaderWords);
  for (auto [section, length] : {std::pair{&sections.constants, header.constant_count},
                                 {&sections.tables, header.table_length},
                                 {&sections.instructions, header.instruction_count * kInstructionLength},
                                 {&sections.results, header.result_count},
                                 {&sections.records, header.record_word_count}}) {
    if (size_t(length) > code.size()) return std::nullopt;
    *section = code.first(length);
    code = code.subspan(length);
  }
  const bool is_valid = code.empty() && sections.register_count() <= kMaxRegisters &&
                        is_index(header.scope_count - 1, kMaxRegisters) && sections.are_registers(sections.results) &&
                        sections.has_valid_records();
  return is_valid ? std::optional(sections) : std::nullopt;
}

}  // namespace torchaug::program
