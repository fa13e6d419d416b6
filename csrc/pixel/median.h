// The median of a window of any size, by a binary search for its value.
#pragma once

#include <cstdint>

#include "pixel/lanes.h"

namespace torchaug {

// Maps a float's bits to an unsigned integer that compares as the float does, and back.
template <class Unsigned>
TORCHAUG_INLINE Unsigned to_sort_key(Unsigned bits) {
  return bits ^ (-(bits >> 31) | 0x80000000u);
}
template <class Unsigned>
TORCHAUG_INLINE Unsigned from_sort_key(Unsigned key) {
  return key ^ (((key >> 31) - 1) | 0x80000000u);
}

// The largest Key with at most `rank` keys below it. `count_below(threshold)` counts the window's keys.
template <class Key, class Keys, class CountBelow>
TORCHAUG_INLINE Keys select_by_rank(Key rank, CountBelow count_below) {
  Keys result{};
  for (Key bit = Key(1) << (8 * sizeof(Key) - 1); bit; bit >>= 1) {
    const Keys candidate = result | bit;
    result = count_below(candidate) <= rank ? candidate : result;
  }
  return result;
}

}  // namespace torchaug
