// Warps that only exchange the axes and mirror them: quarter turns and transpositions.
#pragma once

#include "cpu/copy.h"
#include "cpu/simd.h"

namespace torchaug::cpu::TORCHAUG_ISA {

// Copies the source columns of a band into planes, and transposes those in square blocks.
class Transposer {
 public:
  // With fewer rows in a band, most of each source cache line would be loaded again for the next band.
  static constexpr int kBandRows = 64;

  static bool supports(const Stage& stage) {
    if (!stage.fetches(Op::kWarp)) return false;
    const WarpMap map = WarpMap::from_record(stage.fetch);
    const auto& matrix = map.matrix;
    const auto covers = [](double step, double origin, int output_length, int input_length) {
      return output_length == input_length && ((step == 1 && origin == 0) || (step == -1 && origin == input_length));
    };
    return map.tap_count == 1 && map.is_affine() && matrix[0] == 0 && matrix[4] == 0 &&
           covers(matrix[1], matrix[2], stage.format.height, stage.input.format.width) &&
           covers(matrix[3], matrix[5], stage.format.width, stage.input.format.height);
  }

  Transposer(const View& source, const Stage& stage) : source_(source), format_(stage.input.format) {
    const auto step = stage.fetch.as<WarpStep>();
    mirrors_columns_ = step.xy < 0;
    mirrors_rows_ = step.yx < 0;
  }

  void fetch(const Planes& band) const {
    Scratch memory;
    const Planes strip = Planes::shaped(band.is_float, band.channels, {band.rect.columns, band.rect.rows}, kVectorBytes)
                             .allocated_in(memory);
    const Copier copier(source_, band.rect.rows,
                        [this](int y) { return mirrors_columns_ ? format_.width - 1 - y : y; });
    copier.copy(strip, [this](int x) { return mirrors_rows_ ? format_.height - 1 - x : x; });
    band.is_float ? transpose<float>(strip, band) : transpose<uint8_t>(strip, band);
  }

 private:
  template <class T>
  static void transpose(const Planes strip, const Planes band) {
    constexpr int kSide = kBlock / sizeof(T), kLanes = kVectorBytes / sizeof(T);
    for (int channel = 0; channel < band.channels; ++channel) {
      // From right to left, since the last vector of a row may reach into the next row.
      for (int x = round_up(band.width(), kLanes) - kLanes; x >= 0; x -= kLanes) {
        for (int y = 0; y < band.height(); y += kSide) {
          const T* const input = strip.plane<T>(channel) + x * strip.pitch + y;
          VecU8 rows[kSide];
#pragma GCC unroll 16
          for (int i = 0; i < kSide; ++i) {
            rows[i] = join_blocks([&](int block) { return load<Block>(input + (block * kSide + i) * strip.pitch); });
          }
          transpose_blocks<sizeof(T), std::countr_zero(unsigned(kSide))>(rows);
#pragma GCC unroll 16
          for (int i = 0; i < kSide; ++i) store(band.plane<T>(channel) + (y + i) * band.pitch + x, rows[i]);
        }
      }
    }
  }

  View source_;
  Format format_;
  bool mirrors_rows_, mirrors_columns_;
};

}  // namespace torchaug::cpu::TORCHAUG_ISA
