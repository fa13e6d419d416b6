// Optical flow: scattering it, fetching it under any map, and storing its validity.
#pragma once

#include "cpu/flow_rows.h"

namespace torchaug::cpu::TORCHAUG_ISA {

// Visits only the vectors that are set in the mask, which is a small fraction of sparse flow.
class FlowScatterer {
 public:
  // `mask` has no data if there is none.
  FlowScatterer(const View& source, const View& mask, const Stage& stage)
      : map_(FlowMap::of(stage.fetch)), source_(source), mask_(mask), read_(get_input_region(stage) & map_.window) {
    const Range outputs = stage.region.columns;
    const int width = round_up(read_.columns.length, kF32Lanes);
    weights_ = Scratch(round_up(outputs.length + 1, kF32Lanes) * sizeof(float));
    landings_ = Scratch(width * sizeof(Landing));
    found_ = Scratch((width + 1) * sizeof(int));
    if (mask.data && mask.column_stride != 1 && !read_.empty()) mask_ = to_planes(mask, read_, staged_mask_).view();
    const Range shown = outputs & map_.shown.columns;
    for (int x = 0; x < width; x += kF32Lanes) {
      const auto [output, weight] =
          scatter_landing(get_column_indices(read_.columns.start + x), map_.to_source[0], map_.to_source[2]);
      const VecI32 is_shown = (output >= float(shown.start)) & (output < float(shown.end()));
      const VecI32 band_columns = round_to_ints(is_shown ? output - float(outputs.start) : VecF32{});
      for (int lane = 0; lane < kF32Lanes; ++lane)
        landings_.data<Landing>()[x + lane] = {band_columns[lane], is_shown[lane] ? weight[lane] : 0};
    }
  }

  void fetch(const Planes& band) const {
    for (int y = band.rect.rows.start; y < band.rect.rows.end(); ++y) {
      for (int x = 0; x < band.width(); x += kF32Lanes) {
        store(weights_.data<float>() + x, VecF32{});
        store_flow(band, y, x, {splat<VecF32>(NAN), splat<VecF32>(NAN)});
      }
      for (int tap = 0; tap < map_.vertical_tap_count && !read_.empty(); ++tap) {
        const FlowTap<VecF32> source_rows = flow_tap(map_, 1, splat<VecF32>(float(y)), VecF32{}, tap);
        const auto scatter =
            map_.is_affine && !map_.drifts ? &FlowScatterer::scatter_row<true> : &FlowScatterer::scatter_row<false>;
        if (source_rows.weight[0] > 0)
          (this->*scatter)(clamp_to_range(read_.rows, source_rows.index)[0], source_rows.weight[0], band, y);
      }
    }
  }

 private:
  struct Landing {
    int band_column;  // in the band's row
    float weight;
  };

  // Lists the columns that are set in the mask, without an unpredictable branch for each.
  int find_set_columns(int row) const {
    int* const found = found_.data<int>();
    const uint8_t* const mask = mask_.data ? mask_.at(0, row, read_.columns.start) : nullptr;
    const int width = read_.columns.length;
    int count = 0, x = 0;
    for (; mask && x + 64 <= width; x += 64) {
      uint64_t bits = 0;
      for (int part = 0; part < 64; part += 8) {
        const auto bytes = load<uint64_t>(mask + x + part);
        const uint64_t tops = (bytes | ((bytes & 0x7F7F7F7F7F7F7F7F) + 0x7F7F7F7F7F7F7F7F)) & 0x8080808080808080;
        bits |= tops * 0x0002040810204081 >> 56 << part;  // gathers the eight top bits
      }
      for (; bits; bits &= bits - 1) found[count++] = x + __builtin_ctzll(bits);
    }
    for (; x < width; ++x) {
      found[count] = x;
      count += !mask || mask[x];
    }
    return count;
  }

