// Applies a stage's point operations to a few rows of one image while they are in cache.
#pragma once

#include "cpu/color.h"
#include "cpu/flow.h"
#include "cpu/paint.h"
#include "cpu/patches.h"
#include "cpu/uint16.h"
#include "cpu/write.h"

namespace torchaug::cpu::TORCHAUG_ISA {

// Conversion to float and normalization are deferred. They are applied by the final write, or
// by the first operation that needs their result.
class Band {
 public:
  // The band changes `planes` in place. `affines` has room for the stage's largest channel count.
  Band(const Planes& planes, DType dtype, int frame, Affine* affines)
      : planes_(planes),
        frame_(frame),
        is_float_(planes.is_float),
        is_uint16_(dtype == DType::kUint16),
        affines_(affines) {
    std::fill_n(affines_, planes.channels, Affine{});
  }

  // `other` is the second image of a blend or a paste, or where validity goes.
  void apply(Record record, const Statistics& statistics, const View& other) {
    switch (record.op()) {
      case Op::kConvert:
        return convert(record.as<ConvertStep>());
      case Op::kNormalize:
        return normalize(record.list());
      case Op::kErase:
        if (!intersects(record.as<EraseStep>())) return;
        break;
      case Op::kNoise:
        if (!intersects(record.as<NoiseStep>())) return;
        break;
      case TORCHAUG_BINDING_OPS:
      case TORCHAUG_FETCH_OPS:
      case TORCHAUG_COLOR_OPS:
      case Op::kStoreValidity:
      case Op::kGrayscale:
      case Op::kChannels:
      case Op::kEraseWithMean:
      case Op::kBlend:
      case Op::kPaste:
        break;
    }
    if (is_pending_) apply_pending_affines();
    if (is_uint16_) return apply_to_uint16(record, statistics, other);
    is_float_ ? apply_typed<float>(record, statistics, other) : apply_typed<uint8_t>(record, statistics, other);
  }

  // Rounds and saturates the levels, if the image is uint16.
  void round_uint16() const {
    if (is_uint16_) scale_and_round_to_uint16(planes_, 1);
  }

  void fill_outside(Rect kept, Record values) {
    if ((kept & planes_.rect) == planes_.rect) return;
    if (is_pending_) apply_pending_affines();
    paint_outside(planes_, kept, values);
    round_uint16();
  }

  void write_to(const View& output, bool streams) const {
    planes_.is_float ? write<float>(planes_, affines_, output, streams)
                     : write<uint8_t>(planes_, affines_, output, streams);
  }

 private:
  template <class Step>
  bool intersects(const Step& step) const {
    return !(Rect::of(step) & planes_.rect).empty();
  }

  void apply_to_uint16(Record record, const Statistics& statistics, const View& other) {
    const auto apply_to_floats = [&] { apply_typed<float>(record, statistics, other); };
    switch (record.op()) {
      case TORCHAUG_COLOR_OPS:
      case Op::kNoise:
        return apply_color_to_uint16(record, planes_, statistics, apply_to_floats);
      case TORCHAUG_BINDING_OPS:
      case TORCHAUG_FETCH_OPS:
      case TORCHAUG_FORMAT_OPS:
      case Op::kErase:
      case Op::kEraseWithMean:
      case Op::kBlend:
      case Op::kPaste:
      case Op::kStoreValidity:
        apply_to_floats();
        round_uint16();
    }
  }

  void convert(ConvertStep step) {
    const auto dtype = to_enum<DType>(step.dtype);
    if (is_uint16_ && dtype == DType::kUint16) return;
    if (is_uint16_) {
      is_uint16_ = false;
      if (dtype == DType::kUint8) {
        select_byte_of_uint16(planes_, step.scale);
        return convert_bytes_and_floats(false, false);
      }
      if (step.scale) std::fill_n(affines_, planes_.channels, Affine{kUint16ToUnit});
      is_pending_ = step.scale;
    } else if (dtype == DType::kUint16) {
      const float scale = !step.scale ? 1 : is_float_ ? kMaxUint16 : 256;
      convert_bytes_and_floats(true, false);
      if (is_pending_) apply_pending_affines();
      scale_and_round_to_uint16(planes_, scale);
      is_uint16_ = true;
    } else {
      convert_bytes_and_floats(dtype != DType::kUint8, step.scale);
    }
  }

