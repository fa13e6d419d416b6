// Applies an instruction to a thread's pixels. One dispatch serves the whole column.
#pragma once

#include "cuda/readers.h"
#include "cuda/statistics.h"
#include "pixel/color.h"
#include "pixel/lab.h"
#include "pixel/noise.h"

namespace torchaug::cuda {

// Reads an instruction's payload in order.
class PayloadReader {
 public:
  TORCHAUG_SHARED explicit PayloadReader(const Instruction* instruction) : next_(instruction + 1) {}

  // The next structure, or element `index` of the array that ends the payload.
  template <class T>
  TORCHAUG_SHARED T read(int index = 0) {
    struct alignas(16) Aligned {
      T value;
    };
    const auto* const items = static_cast<const Aligned*>(next_);
    next_ = items + 1;
    return load_constant(items + index).value;
  }

  template <class T>
  TORCHAUG_SHARED const T& view() const {
    return *static_cast<const T*>(next_);
  }

 private:
  const void* next_;
};

// The index of a channel's entry. Channels that the image lacks get that of its last one.
TORCHAUG_INLINE ptrdiff_t get_entry_index(const StatisticsPayload& payload, const TileColumn& column, int channel) {
  return ptrdiff_t(column.frame) * payload.channel_count +
         minimum(column.get_first_channel() + channel, payload.channel_count - 1);
}

TORCHAUG_INLINE ChannelStatistics load_statistics(const StatisticsPayload& payload, const TileColumn& column,
                                                  int channel) {
  return load_constant(static_cast<const ChannelStatistics*>(payload.entries) +
                       get_entry_index(payload, column, channel));
}

template <int kChannels>
TORCHAUG_INLINE Pixel<kChannels> load_means(const StatisticsPayload& payload, const TileColumn& column) {
  Pixel<kChannels> means;
  for_each_index<kChannels>(
      [&](int channel) { means[channel] = float(load_statistics(payload, column, channel).sum) * payload.mean_scale; });
  return means;
}

// For the instructions that only 3-channel images get.
template <int kChannels, class Function>
TORCHAUG_INLINE void update_rgb_rows(PixelColumn<kChannels>& pixels, Function function) {
  if constexpr (kChannels >= 3) pixels.update_rows([&](auto& pixel, int) { function(pixel); });
}

template <int kChannels>
TORCHAUG_INLINE void fill_rows(uint32_t row_mask, const float* values, PixelColumn<kChannels>& pixels) {
  pixels.update_rows([&](auto& pixel, int row) {
    for_each_index<kChannels>(
        [&](int channel) { pixel[channel] = row_mask >> row & 1 ? values[channel] : pixel[channel]; });
  });
}

template <int kChannels>
TORCHAUG_INLINE void stretch_contrast(const StatisticsPayload& payload, const TileColumn& column, float white,
                                      PixelColumn<kChannels>& pixels) {
  for_each_index<kChannels>([&](int channel) {
    const ChannelStatistics statistics = load_statistics(payload, column, channel);
    const float low = from_ordered_bits(statistics.low), range = from_ordered_bits(statistics.high) - low;
    if (!(range > 0x1p-120f)) return;  // the scale of a smaller range would overflow
    const float scale = white / range;
    pixels.update_rows([&](auto& pixel, int) { pixel[channel] = minimum((pixel[channel] - low) * scale, white); });
  });
}

template <int kChannels>
TORCHAUG_INLINE void equalize(const StatisticsPayload& payload, const TileColumn& column, bool is_byte_input,
                              PixelColumn<kChannels>& pixels) {
  if (!is_byte_input) pixels.map_values([](float value, int) { return float(to_histogram_level(value)); });
  const uint8_t* tables[kChannels];
  for_each_index<kChannels>([&](int channel) {
    tables[channel] =
        static_cast<const uint8_t*>(payload.entries) + get_entry_index(payload, column, channel) * kLevelCount;
  });
  pixels.template update_rows<2>([&](auto& pixel, int) {
    for_each_index<kChannels>([&](int channel) {
      pixel[channel] = to_level(load_constant(tables[channel] + uint8_t(to_level_bits(pixel[channel]))));
    });
  });
  if (!is_byte_input) pixels.map_values([](float level, int) { return level * float(1.0 / 255); });
}

template <int kChannels>
TORCHAUG_INLINE void equalize_tiles(const TilePayload& payload, const TileColumn& column,
                                    PixelColumn<kChannels>& pixels) {
  const TileGrid& grid = payload.grid;
  const uint8_t* const tables = payload.tables + ptrdiff_t(column.frame) * grid.get_tile_count() * kLevelCount;
  const auto horizontal = locate_in_tiles(float(column.x), grid.tile_width);
  pixels.template update_rows<1>([&](auto& pixel, int row) {
    const auto vertical = locate_in_tiles(float(column.get_y(row)), grid.tile_height);
    float results[4];
    for_each_index<4>([&](int corner) {
      const int tile = clamp(int(vertical.next) - 1 + corner / 2, 0, grid.row_count - 1) * grid.column_count +
                       clamp(int(horizontal.next) - 1 + corner % 2, 0, grid.column_count - 1);
      results[corner] = to_level(load_constant(tables + tile * kLevelCount + uint8_t(to_level_bits(pixel[0]))));
    });
    pixel[0] = interpolate_tiles(results, horizontal.fraction, vertical.fraction);
  });
}

template <int kChannels>
TORCHAUG_INLINE void look_up(const float* tables, int table_count, const TileColumn& column, bool is_byte_input,
                             PixelColumn<kChannels>& pixels) {
  const float scale = is_byte_input ? 1 : kLookupLength - 1;
  pixels.template update_rows<1>([&](auto& pixel, int) {
    for_each_index<kChannels>([&](int channel) {
      const int start = minimum(column.get_first_channel() + channel, table_count - 1) * kLookupLength;
      pixel[channel] =
          interpolate_table(pixel[channel] * scale, [&](int index) { return load_constant(tables + start + index); });
    });
  });
}

template <int kChannels>
TORCHAUG_INLINE void add_noise(const NoisePayload& noise, const TileColumn& column, float mean, float sigma,
                               float white, PixelColumn<kChannels>& pixels) {
  const uint32_t row_mask = column.get_row_mask(noise.rect);
  if (!row_mask) return;
  const uint32_t first_plane = uint32_t(column.frame) * noise.planes_per_frame;
  pixels.template update_rows<1>([&](auto& pixel, int row) {
    if (!(row_mask >> row & 1)) return;
    for_each_index<kChannels>([&](int channel) {
      const uint32_t plane = first_plane + (noise.is_per_channel ? column.get_first_channel() + channel : 0);
      const uint32_t row_key = hash_pair(hash_pair(noise.seed, plane), uint32_t(column.top + row));
      const float sample = standard_normal<float>(hash_pair(row_key, uint32_t(column.x)));
      const float noisy = (sample * sigma + mean) * white + (noise.adds ? pixel[channel] : 0);
      pixel[channel] = noise.clamps ? clamp(noisy, 0.f, white) : noisy;
    });
  });
}

// Inside the payload's rectangle, blends in `weight` of its image, or with `replaces` copies that.
template <int kChannels>
TORCHAUG_INLINE void mix_image(const ImagePayload& payload, const TileColumn& column, float weight, bool replaces,
                               PixelColumn<kChannels>& pixels) {
  const uint32_t row_mask = column.get_row_mask(payload.rect);
  if (!row_mask) return;
  const auto mix_with = [&](auto reader) {
    // The image may hold only the rectangle, so the rows outside it repeat its first or its last one.
    const int first_row = maximum(column.top, payload.rect.rows.start);
    auto offset = reader.get_row_offset(first_row) + reader.get_column_offset(column.x);
    pixels.template update_rows<kChannels == 3 ? 2 : 4>([&](auto& pixel, int row) {
      const Pixel<kChannels> other = reader.load(offset);
      if (row + 1 < column.stored_rows && (row_mask >> row & 3) == 3) offset += reader.get_row_stride();
      if (!(row_mask >> row & 1)) return;
      for_each_index<kChannels>([&](int channel) {
        pixel[channel] = replaces ? other[channel] : add_products(other[channel], weight, pixel[channel], 1 - weight);
      });
    });
  };
  if constexpr (kChannels == 3) {
    if (payload.holds_words) return mix_with(ByteReader<3, true>(payload.image, column.frame));
  }
  visit_strided_reader<kChannels>(payload.image, column, payload.image.first.channels, nullptr, mix_with);
}

template <int kChannels>
TORCHAUG_INLINE void store_validity(const FrameSequenceView& validity, const TileColumn& column,
                                    PixelColumn<kChannels>& pixels) {
  const View view = validity.frame(column.frame);
  pixels.update_rows([&](auto& pixel, int row) {
    const bool is_valid = pixel[0] == pixel[0];
    if (row < column.stored_rows) store_streaming<uint8_t>(view.at(0, column.top + row, column.x), is_valid);
    if (!is_valid) pixel = {};
  });
}

// Returns the next instruction.
template <int kChannels>
TORCHAUG_INLINE const Instruction* apply_instruction(const Instruction* address, const TileColumn& column,
                                                     PixelColumn<kChannels>& pixels) {
  const Instruction instruction = load_constant(address);
  const float white = instruction.is_byte_input ? 255 : 1, first = instruction.first, second = instruction.second;
  PayloadReader payload(address);

  switch (instruction.opcode) {
    case Opcode::kBrightness:
    case Opcode::kContrast: {
      float base = 0;
      if (instruction.opcode == Opcode::kContrast) {
        const auto statistics = payload.read<StatisticsPayload>();
        const Pixel<3> means = load_means<3>(statistics, column);
        base = statistics.channel_count == 3 ? to_gray(means[0], means[1], means[2]) : means[0];
      }
      pixels.map_values([&](float value, int) { return enhance(value, base, first, white); });
      break;
    }
    case Opcode::kSaturation:
      update_rgb_rows(pixels, [&](auto& pixel) {
        const float base = to_gray(pixel[0], pixel[1], pixel[2]);
        for_each_index<3>([&](int channel) { pixel[channel] = enhance(pixel[channel], base, first, white); });
      });
      break;
    case Opcode::kHue:
      update_rgb_rows(pixels, [&](auto& pixel) { rotate_hue(pixel[0], pixel[1], pixel[2], {int(second), first}); });
      break;
    case Opcode::kOffset: {
      const auto offsets = payload.read<ChannelValues>(column.group);
      pixels.map_values([&](float value, int channel) { return clamp(value + offsets.values[channel], 0.f, white); });
      break;
    }
    case Opcode::kLookup:
      look_up(&payload.view<float>(), int(first), column, instruction.is_byte_input, pixels);
      break;
    case Opcode::kSaturationValue: {
      const auto map = payload.read<SaturationValueMap>();
      update_rgb_rows(pixels, [&](auto& pixel) {
        if (first == 1) pixel[1] = pixel[2] = pixel[0];  // the image has one channel
        map_saturation_and_value(pixel[0], pixel[1], pixel[2], map, white);
      });
      if constexpr (kChannels < 3) {
        pixels.map_values(
            [&](float value, int) { return clamp(multiply_add(value, map.value_gain, map.value_shift), 0.f, white); });
      }
      break;
    }
    // Only the general kernel has the registers for these.
    case Opcode::kRgbToLab:
    case Opcode::kLabToRgb:
      if constexpr (kChannels == kChannelGroup) {
        pixels.template update_rows<1>([&](auto& pixel, int) {
          if (instruction.opcode == Opcode::kRgbToLab) return convert_rgb_to_lab(pixel[0], pixel[1], pixel[2]);
          convert_lab_to_rgb(pixel[0], pixel[1], pixel[2]);
        });
      }
      break;
    case Opcode::kEqualizeTiles:
      if constexpr (kChannels == kChannelGroup) equalize_tiles(payload.view<TilePayload>(), column, pixels);
      break;
    case Opcode::kGrayscale:
      update_rgb_rows(pixels, [&](auto& pixel) { pixel[0] = to_gray(pixel[0], pixel[1], pixel[2]); });
      break;
    case Opcode::kSelectChannels: {
      const auto indices = payload.read<ChannelValues>();
      pixels.update_rows([&](auto& pixel, int) {
        const Pixel<kChannels> input = pixel;
        for_each_index<kChannels>([&](int channel) {
          for_each_index<kChannels>([&](int index) {
            if (indices.values[channel] == float(index)) pixel[channel] = input[index];
          });
        });
      });
      break;
    }
    case Opcode::kInvert:
      pixels.map_values([&](float value, int) { return white - value; });
      break;
    case Opcode::kPosterize: {
      const float range = instruction.is_byte_input ? 256 : 1, inverse_range = instruction.is_byte_input ? 0x1p-8f : 1;
      pixels.map_values([&](float value, int) {
        return posterize_floats(value * inverse_range, first, [](float scaled) { return round_down(scaled); }) * range;
      });
      break;
    }
    case Opcode::kSolarize:
      pixels.map_values([&](float value, int) { return solarize(value, first, white); });
      break;
    case Opcode::kSolarizeAdd:
      pixels.map_values([&](float value, int) { return solarize_add(value, second, first, white); });
      break;
    case Opcode::kAutocontrast:
      stretch_contrast(payload.read<StatisticsPayload>(), column, white, pixels);
      break;
    case Opcode::kEqualize:
      equalize(payload.read<StatisticsPayload>(), column, instruction.is_byte_input, pixels);
      break;
    case Opcode::kNormalize: {
      const auto means = payload.read<ChannelValues>(2 * column.group);
      const auto scales = payload.read<ChannelValues>(2 * column.group);
      pixels.map_values(
          [&](float value, int channel) { return (value - means.values[channel]) * scales.values[channel]; });
      break;
    }
    case Opcode::kScale:
      pixels.map_values([&](float value, int) { return value * first; });
      break;
    case Opcode::kFillInside:
    case Opcode::kFillOutside: {
      const uint32_t row_mask = column.get_row_mask(payload.read<Rect>());
      const auto fill = payload.read<ChannelValues>(column.group);
      fill_rows(instruction.opcode == Opcode::kFillInside ? row_mask : ~row_mask, fill.values, pixels);
      break;
    }
    case Opcode::kFillWithMean: {
      const auto means = load_means<kChannels>(payload.read<StatisticsPayload>(), column);
      uint32_t row_mask = 0;
      TORCHAUG_UNROLL(1)
      for (int index = 0; index < int(first); ++index) row_mask |= column.get_row_mask(payload.read<Rect>());
      fill_rows(row_mask, means.values, pixels);
      break;
    }
    case Opcode::kNoise:
      add_noise(payload.read<NoisePayload>(), column, first, second, white, pixels);
      break;
    case Opcode::kBlend:
    case Opcode::kPaste:
      mix_image(payload.view<ImagePayload>(), column, first, instruction.opcode == Opcode::kPaste, pixels);
      break;
    case Opcode::kStoreValidity:
      store_validity(payload.view<ImagePayload>().image, column, pixels);
      break;
  }
  pixels.round_levels(instruction.rounding);
  return address + instruction.stride;
}

}  // namespace torchaug::cuda
