// Decodes a region of a JPEG file to planar RGB, from top to bottom. It holds two MCU rows of each component.
#pragma once

#include "jpeg/entropy.h"
#include "jpeg/idct.h"
#include "jpeg/ycbcr.h"

namespace torchaug::cpu::TORCHAUG_ISA {

// The size of each component at a reduced scale, and the MCUs that a region needs.
struct RegionGeometry {
  // `region` is in stored coordinates, after the division by `reduction`.
  RegionGeometry(const jpeg::Header& header, int reduction, Rect region) {
    const jpeg::Component &luma = header.get_luma(), &chroma = header.get_components().back();
    luma_block_side = chroma_block_side = jpeg::kBlockSide / reduction;
    doubles_columns = chroma.horizontal_blocks < luma.horizontal_blocks;
    doubles_rows = chroma.vertical_blocks < luma.vertical_blocks;
    if (reduction > 1 && doubles_columns && doubles_rows) {  // libjpeg reduces such chroma less, and does not upsample
      chroma_block_side *= 2;
      doubles_columns = doubles_rows = false;
    }
    chroma_height = jpeg::divide_rounding_up(header.height, reduction << doubles_rows);
    chroma_width = jpeg::divide_rounding_up(header.width, reduction << doubles_columns);
    interpolates = luma_block_side > 1 && (!doubles_columns || chroma_width > 2);

    mcu_height = luma.vertical_blocks * luma_block_side;
    mcu_width = luma.horizontal_blocks * luma_block_side;
    const auto find_mcus = [](Range pixels, bool is_doubled, int chroma_length, int mcu_side) {
      const int first = std::max(pixels.start - is_doubled, 0) >> is_doubled;
      const int last = std::min((pixels.end() - 1 + is_doubled) >> is_doubled, chroma_length - 1);
      return Range::between(first / (mcu_side >> is_doubled), last / (mcu_side >> is_doubled) + 1);
    };
    mcus = {find_mcus(region.rows, doubles_rows, chroma_height, mcu_height),
            find_mcus(region.columns, doubles_columns, chroma_width, mcu_width)};
  }

  int luma_block_side, chroma_block_side;
  bool doubles_columns, doubles_rows;  // of the chroma
  bool interpolates;                   // otherwise chroma values are repeated
  int chroma_height, chroma_width;
  int mcu_height, mcu_width;  // in output pixels
  Rect mcus;
};

class RegionDecoder {
 public:
  // `region` is in stored coordinates, after the division by `reduction`, and must lie inside the image.
  RegionDecoder(const jpeg::Header& header, int reduction, Rect region)
      : region_(region),
        geometry_(header, reduction, region),
        mcus_per_row_(header.get_mcus_per_row()),
        mcu_length_(header.get_blocks_per_mcu() * jpeg::kBlockLength),
        component_count_(header.component_count),
        entropy_(header,
                 Range::between(geometry_.mcus.rows.start * mcus_per_row_ + geometry_.mcus.columns.start,
                                (geometry_.mcus.rows.end() - 1) * mcus_per_row_ + geometry_.mcus.columns.end())),
        next_mcu_row_(geometry_.mcus.rows.start) {
    const int mcu_columns = geometry_.mcus.columns.length;
    // An odd number of cache lines, so that the rows of a block use different cache sets.
    pitch_ = round_up(mcu_columns * geometry_.mcu_width + kVectorBytes, 2 * kAlignment) + kAlignment;
    const ptrdiff_t plane_size = kMaxRingRows * pitch_;
    const int max_blocks = 2 * mcu_columns;
    memory_ = Scratch(jpeg::kMaxComponents * (plane_size + max_blocks * sizeof(int32_t)) + 4 * pitch_);
    temporary_rows_ = memory_.data() + jpeg::kMaxComponents * plane_size;
    auto* offsets = reinterpret_cast<int32_t*>(temporary_rows_ + 4 * pitch_);
    for (int index = 0, first_block = 0; index < component_count_; ++index, offsets += max_blocks) {
      const jpeg::Component& component = header.get_components()[index];
      const int side = index ? geometry_.chroma_block_side : geometry_.luma_block_side;
      const int per_mcu = component.horizontal_blocks;
      planes_[index] = {InverseDct(component, side), memory_.data() + index * plane_size, offsets, side, per_mcu,
                        component.vertical_blocks};
      for (int block = 0; block < mcu_columns * per_mcu; ++block) {
        offsets[block] =
            (block >> (per_mcu - 1)) * mcu_length_ + (first_block + (block & (per_mcu - 1))) * jpeg::kBlockLength;
      }
      first_block += component.get_block_count();
    }
  }

  // Writes these rows of the region to `output`, which has dense rows. Calls must request rows in increasing order.
  void decode_rows(Range rows, const View& output) {
    for (int y = rows.start; y < rows.end(); ++y) {
      const bool blends_next_row = geometry_.doubles_rows && y % 2;
      const int last_mcu_row = std::min((y + blends_next_row) / geometry_.mcu_height, geometry_.mcus.rows.end() - 1);
      while (next_mcu_row_ <= last_mcu_row) decode_mcu_row(next_mcu_row_++);
      write_row(y, output.at(0, y, region_.columns.start), output.channel_stride);
    }
  }

  // Must follow the last row, which is valid only if this does not reject the file.
  void finish() { entropy_.finish(); }

