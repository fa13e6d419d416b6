// Writing planes out, scaled, in any dtype and either layout.
#pragma once

#include "cpu/interleave.h"
#include "cpu/simd.h"

namespace torchaug::cpu::TORCHAUG_ISA {

struct Affine {
  float scale = 1;
  float offset = -0.f;  // the one offset that changes no value, not even the sign of a zero

  VecF32 apply(VecF32 values, uint32_t) const { return values * scale + offset; }
};

// The affines of three interleaved channels, for a vector that starts at any element.
struct InterleavedAffines {
  float scales[kF32Lanes + 2], offsets[kF32Lanes + 2];

  explicit InterleavedAffines(const Affine* affines) {
    for (int i = 0; i < kF32Lanes + 2; ++i) scales[i] = affines[i % 3].scale, offsets[i] = affines[i % 3].offset;
  }
  VecF32 apply(VecF32 values, uint32_t index) const {
    return values * load<VecF32>(scales + index % 3) + load<VecF32>(offsets + index % 3);
  }
};

template <DType kDType>
TORCHAUG_INLINE void write_vector(uint8_t* output, VecF32 values, bool streams) {
  if constexpr (kDType == DType::kUint8) {
    store_floats(output, values);
  } else if constexpr (kDType == DType::kFloat32) {
    streams ? stream(output, values) : store(output, values);
  } else {
    const HalfVecU16 halves = kDType == DType::kUint16    ? narrow((VecU32)round_to_uint16(values))
                              : kDType == DType::kFloat16 ? to_float16(values)
                                                          : to_bfloat16(values);
    streams ? stream(output, halves) : store(output, halves);
  }
}

template <class T, DType kDType, class Affines>
inline void write_run(const T* input, uint8_t* output, ptrdiff_t length, const Affines affine, bool streams) {
  const int size = element_size(kDType);
  const auto write_at = [&](ptrdiff_t i, uint8_t* destination, bool past_cache) {
    write_vector<kDType>(destination, affine.apply(load_floats(input + i), uint32_t(i)), past_cache);
  };
  if (length < kF32Lanes) {
    uint8_t full_vector[kVectorBytes];
    write_at(0, full_vector, false);
    std::memcpy(output, full_vector, length * size);
    return;
  }
  ptrdiff_t i = 0;
  // Streaming pays only for whole cache lines, so short runs go through the cache.
  if (streams && length * size >= 8 * kAlignment && uintptr_t(output) % size == 0) {
    const ptrdiff_t aligned = -uintptr_t(output) % kAlignment / size;
    for (; i < aligned; i += kF32Lanes) write_at(i, output + i * size, false);
#pragma GCC unroll 4
    for (i = aligned; i + kF32Lanes <= length; i += kF32Lanes) write_at(i, output + i * size, true);
  }
#pragma GCC unroll 4
  for (; i + kF32Lanes <= length; i += kF32Lanes) write_at(i, output + i * size, false);
  if (i < length) write_at(length - kF32Lanes, output + (length - kF32Lanes) * size, false);
}

inline void copy_run(const uint8_t* input, uint8_t* output, ptrdiff_t length, bool streams) {
  ptrdiff_t i = 0;
  if (streams && length >= 8 * kAlignment) {
    i = -uintptr_t(output) % kAlignment;
    if (i) std::memcpy(output, input, i);
    for (const ptrdiff_t end = i + (length - i) / kAlignment * kAlignment; i < end; i += kVectorBytes)
      stream(output + i, load<VecU8>(input + i));
  }
  if (i < length) std::memcpy(output + i, input + i, length - i);
}

template <class T, class Affines>
inline void write_run(const T* input, DType dtype, uint8_t* output, ptrdiff_t length, const Affines& affine,
                      bool streams) {
  switch (dtype) {
    case DType::kFloat32:
      return write_run<T, DType::kFloat32>(input, output, length, affine, streams);
    case DType::kFloat16:
      return write_run<T, DType::kFloat16>(input, output, length, affine, streams);
    case DType::kBfloat16:
      return write_run<T, DType::kBfloat16>(input, output, length, affine, streams);
    case DType::kUint16:
      return write_run<T, DType::kUint16>(input, output, length, affine, streams);
    case DType::kUint8:
    case DType::kFloat64:  // validation rejects this type and the following ones
    case DType::kInt8:
    case DType::kInt16:
    case DType::kInt32:
    case DType::kInt64:
    case DType::kBool:
    case DType::kCount:
      if constexpr (sizeof(T) == 1) return copy_run(input, output, length, streams);
      return write_run<T, DType::kUint8>(input, output, length, affine, streams);
  }
}

// `affines` has one entry a channel. Bytes that stay bytes are copied, regardless of it. Streaming overwrites the
// planes.
template <class T>
inline void write_planar(const Planes& planes, const Affine* affines, const View& output, bool streams) {
  const Rect& rect = planes.rect;
  const ptrdiff_t width = planes.width();
  // A cache line that two runs share is slow to stream, so rows are first moved together into one run.
  const bool is_flat = output.row_stride == width * output.column_stride && (streams || planes.pitch == width);
  for (int channel = 0; channel < planes.channels; ++channel) {
    T* const plane = planes.plane<T>(channel);
    for (int y = 1; is_flat && planes.pitch != width && y < planes.height(); ++y) {
      std::memmove(plane + y * width, plane + y * planes.pitch, width * sizeof(T));
    }
    for (int y = rect.rows.start; y < rect.rows.end(); y += is_flat ? planes.height() : 1) {
      write_run(planes.row<T>(channel, y), output.dtype, output.at(channel, y, rect.columns.start),
                is_flat ? planes.height() * width : width, affines[channel], streams);
    }
  }
}

template <class T>
inline void write_interleaved(const Planes& planes, const Affine* affines, const View& output) {
  const int size = element_size(output.dtype);
  const bool converts = size > 1 || sizeof(T) > 1;
  const ptrdiff_t stride = converts ? planes.pitch * size : planes.plane_stride;
  const Scratch converted(converts ? planes.channels * stride : 1);
  for (int y = planes.rect.rows.start; y < planes.rect.rows.end(); ++y) {
    for (int channel = 0; converts && channel < planes.channels; ++channel) {
      write_run(planes.row<T>(channel, y), output.dtype, converted.data() + channel * stride, planes.pitch,
                affines[channel], false);
    }
    const uint8_t* rows = converts ? converted.data() : planes.row<uint8_t>(0, y);
    const auto interleave_row = size == 1 ? interleave<1> : size == 2 ? interleave<2> : interleave<4>;
    interleave_row(rows, stride, planes.channels, planes.width(), output.at(0, y, planes.rect.columns.start));
  }
}

// Interleaves before converting, which shuffles a quarter of the bytes.
inline void write_interleaved_rgb(const Planes& planes, const Affine* affines, const View& output, bool streams) {
  const ptrdiff_t row_length = 3 * ptrdiff_t(planes.width());
  const bool is_flat = output.row_stride == planes.width() * output.column_stride;
  const int run_rows = is_flat ? int(std::clamp<ptrdiff_t>((1 << 14) / row_length, 1, planes.height())) : 1;
  const Scratch memory(run_rows * row_length + kVectorBytes);
  for (int top = planes.rect.rows.start; top < planes.rect.rows.end(); top += run_rows) {
    const Range rows = Range{top, run_rows} & planes.rect.rows;
    for (int y = 0; y < rows.length; ++y) {
      interleave<1>(planes.row<uint8_t>(0, top + y), planes.plane_stride, 3, planes.width(),
                    memory.data() + y * row_length);
    }
    write_run(memory.data(), output.dtype, output.at(0, top, planes.rect.columns.start), rows.length * row_length,
              InterleavedAffines(affines), streams);
  }
}

template <class T>
inline void write(const Planes& planes, const Affine* affines, const View& output, bool streams) {
  if (output.column_stride == element_size(output.dtype)) return write_planar<T>(planes, affines, output, streams);
  if (kIsByte<T> && planes.channels == 3 && output.dtype != DType::kUint8)
    return write_interleaved_rgb(planes, affines, output, streams);
  write_interleaved<T>(planes, affines, output);
}

}  // namespace torchaug::cpu::TORCHAUG_ISA
