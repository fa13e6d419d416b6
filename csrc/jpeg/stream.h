// One Huffman decoding stream: a cursor, the coefficients that it wrote, and the markers and errors that it met.
#pragma once

#include "jpeg/scan_window.h"

namespace torchaug::cpu::TORCHAUG_ISA {

struct Cursor {
  size_t position;  // in bits, from the window's start
  size_t state;     // see jpeg/huffman.h
  int16_t* output;  // `output + state` is the next coefficient's address
};

inline constexpr int kPeekedBits = 64 - 7;

// Returns at least kPeekedBits bits from the cursor on, left-aligned.
TORCHAUG_INLINE uint64_t peek_bits(const uint8_t* bits, const Cursor& cursor) {
  return __builtin_bswap64(load<uint64_t>(bits + cursor.position / 8)) << cursor.position % 8;
}

// Returns the same cursor with a state that is never past the end of a block.
TORCHAUG_INLINE Cursor normalize(const jpeg::ScanTables& tables, const Cursor& cursor) {
  return {cursor.position, tables.normalized_states[cursor.state],
          reinterpret_cast<int16_t*>(reinterpret_cast<char*>(cursor.output) + tables.output_steps[cursor.state])};
}

// Decodes one step from `word`, and shifts its bits out. At an invalid code it consumes nothing and returns false.
TORCHAUG_INLINE bool decode_step(const jpeg::ScanTables& tables, Cursor& cursor, uint64_t& word) {
  size_t index = uint32_t(word >> tables.shifts[cursor.state]) + tables.first_entries[cursor.state];
  ptrdiff_t negated_bit_count = tables.entries[index].negated_bit_count;
  if (!negated_bit_count) [[unlikely]] {
    index = uint32_t(word >> tables.entries[index].advance) + tables.entries[index].link;
    negated_bit_count = tables.entries[index].negated_bit_count;
    if (!negated_bit_count) return false;
  }
  cursor = normalize(tables, cursor);
  store(cursor.output + cursor.state, load<uint32_t>(tables.entries[index].leading));
  cursor.state += tables.entries[index].advance;
  cursor.output[cursor.state - 1] = int16_t((word >> (negated_bit_count & 63)) + tables.entries[index].bias);
  cursor.position -= negated_bit_count;
  word <<= -negated_bit_count & 63;
  return true;
}

class Stream {
 public:
  static constexpr int kStepsPerRound = 64;
  static constexpr int kCapacityBlocks = 3072;
  static constexpr int kInvalidCode = -1;
  static constexpr int kOverrun = -2;  // the previous MCU consumed bits of a marker

  // An event ends its MCU, which is not part of the image. Before a marker, that MCU holds the decoded padding.
  struct Event {
    int mcu;   // in this stream's buffer
    int code;  // a marker's ordinal, or one of the two errors
  };

  // A cursor after some round, normalized.
  struct Checkpoint {
    size_t position, state;
    int mcu;
  };

  void initialize(const jpeg::ScanTables& tables, const ScanWindow& window, int blocks_per_mcu) {
    tables_ = &tables;
    window_ = &window;
    mcu_length_ = blocks_per_mcu * jpeg::kBlockLength;
    begin_ = memory_.data<int16_t>() + kFrontPadding;
  }

  // Starts at an MCU that is assumed to begin at `span_start`.
  void restart(size_t span_start, size_t span_limit) {
    start = span_start;
    limit = span_limit;
    cursor = {start, 0, begin_};
    zeroed_end_ = begin_;
    events_.clear();
    checkpoint_count_ = 0;
  }

  // Blocks are written sparsely, so all that a round can reach must be zeroed first.
  void prepare_round() {
    for (; zeroed_end_ < cursor.output + cursor.state + kMaxRoundLength; zeroed_end_ += kZeroingLength) {
      int16_t* const start = zeroed_end_;
#pragma GCC unroll 32
      for (int offset = 0; offset < kZeroingLength; offset += kI16Lanes) store(start + offset, VecI16{});
    }
  }

