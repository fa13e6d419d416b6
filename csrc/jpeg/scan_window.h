// A sliding window over a scan's entropy-coded bits, with the byte stuffing removed.
//
// Each marker becomes a run of 1 bits, which is an invalid code in every Huffman table. So the decoding loop needs no
// test for the end of a restart interval or of the data: it stops at the invalid code.
#pragma once

#include "cpu/simd.h"

namespace torchaug::cpu::TORCHAUG_ISA {

class ScanWindow {
 public:
  // A step that starts before a marker leaves enough of its bits for an invalid code.
  static constexpr int kMarkerBytes = 6;
  static_assert(8 * kMarkerBytes > jpeg::kMaxStepBits + jpeg::kMaxCodeLength);
  static constexpr size_t kCapacity = 96 << 10;

  struct MarkerLocation {
    size_t position;  // of its first bit in the window
    int ordinal;      // the number of restart intervals that end at or before it
  };

  ScanWindow(std::span<const uint8_t> scan, bool has_restarts)
      : input_(scan.data()), input_end_(input_ + scan.size()), has_restarts_(has_restarts) {}

  const uint8_t* get_data() const { return memory_.data(); }
  size_t get_bit_count() const { return 8 * size_; }
  // Whether a zero byte precedes the end-of-image marker, once that is read.
  bool ends_with_zero() const { return ends_with_zero_; }
  // An upper bound on the data from the window's start on.
  size_t count_remaining_bits() const { return 8 * (size_ + (is_complete_ ? 0 : input_end_ - input_)); }

  // Returns the first marker that ends after `position`, or null.
  const MarkerLocation* find_marker(size_t position) const {
    const auto found = std::ranges::partition_point(
        markers_, [=](const MarkerLocation& marker) { return marker.position + 8 * kMarkerBytes <= position; });
    return found == markers_.end() ? nullptr : &*found;
  }

  // Drops the first `byte_count` bytes, and then reads until the window holds `min_size` bytes or is complete.
  void slide(size_t byte_count, size_t min_size) {
    uint8_t* const data = memory_.data();
    std::memmove(data, data + byte_count, size_ -= byte_count);
    std::erase_if(markers_, [=](const MarkerLocation& marker) { return marker.position < 8 * byte_count; });
    for (MarkerLocation& marker : markers_) marker.position -= 8 * byte_count;
    while (!is_complete_ && size_ < min_size) {
      copy_until_prefix(min_size);
      if (input_ != input_end_ && *input_ != jpeg::kMarkerPrefix) continue;
      if (!consume_escape()) {
        data[size_++] = jpeg::kMarkerPrefix;
        continue;
      }
      markers_.push_back({8 * size_, marker_count_});
      std::memset(data + size_, 0xFF, kMarkerBytes);
      size_ += kMarkerBytes;
    }
    std::memset(data + size_, 0xFF, sizeof(uint64_t));
  }

  // Skips the input up to the end of the marker with this ordinal, or of the image. It validates the markers.
  void skip_to_marker(int ordinal) {
    while (!is_complete_ && marker_count_ < ordinal) {
      const uint8_t* input = input_;
      for (; input_end_ - input > kVectorBytes; input += kVectorBytes) {
        const auto is_marker = (load<VecU8>(input) == 0xFF) & (load<VecU8>(input + 1) != 0);
        if (find_first_set((VecU8)is_marker) < kVectorBytes) break;
      }
      input_ = std::find(input, input_end_, jpeg::kMarkerPrefix);
      consume_escape();
    }
  }

 private:
  // Copies input bytes up to the next 0xFF. It may stop earlier once the window holds `min_size` bytes.
  void copy_until_prefix(size_t min_size) {
    const uint8_t *input = input_, *const input_end = input_end_;
    uint8_t *output = memory_.data() + size_, *const output_end = memory_.data() + min_size;
    while (output < output_end && input_end - input > kVectorBytes) {
      const auto bytes = load<VecU8>(input);
      store(output, bytes);
      const int length = find_first_set((VecU8)(bytes == 0xFF));
      if (length == kVectorBytes) {
        input += kVectorBytes;
        output += kVectorBytes;
        continue;
      }
      input += length;
      output += length;
      if (input[1]) break;
      input += 2;
      output += 1;
    }
    while (output < output_end && input != input_end && *input != jpeg::kMarkerPrefix) *output++ = *input++;
    input_ = input;
    size_ = output - memory_.data();
  }

  // Consumes the sequence that starts with 0xFF. Returns true for a marker, and false for a stuffed data byte.
  bool consume_escape() {
    const uint8_t* const code = std::find_if(input_, input_end_, [](int byte) { return byte != jpeg::kMarkerPrefix; });
    if (code == input_end_) jpeg::reject_damaged_file("the file is truncated");
    const bool has_fill_bytes = code > input_ + 1;
    ends_with_zero_ = input_[-1] == 0;  // the scan's header precedes its first byte
    input_ = code + 1;
    if (!*code && !has_fill_bytes) return false;
    is_complete_ = *code == jpeg::kEndOfImage;
    if (!is_complete_ && !(has_restarts_ && *code == jpeg::kFirstRestart + marker_count_ % jpeg::kRestartMarkerCount)) {
      jpeg::reject_damaged_file("the scan contains an unexpected marker");
    }
    ++marker_count_;
    return true;
  }

  const uint8_t* input_;
  const uint8_t* input_end_;
  bool has_restarts_;
  bool is_complete_ = false;  // the end-of-image marker is read
  bool ends_with_zero_ = false;
  int marker_count_ = 0;
  Scratch memory_{kCapacity + 2 * kAlignment};
  size_t size_ = 0;
  std::vector<MarkerLocation> markers_;
};

}  // namespace torchaug::cpu::TORCHAUG_ISA
