// Counts the occurrences of 256 levels.
#pragma once

namespace torchaug::cpu::TORCHAUG_ISA {

class LevelCounter {
 public:
  template <class T, class GetLevel = std::identity>
  void add(const T* __restrict pixels, ptrdiff_t length, GetLevel get_level = {}) {
    ptrdiff_t i = 0;
    for (; i + kCopies <= length; i += kCopies) {
      for (int copy = 0; copy < kCopies; ++copy) ++counts_[copy][get_level(pixels[i + copy])];
    }
    for (; i < length; ++i) ++counts_[i % kCopies][get_level(pixels[i])];
  }

  // Ends the counting.
  uint32_t* merge_counts() {
    for (int copy = 1; copy < kCopies; ++copy) {
      for (int level = 0; level < kLookupLength; ++level) counts_[0][level] += counts_[copy][level];
    }
    return counts_[0];
  }

 private:
  // Adjacent pixels are often equal, and increments of one counter wait for each other.
  static constexpr int kCopies = 4;

  uint32_t counts_[kCopies][kLookupLength] = {};
};

}  // namespace torchaug::cpu::TORCHAUG_ISA
