#include "plan/taps.h"

#include <algorithm>
#include <cmath>

#include "plan/weights.h"

namespace torchaug {
namespace {

// Each tap adds a rounding error of up to 1/128 level. Those of equal weights add up, and others mostly cancel.
constexpr int kMaxEqualFixedPointTaps = 32;
constexpr int kMaxFixedPointTaps = 64;
// Sums have one bit of headroom for overshoot.
constexpr double kMaxFixedPointGain = 1.9;

// In blocks, since one long float sum would lose the digits of an extreme shrink.
template <class Weights>
Weights compute_sum(const std::vector<Weights>& weights) {
  constexpr size_t kBlock = 1024;
  Weights total{};
  for (size_t start = 0; start < weights.size(); start += kBlock) {
    Weights sum{};
    for (size_t tap = start; tap < std::min(start + kBlock, weights.size()); ++tap) sum += weights[tap];
    total += sum;
  }
  return total;
}

double filter_radius(Filter filter) {
  switch (filter) {
    case Filter::kBox:
      return 0.5;
    case Filter::kBicubic:
      return 2;
    case Filter::kLanczos:
      return 3;
    case Filter::kNearest:
    case Filter::kNearestExact:
    case Filter::kBilinear:
    case Filter::kHamming:
    case Filter::kCount:
      break;
  }
  return 1;
}

}  // namespace

AxisSampler::AxisSampler(const Stage& stage, const Axis& axis, bool is_horizontal)
    : axis_(axis), pad_mode_(stage.pad_mode) {
  if (stage.fetches(Op::kConvolve)) {
    const auto step = stage.fetch.as<ConvolveStep>();
    const auto width = size_t(step.width);
    kernel_ = is_horizontal ? stage.fetch.list().first(width) : stage.fetch.list().subspan(width);
    kernel_mode_ = to_enum<PadMode>(step.mode);
    // A narrow Gaussian in a wide kernel ends in weights that no dtype here can show.
    while (kernel_.size() > 1 && std::abs(kernel_.front()) + std::abs(kernel_.back()) < 1e-8) {
      kernel_ = kernel_.subspan(1, kernel_.size() - 2);
    }
    method_ = Method::kConvolve;
    max_taps_ = int(kernel_.size());
  } else if (stage.fetch && axis.source.length != axis.filtered_length) {
    const auto step = stage.fetch.as<ResizeStep>();
    filter_ = to_enum<Filter>(step.filter);
    method_ = filter_ <= Filter::kNearestExact ? Method::kNearest : Method::kInterpolate;
    scale_ = (double(axis.source.length) - axis.trimmed) / axis.filtered_length;
    if (method_ == Method::kNearest) return;
    antialias_ = step.antialias || filter_ > Filter::kBicubic;
    const double stretch = antialias_ ? std::max(scale_, 1.0) : 1.0;
    shrink_ = 1 / stretch;
    support_ = filter_radius(filter_) * stretch;
    max_taps_ = int(std::min<double>(std::ceil(2 * support_), axis.source.length));
  }
}

Range AxisSampler::get_input_range(Range outputs) const {
  const Range positions = axis_.positions(outputs);
  int low = wrap_index(positions.start, axis_.window.length, PadMode::kEdge);
  int high = wrap_index(positions.end() - 1, axis_.window.length, PadMode::kEdge);
  if (pad_mode_ >= PadMode::kReflect && axis_.is_padded(outputs)) {
    low = 0;
    high = axis_.window.length - 1;
  }
  const Range read = footprint(axis_.window.start + low) | footprint(axis_.window.start + high);
  return {std::min(axis_.input_index(read.start), axis_.input_index(read.end() - 1)), read.length};
}

int AxisSampler::get_max_span(int output_count) const {
  // Truncation moves the start of a footprint by less than one pixel, and rounding errors by at most one more.
  return int(std::min<double>((output_count - 1) * scale_ + 2 + max_taps_, axis_.source.length));
}

bool AxisSampler::suits_fixed_point() const {
  const bool may_be_flat = method_ == Method::kConvolve || filter_ == Filter::kBox;
  if (max_taps_ > (may_be_flat ? kMaxEqualFixedPointTaps : kMaxFixedPointTaps)) return false;
  if (method_ != Method::kConvolve) return true;
  double sum = 0, gain = 0;
  for (double weight : kernel_) {
    sum += weight;
    gain += std::abs(weight);
  }
  return std::abs(sum - 1) < 1e-5 && gain < kMaxFixedPointGain;
}

// The weight functions fill `weights[tap]` for four outputs at once, in any scale.

// The two common filters, in vectors.
template <Filter kFilter>
void AxisSampler::interpolate(const Quad<int>& indices, const Quad<int>& firsts, std::span<Weights> weights) const {
  const auto start = [&](int lane) { return float(firsts[lane] - get_center(indices[lane]) + 0.5); };
  const Weights starts = {start(0), start(1), start(2), start(3)};
  for (size_t tap = 0; tap < weights.size(); ++tap) {
    weights[tap] = filter_weight<kFilter>((starts + float(tap)) * float(shrink_));
  }
}

void AxisSampler::compute_each_weight(const Quad<int>& indices, const Quad<int>& firsts,
                                      std::span<Weights> weights) const {
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int tap = 0; tap < int(weights.size()); ++tap) {
      weights[tap][lane] = folded_weight(indices[lane], firsts[lane] + tap, kernel_.data());
    }
  }
}