  void add_checkpoint() {
    if (checkpoint_count_ == kMaxCheckpoints) return;
    const Cursor normalized = normalize(*tables_, cursor);
    checkpoints_[checkpoint_count_++] = {normalized.position, normalized.state, get_mcu_index()};
  }

  // Decodes one step, or else passes the marker or the error at the cursor.
  void advance() {
    prepare_round();
    uint64_t word = peek_bits(window_->get_data(), cursor);
    if (!decode_step(*tables_, cursor, word)) pass_invalid_code();
  }

  // Advances to the start of the next MCU.
  void finish_mcu() {
    for (const int16_t* const start = get_mcu(get_mcu_index()); get_block_start() < start + mcu_length_;) advance();
  }

  bool matches(const Checkpoint& checkpoint) const {
    return cursor.position == checkpoint.position && normalize(*tables_, cursor).state == checkpoint.state;
  }
  bool is_full() const { return cursor.output - begin_ >= kCapacityBlocks * jpeg::kBlockLength; }
  int get_mcu_index() const { return int(get_block_start() - begin_) / mcu_length_; }
  int16_t* get_mcu(int index) const { return begin_ + index * mcu_length_; }
  std::span<const Event> get_events() const { return events_; }
  std::span<const Checkpoint> get_checkpoints() const { return {checkpoints_, size_t(checkpoint_count_)}; }

  Cursor cursor;
  size_t start, limit;  // the positions of its span

 private:
  static constexpr int kMaxCheckpoints = 64;
  static constexpr int kFrontPadding = round_up(jpeg::ScanTables::kMaxStates, kAlignment);
  // A step ends at most one block, and an end-of-block code writes a zero up to two blocks ahead.
  static constexpr int kMaxRoundLength = (kStepsPerRound + 4) * jpeg::kBlockLength;
  static constexpr int kZeroingLength = 8 * jpeg::kBlockLength;
  // Once full, a stream can still decode a round, skip an MCU at an error, and finish two MCUs.
  static constexpr int kMemoryLength = 2 * kFrontPadding + kCapacityBlocks * jpeg::kBlockLength + 2 * kMaxRoundLength +
                                       3 * jpeg::kMaxMcuBlocks * jpeg::kBlockLength + kZeroingLength;

  const int16_t* get_block_start() const {
    const Cursor normalized = normalize(*tables_, cursor);
    return normalized.output + normalized.state / jpeg::kStatesPerBlock * jpeg::kStatesPerBlock;
  }

  // An error is only recorded, since it is expected in a stream that has not synchronized yet.
  [[gnu::noinline]] void pass_invalid_code() {
    const int mcu = get_mcu_index();
    const ScanWindow::MarkerLocation* const marker = window_->find_marker(cursor.position);
    const bool is_at_marker = marker && marker->position < cursor.position + 8;
    const bool is_at_end = cursor.position >= window_->get_bit_count();
    int code = is_at_end ? kOverrun : kInvalidCode;
    if (is_at_marker) {
      const bool is_mcu_start = !normalize(*tables_, cursor).state;
      code = is_mcu_start && cursor.position > marker->position ? kOverrun : marker->ordinal;
    }
    events_.push_back({mcu, code});
    const size_t position =
        is_at_marker ? marker->position + 8 * ScanWindow::kMarkerBytes : cursor.position + !is_at_end;
    cursor = {position, 0, get_mcu(mcu + 1)};
    std::fill_n(cursor.output, jpeg::kBlockLength, 0);  // a run past the last block's end writes here
  }

  const jpeg::ScanTables* tables_;
  const ScanWindow* window_;
  int mcu_length_;
  Scratch memory_{kMemoryLength * sizeof(int16_t)};
  int16_t* begin_;
  int16_t* zeroed_end_;
  std::vector<Event> events_;
  Checkpoint checkpoints_[kMaxCheckpoints];
  int checkpoint_count_;
};

}  // namespace torchaug::cpu::TORCHAUG_ISA
