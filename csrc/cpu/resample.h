// Separable filtering: every interpolating resize, and blurs.
//
// A band of output rows, one to a lane, is made in two passes. The vertical pass filters source rows
// and transposes them, so that each source column becomes one vector. The horizontal pass is then a
// weighted sum of whole vectors too, and transposes back. No gather is needed at any scale, and
// flips, padding and interleaved channels are only a matter of which vectors it adds.
#pragma once

#include "cpu/copy.h"
#include "cpu/simd.h"

namespace torchaug::cpu::TORCHAUG_ISA {

// In both kinds of arithmetic below, kTaps is the tap count, or 0 to take it from `taps`.

// uint8 in 16-bit fixed point. Nothing is clamped or rounded to a level between the passes.
struct FixedPointPasses {
  using Input = uint8_t;
  using Output = uint8_t;
  using Element = int16_t;
  using Weight = int32_t;
  static constexpr int kGroup = 8;             // the rows that one block holds
  static constexpr int kChunk = kVectorBytes;  // the source elements filtered at once

  static const Weight* get_weights(const Taps& taps) { return taps.fixed_weights.data(); }

  template <int kTaps>
  [[gnu::always_inline]] static void vertical(const Input* const* rows, ptrdiff_t x, ptrdiff_t stride,
                                              const Weight* weights, int taps, Element* columns) {
    if (kTaps) taps = kTaps;
    VecI16 low[kGroup], high[kGroup];
#pragma GCC unroll 8
    for (int row = 0; row < kGroup; ++row) {
      low[row] = high[row] = VecI16{};
      for (int tap = 0; tap < taps; ++tap) {
        const auto weight = (VecI16)splat<VecI32>(weights[row * taps + tap]);
        const WidenedBytes pixels = widen_centered(load<VecU8>(rows[row] + tap * stride + x));
        low[row] += multiply_high(pixels.low, weight);
        high[row] += multiply_high(pixels.high, weight);
      }
    }
    store_columns(low, high, columns);
  }

  // The same for `count` chunks under a long filter. Processing one output row at a time keeps few source rows active.
  static constexpr int kStrip = 512 / kChunk;
  static void vertical_strip(const Input* const* rows, ptrdiff_t x, int count, ptrdiff_t stride, const Weight* weights,
                             int taps, Element* columns) {
    VecI16 low[kStrip][kGroup], high[kStrip][kGroup];
    for (int row = 0; row < kGroup; ++row, weights += taps) {
      for (int chunk = 0; chunk < count; chunk += 2) {
        const Input* pixels = rows[row] + x + chunk * kChunk;
        VecI16 sums[4] = {};
        for (int tap = 0; tap < taps; ++tap, pixels += stride) {
          const auto weight = (VecI16)splat<VecI32>(weights[tap]);
          __builtin_prefetch(pixels + kStrip * kChunk, 0, 2);
#pragma GCC unroll 2
          for (int i = 0; i < 2; ++i) {
            const WidenedBytes widened = widen_centered(load<VecU8>(pixels + i * kChunk));
            sums[2 * i] += multiply_high(widened.low, weight);
            sums[2 * i + 1] += multiply_high(widened.high, weight);
          }
        }
        for (int i = 0; i < 2; ++i) low[chunk + i][row] = sums[2 * i], high[chunk + i][row] = sums[2 * i + 1];
      }
    }
    for (int chunk = 0; chunk < count; ++chunk)
      store_columns(low[chunk], high[chunk], columns + chunk * kChunk * kI16Lanes);
  }

  [[gnu::always_inline]] static void store_columns(VecI16 (&low)[kGroup], VecI16 (&high)[kGroup], Element* columns) {
    transpose_blocks<2, 3>(low);
#pragma GCC unroll 8
    for (int i = 0; i < kGroup; ++i) store_blocks(columns + i * kI16Lanes, kBlock * kI16Lanes, low[i]);
    transpose_blocks<2, 3>(high);
#pragma GCC unroll 8
    for (int i = 0; i < kGroup; ++i) store_blocks(columns + (kGroup + i) * kI16Lanes, kBlock * kI16Lanes, high[i]);
  }

