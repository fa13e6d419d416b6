// Decodes a scan to coefficients, as several interleaved streams on one core.
//
// One Huffman stream is a serial dependency chain, which leaves most of a core idle. But a decoder that starts at a
// wrong bit soon synchronizes with the true one. So each chunk of the scan is cut into spans, one loop decodes all
// spans at once, and each stream then continues until it meets its successor at the same bit and in the same state.
#pragma once

#include "jpeg/stream.h"

namespace torchaug::cpu::TORCHAUG_ISA {

// Consecutive MCUs. Each block has 64 quantized coefficients in zigzag order, of which the first is a DC difference.
struct McuRun {
  int16_t* coefficients;
  Range mcus;
  bool starts_interval;  // the DC predictions start from 0
};

class EntropyDecoder {
 public:
  // It decodes at least the MCUs `required`. It starts at the last restart marker before them, or else at MCU 0.
  EntropyDecoder(const jpeg::Header& header, Range required)
      : tables_(*new (tables_memory_.data()) jpeg::ScanTables(header)),
        window_(header.scan, header.restart_interval),
        mcu_count_(header.get_mcu_count()),
        blocks_per_mcu_(header.get_blocks_per_mcu()),
        interval_(header.restart_interval ? header.restart_interval : mcu_count_),
        required_end_(required.end()),
        passed_markers_(required.start / interval_),
        next_mcu_(passed_markers_ * interval_) {
    window_.skip_to_marker(passed_markers_);
    for (Stream& stream : streams_) stream.initialize(tables_, window_, blocks_per_mcu_);
  }
  EntropyDecoder(const EntropyDecoder&) = delete;

  // Returns the next MCUs, which stay valid until the next call. Some required MCU must remain.
  McuRun read_run() {
    while (next_run_ == runs_.size()) decode_chunk();
    return runs_[next_run_++];
  }

  // Rejects the file if the last required MCU is invalid, or if the rest has a marker that Pillow could reject.
  void finish() {
    while (!is_complete_) decode_chunk();
    window_.skip_to_marker(INT32_MAX);
    if (has_surplus_data_ && !window_.ends_with_zero()) jpeg::reject_damaged_file("the scan is longer than the image");
  }

 private:
  // More streams do not fit in x86's registers.
  static constexpr int kStreams = 3;
  // The coefficients of a chunk should stay in the second-level cache.
  static constexpr int kSpanBlocks = 768;
  // A shorter span does not repay its synchronization.
  static constexpr size_t kMinSpanBits = 2048;
  // Past its limit, a stream can decode a round and finish an MCU, and its successor can finish another.
  static constexpr size_t kOverrunBytes =
      (Stream::kStepsPerRound + 2 * jpeg::kMaxMcuBlocks * jpeg::kBlockLength) * jpeg::kMaxStepBits / 8 + 64;
  // The window keeps this much before a chunk, since the chunk could start inside a marker.
  static constexpr size_t kKeptBytes = ScanWindow::kMarkerBytes;
  static constexpr size_t kMaxChunkBits = 8 * (ScanWindow::kCapacity - kOverrunBytes - kKeptBytes - 1);
  // Periodic data, as in a flat image, may never synchronize. This many chunks then use one stream.
  static constexpr int kSerialChunksAfterFailure = 4;

  void decode_chunk() {
    const int stream_count = start_streams();
    Stream* active[kStreams];
    for (int index = 0; index < stream_count; ++index) active[index] = &streams_[index];
    decode_spans<kStreams>(active, stream_count);

    const size_t start_position = position_;
    const int start_mcu = next_mcu_;
    runs_.clear();
    next_run_ = 0;
    Stream* valid = &streams_[0];
    int first_valid_mcu = 0;
    for (int index = 1; index < stream_count; ++index) {
      if (const Stream::Checkpoint* checkpoint = synchronize(*valid, streams_[index])) {
        add_runs(*valid, first_valid_mcu);
        valid = &streams_[index];
        first_valid_mcu = checkpoint->mcu + 1;
      }
    }
    serial_chunk_count_ =
        stream_count > 1 && valid == &streams_[0] ? kSerialChunksAfterFailure : std::max(serial_chunk_count_ - 1, 0);
    add_runs(*valid, first_valid_mcu);
    position_ = valid->cursor.position;
    bits_per_mcu_ = double(position_ - start_position) / std::max(next_mcu_ - start_mcu, 1);
  }

  // Fills the window and divides the next chunk among the streams. Returns their count.
  int start_streams() {
    const double mean_bits_per_mcu = double(window_.count_remaining_bits() - position_) / (mcu_count_ + 1 - next_mcu_);
    const double cached_bits =
        (bits_per_mcu_ ? bits_per_mcu_ : mean_bits_per_mcu) * kStreams * kSpanBlocks / blocks_per_mcu_;
    const double required_bits = mean_bits_per_mcu * (required_end_ + 1 - next_mcu_) + kMinSpanBits;
    size_t chunk_bits = size_t(std::min({cached_bits, required_bits, double(kMaxChunkBits)}));
    const size_t dropped_bytes = position_ / 8 - std::min(position_ / 8, kKeptBytes);
    position_ -= 8 * dropped_bytes;
    window_.slide(dropped_bytes, (position_ + chunk_bits) / 8 + kOverrunBytes);
    chunk_bits = std::min(chunk_bits, window_.get_bit_count() - position_);

    const size_t count = serial_chunk_count_ ? 1 : std::clamp<size_t>(chunk_bits / kMinSpanBits, 1, kStreams);
    for (size_t index = 0; index < count; ++index) {
      streams_[index].restart(position_ + chunk_bits * index / count, position_ + chunk_bits * (index + 1) / count);
    }
    return int(count);
  }

