#include "jpeg/huffman.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "jpeg/rejection.h"

namespace torchaug::jpeg {
namespace {

// From this zigzag index on, a leading symbol could end the block, so a step decodes one symbol.
constexpr int kFirstTailIndex = kBlockLength - kMaxLeadingCoefficients;
// The table at index 0 has an index of 1 bit. Its entries are invalid, and link to itself.
constexpr int kInvalidTableShift = 63;
constexpr Entry kInvalidEntry{{}, 0, kInvalidTableShift, 0};

// A Huffman code followed by its magnitude's first bit, which is the sign. The sign determines the entry's bias.
struct SignedCode {
  uint32_t bits;
  uint8_t length;
  uint8_t remaining_bits;  // of the magnitude
  uint8_t advance;
  int16_t min_value;  // the coefficient if the remaining bits are 0
};

// Sorted by length, and in the order of their left-aligned bits within a length.
class SignedCodes {
 public:
  SignedCodes(HuffmanDefinition definition, bool is_dc) {
    const uint8_t* symbols = definition.data() + kMaxCodeLength;
    uint32_t code = 0;
    for (int length = 1; length <= kMaxCodeLength; ++length, code *= 2) {
      const int count = definition[length - 1];
      for (int i = 0; i < count; ++i) {
        const int run = symbols[i] >> 4;
        const int advance = is_dc ? 1 : run == 15 ? 16 : kFirstEndOfBlockIndex - 1;
        if (!(symbols[i] & 15)) add(code + i, length, 0, advance, 0);
      }
      for (int i = 0; i < count; ++i) {
        const int run = symbols[i] >> 4, size = symbols[i] & 15;
        if (!size || size > kMaxMagnitudeBits) continue;  // 8-bit images have no larger coefficients
        add(2 * (code + i), length + 1, size - 1, run + 1, 1 - (1 << size));
        add(2 * (code + i) + 1, length + 1, size - 1, run + 1, 1 << (size - 1));
      }
      code += count;
      symbols += count;
    }
  }

  const SignedCode* begin() const { return codes_; }
  const SignedCode* end() const { return codes_ + count_; }

 private:
  void add(uint32_t bits, int length, int remaining_bits, int advance, int min_value) {
    codes_[count_++] = {bits, uint8_t(length), uint8_t(remaining_bits), uint8_t(advance), int16_t(min_value)};
  }

  SignedCode codes_[2 * 256];
  int count_ = 0;
};

// The symbols of a step that precede its last one.
struct Prefix {
  uint32_t bits = 0;
  int length = 0;
  int advance = 0;
  uint32_t coefficients = 0;  // 16 bits each, in the order of memory
};

Entry create_entry(const Prefix& prefix, const SignedCode& code) {
  const uint32_t known_bits = (prefix.bits << code.length | code.bits) << code.remaining_bits;
  return {.link = prefix.coefficients,
          .negated_bit_count = int8_t(-(prefix.length + code.length + code.remaining_bits)),
          .advance = uint8_t(prefix.advance + code.advance),
          .bias = uint16_t(code.min_value - known_bits)};
}

class TableBuilder {
 public:
  explicit TableBuilder(Entry* entries) : entries_(entries) { allocate(1); }

  // Returns the index of a table whose steps start with one of `first`, and may continue with any of `following`.
  uint16_t build(int width, const SignedCodes& first, const SignedCodes* following) {
    const int table = allocate(width);
    following_ = following;
    add_short_codes(entries_ + table, width, {}, first);
    // In order of decreasing length, so that the first code of each second-level table determines its width.
    for (const SignedCode* code = first.end(); code != first.begin() && (--code)->length > width;) {
      const uint32_t index = code->bits >> (code->length - width);
      Entry& parent = entries_[table + index];
      if (parent.advance == kInvalidTableShift) {
        const int extra_bits = code->length - width;
        parent.link = allocate(extra_bits) - (index << extra_bits);
        parent.advance = uint8_t(64 - code->length);
      }
      const int unused_bits = 64 - parent.advance - code->length;
      std::fill_n(entries_ + (parent.link + (code->bits << unused_bits)), 1 << unused_bits, create_entry({}, *code));
    }
    return uint16_t(table);
  }