  // Makes one block of each of the band's rows.
  template <int kTaps>
  [[gnu::always_inline]] static void horizontal(const Element* columns, const int* first, ptrdiff_t stride,
                                                const Weight* weights, int taps, Output* output, ptrdiff_t pitch) {
    if (kTaps) taps = kTaps;
    VecU8 pairs[kGroup];
#pragma GCC unroll 8
    for (int pair = 0; pair < kGroup; ++pair) {
      VecI16 even{}, odd{};
      for (int tap = 0; tap < taps; ++tap) {
        even += multiply_high(load<VecI16>(columns + (first[2 * pair] + tap) * stride),
                              (VecI16)splat<VecI32>(weights[2 * pair * taps + tap]));
        odd += multiply_high(load<VecI16>(columns + (first[2 * pair + 1] + tap) * stride),
                             (VecI16)splat<VecI32>(weights[(2 * pair + 1) * taps + tap]));
      }
      const auto uncenter = splat<VecI16>(kUncenter);
      pairs[pair] = pack_levels(add_saturated(even, uncenter), add_saturated(odd, uncenter));
    }
    transpose_blocks<1, 4>(pairs);
#pragma GCC unroll 8
    for (int row = 0; row < kGroup; ++row) store_blocks(output + row * pitch, kGroup * pitch, pairs[row]);
  }
};

// Floats, and uint8 under filters that are too long for fixed point.
template <class Pixel>
struct FloatPasses {
  using Input = Pixel;
  using Output = float;
  using Element = float;
  using Weight = float;
  static constexpr int kGroup = 4;
  static constexpr int kChunk = kF32Lanes;

  static const Weight* get_weights(const Taps& taps) { return taps.weights.data(); }

  template <int kTaps>
  [[gnu::always_inline]] static void vertical(const Input* const* rows, ptrdiff_t x, ptrdiff_t stride,
                                              const Weight* weights, int taps, Element* columns) {
    if (kTaps) taps = kTaps;
    VecF32 sums[kGroup] = {};
    for (int tap = 0; tap < taps; ++tap) {
#pragma GCC unroll 4
      for (int row = 0; row < kGroup; ++row) {
        sums[row] += load_floats(rows[row] + tap * stride + x) * weights[row * taps + tap];
      }
    }
    transpose_blocks<4, 2>(sums);
#pragma GCC unroll 4
    for (int i = 0; i < kGroup; ++i) store_blocks(columns + i * kF32Lanes, kGroup * kF32Lanes, sums[i]);
  }

  template <int kTaps>
  [[gnu::always_inline]] static void horizontal(const Element* columns, const int* first, ptrdiff_t stride,
                                                const Weight* weights, int taps, Output* output, ptrdiff_t pitch) {
    if (kTaps) taps = kTaps;
    VecF32 sums[kGroup] = {};
    for (int tap = 0; tap < taps; ++tap) {
#pragma GCC unroll 4
      for (int i = 0; i < kGroup; ++i) {
        sums[i] += load<VecF32>(columns + (first[i] + tap) * stride) * weights[i * taps + tap];
      }
    }
    transpose_blocks<4, 2>(sums);
#pragma GCC unroll 4
    for (int row = 0; row < kGroup; ++row) store_blocks(output + row * pitch, kGroup * pitch, sums[row]);
  }
};

class Resampler {
 public:
  // Bands have room for this many rows, and all but the last are full.
  static constexpr int kRows = kI16Lanes;

