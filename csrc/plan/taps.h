// Which input pixels, with which weights, make each output of a resize or a convolution.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "plan/program.h"
#include "plan/shared.h"

namespace torchaug {

// Output i is the sum over k < count of `weights[i * count + k]` times input `first[i] + k`.
struct Taps {
  static constexpr int kFractionBits = 14;

  int count = 0;
  std::vector<int> first;
  std::vector<float> weights;
  // The same in fixed point, summing to exactly one. Each is stored twice in its int32, since
  // broadcasting 32 bits is a plain load and broadcasting 16 is not.
  std::vector<int32_t> fixed_weights;
};

// One axis of an axis-aligned stage. GPU kernels get a copy, and call the shared methods.
class AxisSampler {
 public:
  static AxisSampler for_rows(const Stage& stage) { return {stage, stage.rows, false}; }
  static AxisSampler for_columns(const Stage& stage) { return {stage, stage.columns, true}; }

  // Whether each output is a copy of one input, so that `get_input_index` applies.
  constexpr bool copies() const { return method_ == Method::kCopy || method_ == Method::kNearest; }
  constexpr bool is_identity() const { return method_ == Method::kCopy; }
  constexpr int get_input_index(int output) const {
    const int index = get_filtered_index(output);
    return method_ == Method::kCopy ? axis_.input_index(index) : axis_.input_index(nearest(index));
  }

  Range get_input_range(Range outputs) const;
  constexpr const Axis& axis() const { return axis_; }
  constexpr int get_filtered_index(int output) const { return axis_.filtered_index(output, pad_mode_); }
  std::span<const double> kernel() const { return kernel_; }

  // Whether taps may lie past the edge: in convolutions, and in the sharper cubic that torch takes
  // without antialiasing.
  constexpr bool folds() const {
    return method_ == Method::kConvolve ||
           (method_ == Method::kInterpolate && filter_ == Filter::kBicubic && !antialias_);
  }

  // The `max_taps_` source pixels that hold all the weight of a filtered pixel. It never moves
  // backwards as the index grows.
  TORCHAUG_SHARED Range footprint(int index) const {
    const int count = get_footprint_length();
    int first = index - max_taps_ / 2;
    if (method_ == Method::kNearest) first = nearest(index);
    if (method_ == Method::kInterpolate) first = int(get_center(index) - support_ + 0.5);
    return {std::clamp(first, 0, axis_.source.length - count), count};
  }

  // An upper bound on the number of source pixels in the footprints of `output_count` adjacent outputs.
  int get_max_span(int output_count) const;

  // A filtered pixel is the sum over its footprint of `folded_weight` times the source pixel. If `is_normalized()`,
  // divide by the sum of the weights. `kernel` is a convolution's weights. Defined in plan/weights.h.
  template <class Real>
  TORCHAUG_SHARED float folded_weight(int index, int source_index, const Real* kernel) const;
  constexpr bool is_normalized() const { return method_ == Method::kInterpolate; }
  constexpr int get_footprint_length() const { return std::min(max_taps_, axis_.source.length); }

  // Whether 16-bit arithmetic keeps uint8 results within one level.
  bool suits_fixed_point() const;

  // Taps for `outputs`, which stay inside `get_input_range(outputs)`. Those that follow, up to
  // `padded_length` (a multiple of 4), are safe to apply, with unspecified results.
  void make_taps(Range outputs, int padded_length, bool fixed_point, Taps& taps) const;

 private:
  enum class Method { kCopy, kNearest, kInterpolate, kConvolve };

  static constexpr int kLanes = 4;
  template <class T>
  using Quad = std::array<T, kLanes>;
  typedef float Weights __attribute__((vector_size(kLanes * sizeof(float))));

  AxisSampler(const Stage& stage, const Axis& axis, bool is_horizontal);

  // The filter's taps before those past the edge are folded back onto source pixels.
  TORCHAUG_SHARED Range get_tap_positions(int index) const {
    if (method_ == Method::kConvolve) return {index - max_taps_ / 2, max_taps_};
    return folds() ? Range{int(get_center(index) + 0.5) - 2, 4} : footprint(index);
  }
  template <class Real>
  TORCHAUG_SHARED float compute_tap_weight(int index, int position, const Real* kernel) const;

  // In float32, as torch has it, so that ties fall the same way.
  constexpr int nearest(int index) const {
    const float position = float(index) + (filter_ == Filter::kNearestExact ? 0.5f : 0.0f);
    return std::min(int(position * float(scale_)), axis_.source.length - 1);
  }

  // Rounded by itself, as in Pillow: fused into the next addition, it would move ties.
  TORCHAUG_SHARED double get_center(int index) const {
#ifdef __CUDA_ARCH__
    return __dmul_rn(index + 0.5, scale_) + axis_.leading_trim;
#else
    double product = (index + 0.5) * scale_;
#ifndef __x86_64__
    asm("" : "+w"(product));
#endif
    return product + axis_.leading_trim;
#endif
  }

  template <Filter kFilter>
  void interpolate(const Quad<int>& indices, const Quad<int>& firsts, std::span<Weights> weights) const;
  void compute_each_weight(const Quad<int>& indices, const Quad<int>& firsts, std::span<Weights> weights) const;
  template <class ComputeWeights>
  void fill_taps(Range outputs, bool fixed_point, Taps& taps, ComputeWeights compute_weights) const;

  Axis axis_;
  PadMode pad_mode_;
  Method method_ = Method::kCopy;
  int max_taps_ = 1;

  Filter filter_ = Filter::kNearest;
  bool antialias_ = false;
  double scale_ = 1;
  double shrink_ = 1;  // of distances, when antialiasing stretches the filter
  double support_ = 0;

  std::span<const double> kernel_;
  PadMode kernel_mode_ = PadMode::kEdge;
};

}  // namespace torchaug