  // Decodes the first `count` streams, at most kCount, until each has reached its limit or is full.
  template <int kCount>
  void decode_spans(Stream** streams, int count) {
    while (count == kCount) {
      for (int index = 0; index < kCount; ++index) streams[index]->prepare_round();
      if (const int stalled = decode_round<kCount>(tables_, window_.get_data(), streams); stalled < kCount)
        streams[stalled]->advance();
      for (int index = kCount - 1; index >= 0; --index) {
        Stream& stream = *streams[index];
        stream.add_checkpoint();
        if (stream.cursor.position >= stream.limit || stream.is_full()) streams[index] = streams[--count];
      }
    }
    if constexpr (kCount > 1) decode_spans<kCount - 1>(streams, count);
  }

  // The hot loop. Returns the index of a stream that stopped the round at an invalid code, or else kCount.
  template <int kCount>
  [[gnu::noinline]] static int decode_round(const jpeg::ScanTables& tables, const uint8_t* bits,
                                            Stream* const* streams) {
    static_assert(2 * jpeg::kMaxStepBits <= kPeekedBits);
    Cursor cursors[kCount];
#pragma GCC unroll 8
    for (int index = 0; index < kCount; ++index) cursors[index] = streams[index]->cursor;
    const int stalled = [&]() __attribute__((always_inline)) {
      for (int step = 0; step < Stream::kStepsPerRound; step += 2) {
#pragma GCC unroll 8
        for (int index = 0; index < kCount; ++index) {
          uint64_t word = peek_bits(bits, cursors[index]);
          if (!decode_step(tables, cursors[index], word)) [[unlikely]]
            return index;
          if (!decode_step(tables, cursors[index], word)) [[unlikely]]
            return index;
        }
      }
      return kCount;
    }();
#pragma GCC unroll 8
    for (int index = 0; index < kCount; ++index) streams[index]->cursor = cursors[index];
    return stalled;
  }

  // Advances `valid` to a checkpoint of `successor` and returns that, or returns null if it meets none.
  const Stream::Checkpoint* synchronize(Stream& valid, const Stream& successor) {
    // After a failure, it has the rest of the previous span to decode.
    if (valid.cursor.position < successor.start && !valid.is_full()) {
      valid.limit = successor.start;
      Stream* stream = &valid;
      decode_spans<1>(&stream, 1);
    }
    for (const Stream::Checkpoint& checkpoint : successor.get_checkpoints()) {
      while (valid.cursor.position < checkpoint.position && !valid.is_full()) valid.advance();
      if (valid.matches(checkpoint)) return &checkpoint;
    }
    return nullptr;
  }

  // Completes the stream's current MCU, and appends its MCUs from `first_mcu` on to the chunk.
  void add_runs(Stream& stream, int first_mcu) {
    stream.finish_mcu();
    for (const Stream::Event& event : stream.get_events()) {
      if (event.mcu < first_mcu) continue;
      append_mcus(stream.get_mcu(first_mcu), event.mcu - first_mcu);
      if (!is_complete_) pass_marker(event.code);
      first_mcu = event.mcu + 1;
    }
    append_mcus(stream.get_mcu(first_mcu), stream.get_mcu_index() - first_mcu);
  }

  int get_interval_end() const { return std::min((passed_markers_ + 1) * interval_, mcu_count_); }

  void append_mcus(int16_t* coefficients, int count) {
    if (is_complete_ || !count) return;
    const Range mcus{next_mcu_, count};
    runs_.push_back({coefficients, mcus, next_mcu_ == passed_markers_ * interval_});
    next_mcu_ = mcus.end();
    // The last required MCU is valid only if no overrun follows it, so one more MCU or a marker is decoded.
    is_complete_ = next_mcu_ > required_end_;
    if (std::min(next_mcu_ - 1, required_end_) < get_interval_end()) return;
    has_surplus_data_ = true;
    if (get_interval_end() < mcu_count_) jpeg::reject_damaged_file("a restart marker is missing");
  }

  void pass_marker(int code) {
    if (code == Stream::kInvalidCode) {
      if (next_mcu_ < mcu_count_) jpeg::reject_damaged_file("the scan contains an invalid code");
      has_surplus_data_ = true;
    } else if (code != passed_markers_ + 1 || next_mcu_ != get_interval_end()) {
      jpeg::reject_damaged_file("the scan's data ends prematurely");
    }
    ++passed_markers_;
    is_complete_ = next_mcu_ == required_end_;
  }

  const Scratch tables_memory_{sizeof(jpeg::ScanTables)};
  const jpeg::ScanTables& tables_;
  ScanWindow window_;
  const int mcu_count_, blocks_per_mcu_, interval_, required_end_;
  int passed_markers_;
  bool is_complete_ = false;       // the required MCUs are decoded and valid
  bool has_surplus_data_ = false;  // after the last MCU; some cameras pad with zeros
  int next_mcu_;
  size_t position_ = 0;      // of that MCU in the window
  double bits_per_mcu_ = 0;  // in the last chunk
  int serial_chunk_count_ = 0;
  Stream streams_[kStreams];
  std::vector<McuRun> runs_;
  size_t next_run_ = 0;
};

}  // namespace torchaug::cpu::TORCHAUG_ISA