 private:
  static constexpr int kMaxRingRows = 2 * 2 * jpeg::kBlockSide;

  struct Plane {
    InverseDct inverse_dct;
    uint8_t* ring;                 // two MCU rows, from the region's first MCU column on
    const int32_t* block_offsets;  // of the blocks in the first block row of consecutive MCUs
    int block_side, horizontal_blocks, vertical_blocks;
  };

  uint8_t* get_row(const Plane& plane, int y) const {
    return plane.ring + (y & (2 * plane.vertical_blocks * plane.block_side - 1)) * pitch_;
  }

  void decode_mcu_row(int row) {
    const Range columns = geometry_.mcus.columns, required{row * mcus_per_row_ + columns.start, columns.length};
    for (int next = required.start; next < required.end();) {
      while (run_.mcus.end() <= next) {
        run_ = entropy_.read_run();
        if (component_count_ == 1) {
          accumulate_dc_differences<1>();
        } else {
          accumulate_dc_differences<jpeg::kMaxComponents>();
        }
      }
      const int count = std::min(run_.mcus.end(), required.end()) - next;
      const int16_t* const coefficients = run_.coefficients + (next - run_.mcus.start) * mcu_length_;
      for (const Plane& plane : std::span(planes_, component_count_)) {
        for (int block_row = 0; block_row < plane.vertical_blocks; ++block_row) {
          uint8_t* const output = get_row(plane, (row * plane.vertical_blocks + block_row) * plane.block_side);
          plane.inverse_dct.transform(coefficients + block_row * plane.horizontal_blocks * jpeg::kBlockLength,
                                      plane.block_offsets, count * plane.horizontal_blocks,
                                      output + (next - required.start) * plane.horizontal_blocks * plane.block_side,
                                      pitch_);
        }
      }
      next += count;
    }
  }

  // Replaces the DC differences of `run_` by DC values.
  template <int kComponents>
  void accumulate_dc_differences() {
    if (run_.starts_interval) dc_values_ = {};
    int16_t* block = run_.coefficients;
    const int luma_blocks = planes_[0].horizontal_blocks * planes_[0].vertical_blocks;
    const int chroma_blocks = (mcu_length_ / jpeg::kBlockLength - luma_blocks) / 2;
    auto values = dc_values_;
    for (int mcu = 0; mcu < run_.mcus.length; ++mcu) {
#pragma GCC unroll 3
      for (int component = 0; component < kComponents; ++component) {
        int remaining = component ? chroma_blocks : luma_blocks;
        do {
          *block = int16_t(values[component] += uint32_t(*block));
          block += jpeg::kBlockLength;
        } while (--remaining);
      }
    }
    dc_values_ = values;
  }

  void write_row(int y, uint8_t* output, ptrdiff_t channel_stride) const {
    const int x = region_.columns.start - geometry_.mcus.columns.start * geometry_.mcu_width;
    const uint8_t* const luma = get_row(planes_[0], y) + x;
    if (component_count_ == 1) {
      for (int channel = 0; channel < 3; ++channel)
        std::memcpy(output + channel * channel_stride, luma, region_.columns.length);
      return;
    }
    convert_row_to_rgb(luma, upsample_chroma(1, y) + x, upsample_chroma(2, y) + x, region_.columns.length, output,
                       channel_stride);
  }

  // Returns the chroma of output row `y`, from the first MCU column on. Only the region's columns are valid.
  const uint8_t* upsample_chroma(int component, int y) const {
    const RegionGeometry& geometry = geometry_;
    const bool blends_rows = geometry.doubles_rows && geometry.interpolates;
    const int near_y = y >> geometry.doubles_rows;
    const uint8_t* const near = get_row(planes_[component], near_y);
    if (!geometry.doubles_columns && !blends_rows) return near;

    const int far_y = blends_rows ? std::clamp(near_y + (y % 2 ? 1 : -1), 0, geometry.chroma_height - 1) : near_y;
    const uint8_t* const far = get_row(planes_[component], far_y);
    const int per_mcu = geometry.mcu_width >> geometry.doubles_columns;
    const int length =
        std::min(geometry.mcus.columns.end() * per_mcu, geometry.chroma_width) - geometry.mcus.columns.start * per_mcu;
    uint8_t* const output = temporary_rows_ + (component - 1) * pitch_;
    if (!geometry.doubles_columns) {
      upsample_vertically(near, far, length, y % 2, output);
    } else if (geometry.interpolates) {
      upsample_horizontally(near, far, length, blends_rows,
                            reinterpret_cast<int16_t*>(temporary_rows_ + 2 * pitch_ + kAlignment), output);
    } else {
      repeat_horizontally(near, length, output);
    }
    return output;
  }

  const Rect region_;
  const RegionGeometry geometry_;
  const int mcus_per_row_, mcu_length_, component_count_;
  EntropyDecoder entropy_;
  int next_mcu_row_;
  McuRun run_{};
  std::array<uint32_t, jpeg::kMaxComponents> dc_values_{};
  Plane planes_[jpeg::kMaxComponents];
  ptrdiff_t pitch_;
  Scratch memory_;
  uint8_t* temporary_rows_;  // two of upsampled chroma, and two for its 16-bit sums
};

}  // namespace torchaug::cpu::TORCHAUG_ISA