template <class ComputeWeights>
void AxisSampler::fill_taps(Range outputs, bool fixed_point, Taps& taps, ComputeWeights compute_weights) const {
  typedef int32_t Fixed __attribute__((vector_size(16)));
  const int count = taps.count;
  const ptrdiff_t direction = axis_.reversed ? -1 : 1, first_slot = axis_.reversed ? count - 1 : 0;
  std::vector<Weights> weights(count);
  for (int output = 0; output < outputs.length; output += kLanes) {
    Quad<int> indices, firsts;
    for (int lane = 0; lane < kLanes; ++lane) {
      indices[lane] = get_filtered_index(outputs.start + std::min(output + lane, outputs.length - 1));
      firsts[lane] = footprint(indices[lane]).start;
    }
    for (int lane = 0; lane < kLanes; ++lane)
      taps.first[output + lane] = axis_.input_index(firsts[lane] + int(first_slot));
    compute_weights(indices, firsts, std::span(weights));

    Weights total = splat<Weights>(1.f);
    if (is_normalized() || fixed_point) total = compute_sum(weights);
    const Weights normalization_scale = (fixed_point ? float(1 << Taps::kFractionBits) : 1.f) / total;
    // Rounding the running sum keeps the total exact, so that flat areas stay flat.
    Weights sum{};
    Fixed assigned{};
    ptrdiff_t slot = ptrdiff_t(output) * count + first_slot;
    for (int tap = 0; tap < count; ++tap, slot += direction) {
      if (fixed_point) {
        sum += weights[tap];
        constexpr int kPositive = 1 << 16;  // so that truncating rounds down
        const Fixed rounded =
            __builtin_convertvector(sum * normalization_scale + (kPositive + 0.5f), Fixed) - kPositive;
        const Fixed weight = (rounded - assigned) & 0xFFFF;
        const Fixed twice = weight | weight << 16;
        for (int lane = 0; lane < kLanes; ++lane) taps.fixed_weights[slot + lane * count] = twice[lane];
        assigned = rounded;
      } else {
        const Weights weight = weights[tap] * normalization_scale;
        for (int lane = 0; lane < kLanes; ++lane) taps.weights[slot + ptrdiff_t(lane) * count] = weight[lane];
      }
    }
  }
}

void AxisSampler::make_taps(Range outputs, int padded_length, bool fixed_point, Taps& taps) const {
  const size_t count = taps.count = get_footprint_length();
  taps.first.resize(padded_length);
  taps.fixed_weights.resize(fixed_point ? padded_length * count : 0);
  taps.weights.resize(fixed_point ? 0 : padded_length * count);

  const auto fill = [&](auto compute_weights) { fill_taps(outputs, fixed_point, taps, compute_weights); };
  const auto fill_with = [&]<Filter kFilter>() { fill([&](auto&&... quad) { interpolate<kFilter>(quad...); }); };
  if (method_ == Method::kInterpolate && filter_ == Filter::kBilinear) {
    fill_with.operator()<Filter::kBilinear>();
  } else if (method_ == Method::kInterpolate && filter_ == Filter::kBicubic && antialias_) {
    fill_with.operator()<Filter::kBicubic>();
  } else {
    fill([&](auto&&... quad) { compute_each_weight(quad...); });
  }
  std::fill(taps.first.begin() + outputs.length, taps.first.end(), taps.first[outputs.length - 1]);
  // Left over from other taps, these could overflow a sum.
  if (fixed_point) std::fill(taps.fixed_weights.begin() + outputs.length * count, taps.fixed_weights.end(), 0);
}

}  // namespace torchaug