  Resampler(const View& source, const AxisSampler& rows, const AxisSampler& columns, Rect region, Taps (&taps)[2])
      : source_(source), region_(region), row_taps_(taps[0]), column_taps_(taps[1]) {
    is_fixed_point_ = source.dtype == DType::kUint8 && rows.suits_fixed_point() && columns.suits_fixed_point();
    rows.make_taps(region.rows, round_up(region.rows.length, kRows), is_fixed_point_, row_taps_);
    columns.make_taps(region.columns, round_up(region.columns.length, kBlock), is_fixed_point_, column_taps_);
    read_ = {rows.get_input_range(region.rows), columns.get_input_range(region.columns)};
    for (int& first : column_taps_.first) first -= read_.columns.start;

    const int chunk = is_fixed_point_ ? kVectorBytes : kF32Lanes;
    if (!choose_layout(chunk)) {
      source_ = to_planes(source, read_, staged_).view();
      choose_layout(chunk);
      span_ = std::max<ptrdiff_t>(span_, chunk);  // planes may be read past their end
    }
    columns_ = Scratch(span_ * kVectorBytes);
  }

  // Replaces the source by a view with the same layout and other rows. The source must be read as it lies.
  void set_source(const View& source) { source_ = source; }

  void fetch(const Planes& band) const {
    if (is_fixed_point_) return filter<FixedPointPasses>(band);
    if (band.is_float) return filter<FloatPasses<float>>(band);
    Scratch memory;
    const Planes floats = Planes::shaped(true, band.channels, band.rect, kRows).allocated_in(memory);
    filter<FloatPasses<uint8_t>>(floats);
    for (int channel = 0; channel < band.channels; ++channel) {
      for (int y = band.rect.rows.start; y < band.rect.rows.end(); ++y) {
        for (int x = 0; x < band.width(); x += kF32Lanes) {
          store_floats(band.row<uint8_t>(channel, y) + x, load_floats(floats.row<float>(channel, y) + x));
        }
      }
    }
  }

 private:
  // Whether the source's rows can be read as they lie: planar, or interleaved with at most a few
  // unused elements a pixel.
  bool choose_layout(int chunk) {
    const int size = element_size(source_.dtype);
    pixel_stride_ = source_.column_stride / size;
    const bool is_interleaved = source_.channel_stride == size && pixel_stride_ >= source_.channels;
    channels_per_pass_ = is_interleaved ? source_.channels : 1;
    span_ = (read_.columns.length - 1) * pixel_stride_ + channels_per_pass_;
    return size != 2 && pixel_stride_ <= channels_per_pass_ + 1 && span_ >= chunk;
  }

  // Calls `pass` with the tap count as a template argument, if it is a common one.
  template <class Pass>
  static void with_tap_count(int count, Pass pass) {
    switch (count) {
      case 2:
        return pass.template operator()<2>();
      case 3:
        return pass.template operator()<3>();
      case 4:
        return pass.template operator()<4>();
      case 5:
        return pass.template operator()<5>();
      case 6:
        return pass.template operator()<6>();
      default:
        return pass.template operator()<0>();
    }
  }

  template <class Passes>
  void filter(const Planes& band) const {
    constexpr int kLanes = kVectorBytes / sizeof(typename Passes::Element);
    for (int top = band.rect.rows.start; top < band.rect.rows.end(); top += kLanes) {
      const Planes part = band.with_rows(Range{top, kLanes} & band.rect.rows);
      for (int channel = 0; channel < band.channels; channel += channels_per_pass_) {
        with_tap_count(row_taps_.count, [&]<int kTaps>() { vertical<Passes, kTaps>(channel, part.rect.rows); });
        with_tap_count(column_taps_.count, [&]<int kTaps>() { horizontal<Passes, kTaps>(channel, part); });
      }
    }
  }

  // The source rows that a group of outputs reads, and the group before it does not.
  Range get_prefetch_rows(ptrdiff_t output, int group) const {
    const std::vector<int>& first = row_taps_.first;
    const ptrdiff_t end = std::min<ptrdiff_t>(output + group, first.size());
    const int from = first[output - 1], to = first[end - 1];
    const Range rows =
        from < to ? Range::between(from + row_taps_.count, to + row_taps_.count) : Range::between(to, from);
    // Where a resize skips most rows, fetching them all would cost more than it saves.
    return rows.length > 0 && rows.length <= group * row_taps_.count ? rows : Range{read_.rows.start, 0};
  }

