// uint16 images. Their planes hold the levels 0 to 65535 as floats, which are rounded after each step.
#pragma once

#include "cpu/color.h"

namespace torchaug::cpu::TORCHAUG_ISA {

template <class Function>
TORCHAUG_INLINE void map_all_floats(const Planes& planes, Function function) {
  for (int channel = 0; channel < planes.channels; ++channel) map_floats<float>(planes, channel, function);
}

inline void scale_and_round_to_uint16(const Planes& planes, float scale) {
  map_all_floats(planes, [=](VecF32 x) { return to_floats(round_to_uint16(x * scale)); });
}

// Leaves the levels of uint8 as torchvision converts them: the high byte with `scales`, and otherwise the low byte.
inline void select_byte_of_uint16(const Planes& planes, bool scales) {
  map_all_floats(planes, [shift = scales ? 8 : 0](VecF32 x) { return to_floats(round_to_uint16(x) >> shift & 255); });
}

// Applies a color operation or noise. `apply_to_unit_range` applies it to floats in [0, 1].
template <class Apply>
inline void apply_color_to_uint16(Record record, const Planes& planes, const Statistics& statistics,
                                  Apply apply_to_unit_range) {
  const auto get_first_level = [](double threshold) { return float(threshold * kMaxUint16 - 1e-4); };
  if (record.op() == Op::kPosterize) {
    const int mask = 0xFFFF0000 >> int(record.as<PosterizeStep>().bits) & 0xFFFF;
    map_all_floats(planes, [=](VecF32 x) { return to_floats(round_to_uint16(x) & mask); });
  } else if (record.op() == Op::kSolarize) {
    const auto first_level = splat<VecF32>(get_first_level(record.as<SolarizeStep>().threshold));
    map_all_floats(planes, [=](VecF32 x) { return solarize(x, first_level, splat<VecF32>(kMaxUint16)); });
  } else if (record.op() == Op::kSolarizeAdd) {
    const auto step = record.as<SolarizeAddStep>();
    const float amount = float(step.amount * kMaxUint16), first_level = get_first_level(step.threshold);
    map_all_floats(planes, [=](VecF32 x) { return solarize_add(x, amount, first_level, kMaxUint16); });
    scale_and_round_to_uint16(planes, 1);
  } else if (record.op() == Op::kEqualize) {
    scale_and_round_to_uint16(planes, 1);  // the padding holds unspecified values
    for (int channel = 0; channel < planes.channels; ++channel) {
      for (float& level : std::span(planes.plane<float>(channel), planes.flat_length())) {
        level = statistics.of(channel).table[int(level) >> 8] << 8;
      }
    }
  } else {
    map_all_floats(planes, [=](VecF32 x) { return x * kUint16ToUnit; });
    apply_to_unit_range();
    scale_and_round_to_uint16(planes, kMaxUint16);
  }
}

}  // namespace torchaug::cpu::TORCHAUG_ISA