  // kIsShared is set if both frames have one affine map.
  template <bool kIsShared>
  [[gnu::noinline]] void scatter_row(int row, float row_weight, const Planes& band, int y) const {
    float *const us = band.row<float>(0, y), *const vs = band.row<float>(1, y), *const weights = weights_.data<float>();
    const uint8_t* const vectors = source_.at(0, row, read_.columns.start);
    const ptrdiff_t stride = source_.column_stride, to_v = source_.channel_stride;
    const ptrdiff_t to_next = map_.to_source[4] < 0 ? -source_.row_stride : source_.row_stride;
    const Landing* const landings = landings_.data<Landing>();
    FlowMap map = map_;
    if (kIsShared) map.is_affine = true, map.drifts = false;
    for (const int x : std::span(found_.data<int>(), find_set_columns(row))) {
      const uint8_t* const vector = vectors + x * stride;
      __builtin_prefetch(vector + to_next);
      __builtin_prefetch(vector + to_next + to_v);
      const FlowSum<float> sample{load<float>(vector), load<float>(vector + to_v), 1, 1};
      const auto [band_column, closeness] = landings[x];
      if (const float weight = closeness * row_weight;
          weight > weights[band_column] && std::abs(sample.u) < map.limit && std::abs(sample.v) < map.limit) {
        weights[band_column] = weight;
        const auto [u, v] = finish_flow(map, sample, float(band.rect.columns.start + band_column), float(y), true);
        us[band_column] = u;
        vs[band_column] = v;
      }
    }
  }

  FlowMap map_;
  View source_, mask_;
  Rect read_;
  Scratch staged_mask_, weights_, landings_, found_;
};

// Under a rotation or a perspective, each lane loads its taps separately.
class FlowWarper {
 public:
  FlowWarper(const View& source, const View& mask, const Stage& stage)
      : map_(FlowMap::of(stage.fetch)), source_(source), mask_(mask), read_(get_input_region(stage)) {}

  [[gnu::noinline]] void fetch(const Planes band) const {
    const FlowMap map = map_;
    const View source = source_, mask = mask_;
    const Rect held = read_;
    const auto read = [&](VecF32 source_rows, VecF32 source_columns) {
      const VecI32 rows = clamp_to_range(held.rows, source_rows),
                   columns = clamp_to_range(held.columns, source_columns);
      VecF32 u, v, kept = splat<VecF32>(1.f);
#pragma GCC unroll 16
      for (int lane = 0; lane < kF32Lanes; ++lane) {
        const uint8_t* vector = source.at(0, rows[lane], columns[lane]);
        u[lane] = load<float>(vector);
        v[lane] = load<float>(vector + source.channel_stride);
        if (mask.data) kept[lane] = *mask.at(0, rows[lane], columns[lane]);
      }
      return flow_sample(u, v, kept, map.limit);
    };
    for (int y = band.rect.rows.start; y < band.rect.rows.end(); ++y) {
      for (int x = 0; x < band.width(); x += kF32Lanes) {
        store_flow(band, y, x, flow_at(map, get_column_indices(band.rect.columns.start + x), float(y), read));
      }
    }
  }

 private:
  FlowMap map_;
  View source_, mask_;
  Rect read_;
};

// Clears the vectors, of one or two components, that are NaN, and writes which are not.
inline void store_validity(const Planes planes, const View& output) {
  const Scratch flags(planes.pitch);
  uint8_t* const bytes = flags.data();
  for (int y = planes.rect.rows.start; y < planes.rect.rows.end(); ++y) {
    float *const us = planes.row<float>(0, y), *const vs = planes.row<float>(planes.channels - 1, y);
    for (int x = 0; x < planes.width(); x += kF32Lanes) {
      const VecF32 u = load<VecF32>(us + x);
      const VecI32 is_valid = u == u;
      store(us + x, (VecI32)u & is_valid);
      store(vs + x, load<VecI32>(vs + x) & is_valid);
      store_narrowed(bytes + x, is_valid & 1);
    }
    std::memcpy(output.at(0, y, planes.rect.columns.start), bytes, planes.width());
  }
}

}  // namespace torchaug::cpu::TORCHAUG_ISA
