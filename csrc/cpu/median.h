// Median filters. Up to 7x7 they are sorting networks, which the compiler prunes to what the median depends on.
#pragma once

#include "cpu/simd.h"
#include "pixel/median.h"

namespace torchaug::cpu::TORCHAUG_ISA {

struct Comparator {
  int low, high;
};

// Calls `visit(comparator)` along Batcher's odd-even merge sort of `length` values.
template <class Visit>
constexpr void for_each_comparator(int length, Visit visit) {
  for (int run = 1; run < length; run *= 2) {
    for (int distance = run; distance >= 1; distance /= 2) {
      for (int start = distance % run; start + distance < length; start += 2 * distance) {
        for (int low = start; low < start + distance && low + distance < length; ++low) {
          if (low / (2 * run) == (low + distance) / (2 * run)) visit(Comparator{low, low + distance});
        }
      }
    }
  }
}

template <int kLength>
inline constexpr auto kSortingNetwork = [] {
  constexpr int kCount = [] {
    int count = 0;
    for_each_comparator(kLength, [&](Comparator) { ++count; });
    return count;
  }();
  std::array<Comparator, kCount> network{};
  int count = 0;
  for_each_comparator(kLength, [&](Comparator comparator) { network[count++] = comparator; });
  return network;
}();

template <class Vector, int kLength>
TORCHAUG_INLINE void sort_lanes(Vector (&values)[kLength]) {
#pragma GCC unroll 256
  for (size_t index = 0; index < kSortingNetwork<kLength>.size(); ++index) {
    const auto [low, high] = kSortingNetwork<kLength>[index];
    const Vector smaller = minimum(values[low], values[high]);
    values[high] = maximum(values[low], values[high]);
    values[low] = smaller;
  }
}

// In a square whose rows and columns are sorted, an element with more than half of the square at or before it, or at or
// after it, cannot be the median. Equally many drop out on both sides.
constexpr bool is_median_candidate(int side, int row, int column) {
  return std::max((row + 1) * (column + 1), (side - row) * (side - column)) <= (side * side + 1) / 2;
}

constexpr int count_median_candidates(int side) {
  int count = 0;
  for (int index = 0; index < side * side; ++index) count += is_median_candidate(side, index / side, index % side);
  return count;
}

template <class T>
using LaneVector = std::conditional_t<kIsByte<T>, VecU8, VecF32>;

// `source` is `band` with a margin. Each column of kSide values is sorted once, and serves kSide outputs.
template <class T, int kSide>
inline void filter_median_by_sorting(const Planes source, const Planes band) {
  using Vector = LaneVector<T>;
  constexpr int kLanes = kVectorBytes / sizeof(T), kCandidateCount = count_median_candidates(kSide);
  const ptrdiff_t stride = round_up(source.width(), kLanes) + kLanes;
  const Scratch memory(kSide * stride * sizeof(T));
  T* const sorted = memory.data<T>();
  for (int channel = 0; channel < band.channels; ++channel) {
    for (int y = 0; y < band.height(); ++y) {
      const T* const input = source.plane<T>(channel) + y * source.pitch;
      for (int x = 0; x < source.width(); x += kLanes) {
        Vector column[kSide];
        for (int row = 0; row < kSide; ++row) column[row] = load<Vector>(input + row * source.pitch + x);
        sort_lanes(column);
        for (int row = 0; row < kSide; ++row) store(sorted + row * stride + x, column[row]);
      }
      for (int x = 0; x < band.width(); x += kLanes) {
        Vector candidates[kCandidateCount];
        int count = 0;
#pragma GCC unroll 8
        for (int row = 0; row < kSide; ++row) {
          Vector values[kSide];
          for (int column = 0; column < kSide; ++column)
            values[column] = load<Vector>(sorted + row * stride + x + column);
          sort_lanes(values);
#pragma GCC unroll 8
          for (int column = 0; column < kSide; ++column) {
            if (is_median_candidate(kSide, row, column)) candidates[count++] = values[column];
          }
        }
        sort_lanes(candidates);
        store(band.plane<T>(channel) + y * band.pitch + x, candidates[kCandidateCount / 2]);
      }
    }
  }
}

template <class T>
inline void filter_median_by_search(const Planes source, const Planes band, int side) {
  using Key = std::conditional_t<kIsByte<T>, uint8_t, uint32_t>;
  using Keys = std::conditional_t<kIsByte<T>, VecU8, VecU32>;
  for (int channel = 0; channel < band.channels; ++channel) {
    for (int y = 0; y < band.height(); ++y) {
      for (int x = 0; x < band.width(); x += kVectorBytes / sizeof(T)) {
        const T* const corner = source.plane<T>(channel) + y * source.pitch + x;
        Keys median = select_by_rank<Key, Keys>(Key(side * side / 2), [=](Keys threshold) {
          Keys count{};
          for (int row = 0; row < side; ++row) {
            for (int column = 0; column < side; ++column) {
              Keys keys = load<Keys>(corner + row * source.pitch + column);
              if constexpr (!kIsByte<T>) keys = to_sort_key(keys);
              count -= (Keys)(keys < threshold);
            }
          }
          return count;
        });
        if constexpr (!kIsByte<T>) median = from_sort_key(median);
        store(band.plane<T>(channel) + y * band.pitch + x, median);
      }
    }
  }
}

template <class T>
inline void filter_median(const Planes& source, const Planes& band, int side) {
  if (side == 3) return filter_median_by_sorting<T, 3>(source, band);
  if (side == 5) return filter_median_by_sorting<T, 5>(source, band);
  if (side == 7) return filter_median_by_sorting<T, 7>(source, band);
  filter_median_by_search<T>(source, band, side);
}

}  // namespace torchaug::cpu::TORCHAUG_ISA
