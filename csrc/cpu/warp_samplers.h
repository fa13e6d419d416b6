// Interpolates one layer of a CellImage along a row of positions.
#pragma once

#include "cpu/cells.h"
#include "cpu/simd.h"
#include "pixel/warp.h"

namespace torchaug::cpu::TORCHAUG_ISA {

// The input positions of one output row. `length` is a multiple of kF32Lanes.
struct RowPositions {
  float* x;
  float* y;
  int length;
};

// The taps of one vector of positions along both axes. Weights outside the image are already moved to the coverage.
template <int kTapsX, int kTapsY>
struct Footprint {
  WarpTaps<VecF32, kTapsX> horizontal;
  WarpTaps<VecF32, kTapsY> vertical;
  bool is_inner;  // no tap of any lane is outside the image

  VecF32 get_coverage() const { return horizontal.coverage * vertical.coverage; }
};

// Its methods are passed a copy, which the stores of their loops cannot alias.
struct RowSampler {
  const uint32_t* cells;
  Rect rect;  // of the cells
  int pitch;
  float image_height, image_width;
  Border border;
  float fills[kCellChannels];

  template <int kTapsX, int kTapsY = kTapsX>
  [[gnu::always_inline]] Footprint<kTapsX, kTapsY> locate(VecF32 x, VecF32 y) const {
    constexpr float kRadiusX = kTapsX * 0.5f, kRadiusY = kTapsY * 0.5f;
    const bool is_inner =
        all_set((x > kRadiusX) & (x < image_width - kRadiusX) & (y > kRadiusY) & (y < image_height - kRadiusY));
    if (!is_inner) {
      x = fold_position(x, image_width, border);
      y = fold_position(y, image_height, border);
    }
    Footprint<kTapsX, kTapsY> footprint{compute_warp_taps<kTapsX>(x, border), compute_warp_taps<kTapsY>(y, border),
                                        is_inner};
    if (!is_inner) {
      clip_taps(footprint.horizontal, x, image_width, border);
      clip_taps(footprint.vertical, y, image_height, border);
    }
    return footprint;
  }

  // The index of each lane's first tap. Clamping into the margin also repeats the image's edge.
  [[gnu::always_inline]] VecI32 get_indices(VecF32 first_x, VecF32 first_y) const {
    const auto to_relative = [=](Range range, VecF32 first) {
      return clamp(round_to_ints(first) - range.start, VecI32{}, splat<VecI32>(range.length - CellImage::kMargin - 1));
    };
    return to_relative(rect.rows, first_y) * pitch + to_relative(rect.columns, first_x);
  }

  // Whether every lane is so far outside the image that the result is the fill.
  [[gnu::always_inline]] bool is_all_fill(VecF32 x, VecF32 y) const {
    return border < Border::kEdge && all_set((x < -2) | (x > image_width + 2) | (y < -2) | (y > image_height + 2));
  }

  // Under a rotation, the hardware prefetcher does not find the cells that the next rows read.
  [[gnu::always_inline]] void prefetch_below(uint32_t index, int row_count) const {
    __builtin_prefetch((const void*)(uintptr_t(cells) + sizeof *cells * (index + size_t(row_count + 1) * pitch)));
  }