 private:
  int allocate(int width) {
    if (entry_count_ + (1 << width) > ScanTables::kMaxEntries)
      reject_unsupported_file("its Huffman tables are too large");
    std::fill_n(entries_ + entry_count_, 1 << width, kInvalidEntry);
    return std::exchange(entry_count_, entry_count_ + (1 << width));
  }

  // Overwrites those of the 2^width entries after `prefix` whose index holds another whole code.
  void add_short_codes(Entry* table, int width, const Prefix& prefix, const SignedCodes& codes) {
    for (const SignedCode& code : codes) {
      const int unused_bits = width - code.length;
      if (unused_bits < 0) return;
      Entry* const first_entry = table + (code.bits << unused_bits);
      std::fill_n(first_entry, 1 << unused_bits, create_entry(prefix, code));

      const int next_width = unused_bits - code.remaining_bits, advance = prefix.advance + code.advance;
      if (!following_ || next_width < 2 || advance > kMaxLeadingCoefficients) continue;
      for (int magnitude = 0; magnitude < 1 << code.remaining_bits; ++magnitude) {
        const Prefix longer{((prefix.bits << code.length | code.bits) << code.remaining_bits) + magnitude,
                            prefix.length + code.length + code.remaining_bits, advance,
                            prefix.coefficients | uint32_t(uint16_t(code.min_value + magnitude)) << 16 * (advance - 1)};
        add_short_codes(first_entry + (magnitude << next_width), next_width, longer, *following_);
      }
    }
  }

  Entry* entries_;
  int entry_count_ = 0;
  const SignedCodes* following_ = nullptr;
};

struct ComponentTables {
  uint16_t dc, ac, tail;
};

}  // namespace

ScanTables::ScanTables(const Header& header) {
  // Wider tables decode more symbols in a step, but take longer to build and leave the first-level cache.
  const int ac_width = std::clamp(int(std::bit_width(header.scan.size())) - 5, 8, 11);
  const int dc_width = ac_width - 2, tail_width = ac_width - 3;
  TableBuilder builder(entries);
  ComponentTables by_block[kMaxMcuBlocks], tables{};
  int block_count = 0;
  const Component* previous = nullptr;
  for (const Component& component : header.get_components()) {
    if (!previous || !std::ranges::equal(component.dc_table, previous->dc_table) ||
        !std::ranges::equal(component.ac_table, previous->ac_table)) {
      const SignedCodes dc(component.dc_table, true), ac(component.ac_table, false);
      tables = {builder.build(dc_width, dc, &ac), builder.build(ac_width, ac, &ac),
                builder.build(tail_width, ac, nullptr)};
    }
    for (int i = 0; i < component.get_block_count(); ++i) by_block[block_count++] = tables;
    previous = &component;
  }

  for (int block = 0; block < block_count; ++block) {
    const int next_block = (block + 1) % block_count, start = block * kStatesPerBlock;
    const auto set_range = [&](int first, int end, int table, int shift) {
      std::fill(first_entries + start + first, first_entries + start + end, table);
      std::fill(shifts + start + first, shifts + start + end, shift);
    };
    set_range(0, 1, by_block[block].dc, 64 - dc_width);
    set_range(1, kFirstTailIndex, by_block[block].ac, 64 - ac_width);
    set_range(kFirstTailIndex, kBlockLength, by_block[block].tail, 64 - tail_width);
    set_range(kBlockLength, kStatesPerBlock, by_block[next_block].dc, 64 - dc_width);
    set_range(kBlockLength + 1, kFirstEndOfBlockIndex, 0, kInvalidTableShift);
    const ptrdiff_t output_step = (kBlockLength - (next_block - block) * kStatesPerBlock) * ptrdiff_t(sizeof(int16_t));
    for (int index = 0; index < kStatesPerBlock; ++index) {
      const bool has_ended = index == kBlockLength || index >= kFirstEndOfBlockIndex;
      normalized_states[start + index] = uint16_t(has_ended ? next_block * kStatesPerBlock : start + index);
      output_steps[start + index] = has_ended ? output_step : 0;
    }
  }
}

}  // namespace torchaug::jpeg
