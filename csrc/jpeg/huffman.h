// The lookup tables that turn Huffman decoding into a state machine without data-dependent branches.
//
// A state is kStatesPerBlock * (block index in the MCU) + (zigzag index of the next coefficient). One step looks up the
// state's table, and in that the Entry for the next bits. A step decodes one or more symbols of one block.
#pragma once

#include <cstddef>
#include <cstdint>

#include "jpeg/header.h"

namespace torchaug::jpeg {

// A step may begin with short symbols that together cover up to this many coefficients.
inline constexpr int kMaxLeadingCoefficients = 2;
// Zigzag indices above 64 and below this one follow a run past the block's end. From it on, they follow an
// end-of-block code.
inline constexpr int kFirstEndOfBlockIndex = 80;
inline constexpr int kStatesPerBlock = kFirstEndOfBlockIndex + kBlockLength;
inline constexpr int kMaxMagnitudeBits = 11;
inline constexpr int kMaxStepBits = kMaxCodeLength + kMaxMagnitudeBits;

// With a `negated_bit_count` of 0, the entry links to the one at `link + (next 64 bits >> advance)`. If that count is 0
// too, the code is invalid.
struct Entry {
  union {
    int16_t leading[kMaxLeadingCoefficients];  // the coefficients before the last symbol, padded with zeros
    uint32_t link;
  };
  int8_t negated_bit_count;  // of all codes and magnitudes
  uint8_t advance;           // of the state
  uint16_t bias;             // added to the consumed bits, it gives the last coefficient modulo 2^16
};

// One object, so that the decoding loop needs one register for all tables. The widths of the arrays' elements let each
// be the memory operand of one instruction.
struct ScanTables {
  static constexpr int kMaxStates = kStatesPerBlock * kMaxMcuBlocks;
  static constexpr int kMaxEntries = 1 << 15;

  explicit ScanTables(const Header& header);

  // By state:
  uint16_t normalized_states[kMaxStates];  // the same state, or the start of the next block if this one has ended
  ptrdiff_t output_steps[kMaxStates];      // in bytes; keeps `output + state` on the next coefficient
  uint32_t first_entries[kMaxStates];      // of its table
  uint8_t shifts[kMaxStates];              // 64 minus that table's index width

  Entry entries[kMaxEntries];
};

}  // namespace torchaug::jpeg