  template <class Passes, int kTaps>
  [[gnu::noinline]] void vertical(int channel, Range rows) const {
    using Input = typename Passes::Input;
    constexpr int kLanes = kVectorBytes / sizeof(typename Passes::Element);
    const ptrdiff_t stride = source_.row_stride / ptrdiff_t(sizeof(Input));
    const ptrdiff_t last = span_ - Passes::kChunk;
    const int taps = row_taps_.count;
    for (int lane = 0; lane < rows.length; lane += Passes::kGroup) {
      const ptrdiff_t output = rows.start - region_.rows.start + lane;
      const Input* starts[Passes::kGroup];
      for (int row = 0; row < Passes::kGroup; ++row) {
        starts[row] = (const Input*)source_.at(channel, row_taps_.first[output + row], read_.columns.start);
      }
      const auto* weights = Passes::get_weights(row_taps_) + output * taps;
      auto* columns = columns_.data<typename Passes::Element>() + lane;
      ptrdiff_t next = 0;
      if constexpr (kTaps == 0 && std::is_same_v<Passes, FixedPointPasses>) {
        const bool is_long = taps > 8 && span_ >= 2048;
        while (const int count =
                   is_long * int(std::min<ptrdiff_t>((span_ - next) / Passes::kChunk / 2 * 2, Passes::kStrip))) {
          Passes::vertical_strip(starts, next, count, stride, weights, taps, columns + next * kLanes);
          next += count * Passes::kChunk;
        }
      }
      // Too many rows are read at once for the hardware prefetcher, so prefetch the next group's.
      const Range prefetched = get_prefetch_rows(output + Passes::kGroup, Passes::kGroup);
      const auto* next_rows = (const Input*)source_.at(channel, prefetched.start, read_.columns.start);
      // The last chunk overlaps the one before, so that nothing past the row is read.
      for (; next < span_; next += Passes::kChunk) {
        const ptrdiff_t x = std::min(next, last);
        if (next * sizeof(Input) % kAlignment == 0) {
          for (int row = 0; row < prefetched.length; ++row) __builtin_prefetch(next_rows + row * stride + next, 0, 0);
        }
        Passes::template vertical<kTaps>(starts, x, stride, weights, taps, columns + x * kLanes);
      }
    }
  }

  template <class Passes, int kTaps>
  [[gnu::noinline]] void horizontal(int first_channel, const Planes& part) const {
    using Output = typename Passes::Output;
    constexpr int kLanes = kVectorBytes / sizeof(typename Passes::Element);
    const int taps = column_taps_.count;
    const int* first = column_taps_.first.data();
    const auto* weights = Passes::get_weights(column_taps_);
    const ptrdiff_t stride = pixel_stride_ * kLanes, pitch = part.pitch, width = part.width();
    for (int channel = 0; channel < channels_per_pass_; ++channel) {
      const auto* columns = columns_.data<typename Passes::Element>() + channel * kLanes;
      Output* output = part.plane<Output>(first_channel + channel);
      for (ptrdiff_t x = 0; x < width; x += kBlock / sizeof(Output)) {
        Passes::template horizontal<kTaps>(columns, first + x, stride, weights + x * taps, taps, output + x, pitch);
      }
    }
  }

  View source_;
  Rect region_;
  Rect read_;
  Taps& row_taps_;
  Taps& column_taps_;
  bool is_fixed_point_;
  int channels_per_pass_;
  ptrdiff_t pixel_stride_;  // in elements
  ptrdiff_t span_;          // the elements of a source row that are filtered
  Scratch staged_;
  Scratch columns_;
};

}  // namespace torchaug::cpu::TORCHAUG_ISA