  void convert_bytes_and_floats(bool to_float, bool scales) {
    if (to_float == is_float_) return;
    if (is_pending_) apply_pending_affines();
    if (scales) std::fill_n(affines_, planes_.channels, Affine{to_float ? float(1.0 / 255) : 255.f});
    is_float_ = to_float;
    is_pending_ = true;
    if (!to_float) apply_pending_affines();
  }

  void normalize(std::span<const double> means_then_stds) {
    for (int channel = 0; channel < planes_.channels; ++channel) {
      const double inverse = 1 / means_then_stds[planes_.channels + channel];
      Affine& affine = affines_[channel];
      affine = {float(affine.scale * inverse), float((affine.offset - means_then_stds[channel]) * inverse)};
      // 1 / 255 rounds up, which a fused multiply-add would show as a white just past the end of the range.
      if (!planes_.is_float && affine.scale == float(float(1.0 / 255) * inverse)) affine.scale *= 1 - 0x1p-24f;
    }
    is_pending_ = true;
  }

  void apply_pending_affines() {
    Scratch memory;
    const Planes converted = Planes::shaped(is_float_, planes_.channels, planes_.rect).allocated_in(memory);
    write_to(converted.view(), false);
    replace_planes(converted, memory);
  }

  void replace_planes(const Planes& planes, Scratch& memory) {
    planes_ = planes;
    memory_ = std::move(memory);
    std::fill_n(affines_, planes.channels, Affine{});
    is_pending_ = false;
  }

  template <class T>
  void apply_typed(Record record, const Statistics& statistics, const View& other) {
    switch (record.op()) {
      case Op::kGrayscale:
        if (planes_.channels == 3) convert_to_gray<T>(planes_);
        planes_.channels = 1;
        return;
      case Op::kChannels:
        return select_channels<T>(record.list());
      case Op::kErase:
        return paint(planes_, Rect::of(record.as<EraseStep>()), record);
      case Op::kEraseWithMean:
        for (size_t i = 0; i < record.list().size(); i += 4)
          paint(planes_, Rect::listed(&record.list()[i]), statistics);
        return;
      case Op::kNoise:
        return add_noise<T>(planes_, frame_, record.as<NoiseStep>());
      case Op::kBlend:
        return blend<T>(planes_, other, float(record.as<BlendStep>().weight));
      case Op::kStoreValidity:
        return store_validity(planes_, other);
      case Op::kPaste:
        return paste(planes_, other, Rect::of(record.as<PasteStep>()));
      case TORCHAUG_BINDING_OPS:
      case TORCHAUG_FETCH_OPS:
      case TORCHAUG_COLOR_OPS:
      case Op::kNormalize:
      case Op::kConvert:
        return apply_color<T>(record, planes_, statistics);
    }
  }

  template <class T>
  void select_channels(std::span<const double> indices) {
    Scratch memory;
    const Planes selected = Planes::shaped(is_float_, int(indices.size()), planes_.rect).allocated_in(memory);
    for (int channel = 0; channel < selected.channels; ++channel) {
      std::memcpy(selected.plane<T>(channel), planes_.plane<T>(int(indices[channel])),
                  planes_.flat_length() * sizeof(T));
    }
    replace_planes(selected, memory);
  }

  Planes planes_;
  int frame_;
  bool is_float_;   // the logical type; bytes with a pending conversion count as floats
  bool is_uint16_;  // then `is_float_` is set too
  bool is_pending_ = false;
  Affine* affines_;
  Scratch memory_;
};

}  // namespace torchaug::cpu::TORCHAUG_ISA
