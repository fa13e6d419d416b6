// Writes a thread's pixels. The threads of a warp write adjacent columns, so the stores coalesce.
#pragma once

#include "cuda/tile.h"

namespace torchaug::cuda {

template <int kChannels>
TORCHAUG_INLINE void store_pixels(const PixelTask& task, const TileColumn& column,
                                  const PixelColumn<kChannels>& pixels) {
  const View output = task.output.frame(column.frame);
  uint8_t* const origin = output.at(column.get_first_channel(), column.top, column.x);
  // Stores `convert(pixel)` for each row.
  const auto store_rows = [&](uint8_t* address, auto convert, auto store) {
    for_each_index<kTileHeight>([&](int row) {
      const auto element = convert(pixels.rows[row]);
      if (row < column.stored_rows) store(address, element);
      address += output.row_stride;
    });
  };
  const auto store_channels = [&](auto convert) {
    for_each_index<kChannels>([&](int channel) {
      if (channel >= column.count_remaining_channels(output.channels)) return;
      store_rows(
          origin + channel * output.channel_stride, [&](const auto& pixel) { return convert(pixel[channel]); },
          [](uint8_t* address, auto element) {
            store_streaming(reinterpret_cast<decltype(element)*>(address), element);
          });
    });
  };

  if (task.stores_words) {
    store_rows(
        origin, [](const auto& pixel) { return pixel.pack_levels(); },
        [](uint8_t* address, uint32_t word) { *reinterpret_cast<uint32_t*>(address) = word; });
  } else if (output.dtype == DType::kFloat32) {
    store_channels([](float value) { return value; });
  } else if (output.dtype == DType::kUint8) {
    store_channels([](float level) { return uint8_t(to_level_bits(level)); });
  } else if (output.dtype == DType::kFloat16) {
    store_channels([](float value) { return to_float16(value); });
  } else {
    store_channels([](float value) { return to_bfloat16(value); });
  }
}

}  // namespace torchaug::cuda