  uint32_t pack_fills() const {
    uint32_t cell = 0;
    for (int channel = 0; channel < kCellChannels; ++channel) {
      cell |= uint32_t(round_to_levels(splat<VecF32>(fills[channel]))[0]) << 8 * channel;
    }
    return cell;
  }
};

// How a vector of outputs lies relative to the image.
enum class Overlap { kInner, kEdge, kNone };

// Calls `prepare(x, state)` for a batch of vectors, and then `finish(x, state)` for each. As one loop, the chain from a
// position over an index and a load to a sum is too long for the CPU to overlap its iterations.
template <class State, class Prepare, class Finish>
TORCHAUG_INLINE void run_in_two_phases(int length, Prepare prepare, Finish finish) {
  constexpr int kBatchLength = 16;
  State states[kBatchLength];
  for (int start = 0; start < length; start += kBatchLength * kF32Lanes) {
    const int count = std::min((length - start) / kF32Lanes, kBatchLength);
    for (int i = 0; i < count; ++i) prepare(start + i * kF32Lanes, states[i]);
    for (int i = 0; i < count; ++i) finish(start + i * kF32Lanes, states[i]);
  }
}

template <int kTaps>
[[gnu::noinline, gnu::flatten]] void sample_floats(const RowSampler sampler, RowPositions positions, float* output) {
  struct State {
    Footprint<kTaps, kTaps> footprint;
    uint32_t indices[kF32Lanes];
  };
  const auto prepare = [&](int x, State& state) {
    state.footprint = sampler.locate<kTaps>(load<VecF32>(positions.x + x), load<VecF32>(positions.y + x));
    store(state.indices, sampler.get_indices(state.footprint.horizontal.first, state.footprint.vertical.first));
  };
  run_in_two_phases<State>(positions.length, prepare, [&](int x, const State& state) {
    VecF32 sum{};
#pragma GCC unroll 4
    for (int row = 0; row < kTaps; ++row) {
      VecU8 taps[4];
      load_cells(sampler.cells + ptrdiff_t(row) * sampler.pitch, state.indices, taps);
      VecF32 row_sum{};
      for (int tap = 0; tap < kTaps; ++tap) row_sum += (VecF32)taps[tap] * state.footprint.horizontal.weights[tap];
      sum += row_sum * state.footprint.vertical.weights[row];
    }
    store(output + x, blend_fill(sum, state.footprint.get_coverage(), sampler.fills[0], sampler.border));
  });
}

// Copies whole cells. It overwrites `positions.x` with their indices. The fill takes the place of a cell of the margin
// that no clamped index reaches.
template <class Cell>
[[gnu::noinline, gnu::flatten]] void sample_nearest(const RowSampler sampler, RowPositions positions,
                                                    Cell* __restrict output) {
  Cell* const cells = (Cell*)sampler.cells;
  const int fill_index = sampler.rect.columns.length - 1;
  cells[fill_index] = Cell(sampler.pack_fills());
  const auto write_indices = [&](auto get_indices) {
    for (int x = 0; x < positions.length; x += kF32Lanes) {
      store(positions.x + x, get_indices(load<VecF32>(positions.x + x), load<VecF32>(positions.y + x)));
    }
  };
  // The cells cover every pixel of the image that an output reads, so a position outside them is fill or unused.
  const auto write_indices_with_fill = [&](auto to_integers) {
    const auto [rows, columns] = sampler.rect;
    write_indices([&](VecF32 x, VecF32 y) {
      constexpr int kMargin = CellImage::kMargin;
      const VecU32 column = (VecU32)to_integers(x) - (columns.start + kMargin),
                   row = (VecU32)to_integers(y) - (rows.start + kMargin);
      const VecI32 is_image = (column <= columns.length - 2u * kMargin - 1) & (row <= rows.length - 2u * kMargin - 1);
      return is_image ? row * sampler.pitch + column + kMargin * (sampler.pitch + 1)
                      : splat<VecU32>(unsigned(fill_index));
    });
  };
  if (sampler.border == Border::kHard) {
    write_indices_with_fill([=](VecF32 position) { return round_to_ints(round_down(position)); });
  } else if (sampler.border < Border::kEdge) {
    write_indices_with_fill([=](VecF32 position) { return round_to_ints(position - 0.5f); });
  } else {
    write_indices([&](VecF32 x, VecF32 y) {
      const auto footprint = sampler.locate<1>(x, y);
      return sampler.get_indices(footprint.horizontal.first, footprint.vertical.first);
    });
  }
#pragma GCC unroll 8
  for (int x = 0; x < positions.length; ++x) output[x] = cells[load<uint32_t>(positions.x + x)];
}

// In the byte samplers, channel c of a cell is the low word of `words[c % 2]` if c < 2, and otherwise the high one.
TORCHAUG_INLINE VecF32 extract_channel(const VecI16 (&words)[2], int channel) {
  return to_floats((channel < 2 ? (VecI32)((VecU32)words[channel % 2] << 16) : (VecI32)words[channel % 2]) >> 16);
}

// Returns cells of `get_sample(channel)` blended with the fill. The small term rounds ties up, as the fixed-point
// arithmetic does, so that a pixel does not depend on the other lanes.
template <class GetSample>
TORCHAUG_INLINE VecU32 blend_cells_with_fill(const RowSampler& sampler, VecF32 coverage, GetSample get_sample) {
  VecU32 cells{};
#pragma GCC unroll 4
  for (int channel = 0; channel < kCellChannels; ++channel) {
    const VecF32 value = blend_fill(get_sample(channel) + 0x1p-8f, coverage, sampler.fills[channel], sampler.border);
    cells |= (VecU32)round_to_levels(value) << 8 * channel;
  }
  return cells;
}

// Repeats the low word of each 32-bit lane in its high word.
TORCHAUG_INLINE VecU16 repeat_low_words(VecU32 values) {
  return (VecU16)shuffle_blocks((VecU8)values, repeat_block(Block{0, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9, 12, 13, 12, 13}));
}

// Bilinear positions are 16.16 fixed point if the image's sides are at most this.
inline constexpr int kMaxFixedPointSide = 32000;

// Without kBlendsRows, every position lies on the center of a row.
template <bool kBlendsRows>
[[gnu::noinline, gnu::flatten]] void sample_bilinear_bytes(const RowSampler sampler, RowPositions positions,
                                                           uint32_t* output) {
  struct State {
    uint32_t indices[kF32Lanes];
    VecI16 weight_x, weight_y;
    Overlap overlap;
  };
  const auto repeat_pair = [=](int low, int high) {
    return (VecI16)splat<VecU32>((low & 0xFFFFu) | unsigned(high) << 16);
  };
  const Rect& rect = sampler.rect;
  const VecI16 origin = repeat_pair(rect.columns.start, rect.rows.start), strides = repeat_pair(1, sampler.pitch);
  const VecI16 first_inner = repeat_pair(CellImage::kMargin, CellImage::kMargin);
  const VecI16 last_inner = repeat_pair(rect.columns.length, rect.rows.length) - (CellImage::kMargin + 2);
  const VecU32 fill = splat<VecU32>(sampler.pack_fills());

  const auto prepare = [&](int x, State& state) {
    VecU32 fixed_x, fixed_y;
    // Returns each lane's cell as a pair of words, the column and the row.
    const auto convert = [&](VecF32 source_x, VecF32 source_y) {
      fixed_x = (VecU32)round_to_ints(source_x * 65536 - 32768);
      fixed_y = (VecU32)round_to_ints(source_y * 65536 - 32768);
      return (VecI16)((VecU16)(fixed_x >> 16 | (fixed_y & 0xFFFF0000)) - (VecU16)origin);
    };
    const VecF32 source_x = load<VecF32>(positions.x + x), source_y = load<VecF32>(positions.y + x);
    VecI16 pairs = convert(source_x, source_y);
    state.overlap = Overlap::kInner;
    if (!all_set((VecI32)maximum(pairs, first_inner) == (VecI32)minimum(pairs, last_inner))) {
      if (sampler.border < Border::kEdge)
        state.overlap = sampler.is_all_fill(source_x, source_y) ? Overlap::kNone : Overlap::kEdge;
      pairs = convert(fold_position(source_x, sampler.image_width, sampler.border),
                      fold_position(source_y, sampler.image_height, sampler.border));
      pairs = clamp(pairs, VecI16{}, last_inner + 1);
    }
    store(state.indices, multiply_add_pairs(pairs, strides));
    sampler.prefetch_below(state.indices[0], 1 + kBlendsRows);
    state.weight_x = (VecI16)(repeat_low_words(fixed_x) >> 1);
    state.weight_y = (VecI16)(repeat_low_words(fixed_y) >> 1);
  };

  const auto interpolate = [=](VecI16 a, VecI16 b, VecI16 weight) { return a + multiply_high(b - a, weight); };
  run_in_two_phases<State>(positions.length, prepare, [&](int x, const State& state) {
    if (state.overlap == Overlap::kNone) return store(output + x, fill);
    VecI16 sums[2];  // with 7 fraction bits
#pragma GCC unroll 2
    for (int row = 0; row <= kBlendsRows; ++row) {
      VecU8 taps[4];
      load_cells(sampler.cells + row * sampler.pitch, state.indices, taps);
      const auto left = (VecU16)taps[0], right = (VecU16)taps[1];
      const VecI16 even = interpolate((VecI16)(left << 7 & 0x7F80), (VecI16)(right << 7 & 0x7F80), state.weight_x);
      const VecI16 odd = interpolate((VecI16)(left >> 1 & 0x7F80), (VecI16)(right >> 1 & 0x7F80), state.weight_x);
      sums[0] = row ? interpolate(sums[0], even, state.weight_y) : even;
      sums[1] = row ? interpolate(sums[1], odd, state.weight_y) : odd;
    }
    if (state.overlap == Overlap::kInner) {
      return store(output + x, (VecU16)(sums[0] + 64) >> 7 | ((VecU16)(sums[1] + 64) << 1 & 0xFF00));
    }
    // A tap outside the image has repeated the edge, so without it the sum is smaller by the coverage.
    const VecF32 coverage =
        sampler.locate<2>(load<VecF32>(positions.x + x), load<VecF32>(positions.y + x)).get_coverage();
    store(output + x, blend_cells_with_fill(sampler, coverage, [&](int channel) {
            return extract_channel(sums, channel) * coverage * (1.f / 128);
          }));
  });
}

// Sums levels that are centered on 128, with 6 fraction bits. The weights have 14. One tap suffices for an axis along
// which every position lies on a pixel's center, as in a shear or a translation along the other axis.
template <int kTapsX, int kTapsY>
[[gnu::noinline, gnu::flatten]] void sample_bytes(const RowSampler sampler, RowPositions positions, uint32_t* output) {
  struct State {
    uint32_t indices[kF32Lanes];
    VecI16 weights_x[kTapsX], weights_y[kTapsY];
    VecF32 coverage, center;
    Overlap overlap;
  };
  const auto prepare = [&](int x, State& state) {
    const VecF32 source_x = load<VecF32>(positions.x + x), source_y = load<VecF32>(positions.y + x);
    const auto footprint = sampler.locate<kTapsX, kTapsY>(source_x, source_y);
    state.overlap = footprint.is_inner                        ? Overlap::kInner
                    : sampler.is_all_fill(source_x, source_y) ? Overlap::kNone
                                                              : Overlap::kEdge;
    if (state.overlap == Overlap::kNone) return;
    store(state.indices, sampler.get_indices(footprint.horizontal.first, footprint.vertical.first));
    // Returns the sum of the weights.
    const auto convert_weights = [&]<int kTaps>(const VecF32(&weights)[kTaps], VecI16* fixed_weights) {
      VecF32 sum{};
      for (int tap = 0; tap < kTaps; ++tap) {
        fixed_weights[tap] = (VecI16)repeat_low_words((VecU32)round_to_ints(weights[tap] * 16384));
        sum += weights[tap];
      }
      return sum;
    };
    const VecF32 sum_x = convert_weights(footprint.horizontal.weights, state.weights_x);
    const VecF32 sum_y = convert_weights(footprint.vertical.weights, state.weights_y);
    if (footprint.is_inner) return;
    state.coverage = footprint.get_coverage();
    state.center = sum_x * sum_y * 128;
  };

  const VecU32 fill = splat<VecU32>(sampler.pack_fills());
  run_in_two_phases<State>(positions.length, prepare, [&](int x, const State& state) {
    if (state.overlap == Overlap::kNone) return store(output + x, fill);
    VecI16 sums[2] = {};
#pragma GCC unroll 4
    for (int row = 0; row < kTapsY; ++row) {
      VecU8 taps[4];
      load_cells(sampler.cells + ptrdiff_t(row) * sampler.pitch, state.indices, taps);
      VecI16 even{}, odd{};
      for (int tap = 0; tap < kTapsX; ++tap) {
        const auto centered = (VecU16)(taps[tap] ^ 0x80);
        even += multiply_high((VecI16)(centered << 8), state.weights_x[tap]);
        odd += multiply_high((VecI16)(centered & 0xFF00), state.weights_x[tap]);
      }
      sums[0] += multiply_high(even, state.weights_y[row]);
      sums[1] += multiply_high(odd, state.weights_y[row]);
    }
    if (state.overlap == Overlap::kInner) {
      for (VecI16& sum : sums) sum = clamp((sum + kUncenter) >> 6, VecI16{}, splat<VecI16>(int16_t(255)));
      return store(output + x, (VecU16)sums[0] | (VecU16)sums[1] << 8);
    }
    store(output + x, blend_cells_with_fill(sampler, state.coverage, [&](int channel) {
            return extract_channel(sums, channel) * (1.f / 64) + state.center;
          }));
  });
}

}  // namespace torchaug::cpu::TORCHAUG_ISA
