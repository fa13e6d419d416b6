// Fetching without arithmetic: crops, flips, padding, nearest resizes, and any strides to planes.
#pragma once

#include "cpu/interleave.h"
#include "cpu/simd.h"

namespace torchaug::cpu::TORCHAUG_ISA {

// Each block of an output row is a byte shuffle of a few source blocks. The shuffles are computed
// once, and serve every row and channel.
class Copier {
 public:
  // `get_column(x)` is the source column of output x.
  template <class GetColumn>
  Copier(const View& source, Range outputs, GetColumn get_column)
      : source_(source), size_(element_size(source.dtype)), width_(outputs.length) {
    const int per_block = kBlock / size_;
    const int blocks = (width_ + per_block - 1) / per_block;
    memory_ = Scratch(blocks * (sizeof(Chunk) + per_block * sizeof(ptrdiff_t)));
    chunks_ = {memory_.data<Chunk>(), size_t(blocks)};
    offsets_ = reinterpret_cast<ptrdiff_t*>(chunks_.data() + blocks);
    for (int x = 0; x < outputs.length; ++x) {
      offsets_[x] = (get_column(outputs.start + x) - source.rect.columns.start) * source.column_stride;
    }
    std::fill(offsets_ + width_, offsets_ + blocks * per_block, offsets_[width_ - 1]);
    is_one_run_ = width_ * size_ >= kMinRunBytes;
    for (int x = 1; is_one_run_ && x < width_; ++x) is_one_run_ = offsets_[x] == offsets_[x - 1] + size_;
    if (is_one_run_) return;
    for (int block = 0; block < blocks; ++block) plan_chunk(offsets_ + get_chunk_start(block) / size_, chunks_[block]);
    if (blocks >= kMinRegularChunks && size_ != 2) find_regular_chunks();
    if (blocks >= kMinRegularChunks && size_ != 2 && 2 * regular_.length < blocks) pack_narrow_chunks();
  }

  // `get_row(y)` is the source row of output y.
  template <class GetRow>
  void copy(const Planes& planes, GetRow get_row) const {
    const ptrdiff_t pitch = planes.pitch * planes.element_size();
    for (int top = planes.rect.rows.start; top < planes.rect.rows.end(); top += kRowBatch) {
      const Planes part = planes.with_rows(Range{top, kRowBatch} & planes.rect.rows);
      ptrdiff_t row_offsets[kRowBatch];
      for (int y = 0; y < part.height(); ++y) {
        row_offsets[y] = (get_row(top + y) - source_.rect.rows.start) * source_.row_stride;
      }
      if (regular_.length) copy_regular(part, row_offsets);
      for (int channel = 0; channel < planes.channels; ++channel) {
        uint8_t* plane = part.data + channel * part.plane_stride * part.element_size();
        copy_rows({source_.data + channel * source_.channel_stride, row_offsets, part.height(), plane, pitch});
        if (size_ == 2) widen_halves(plane, part);
      }
    }
  }

 private:
  static constexpr int kBlocks = kVectorBytes / kBlock;
  static constexpr int kMaxWindows = 8;
  static constexpr int kRowBatch = 32;
  static constexpr int kMinRegularChunks = 4;
  static constexpr int kMinRunBytes = 64;  // in bytes; below it, calling memcpy costs more than it saves

  struct Chunk {
    Block shuffles[kMaxWindows];
    ptrdiff_t starts[kMaxWindows];
    int windows;  // 0 if the elements lie too far apart, or the row is shorter than a block
  };

  // One window of each chunk in a vector.
  struct PackedWindow {
    uint8_t shuffles[kVectorBytes];
    ptrdiff_t starts[kBlocks];
  };

  struct Rows {
    const uint8_t* source;
    const ptrdiff_t* offsets;
    int count;
    uint8_t* destination;
    ptrdiff_t pitch;
  };

  // In bytes of an output row. The last chunk overlaps the one before, so that it writes nothing past the row.
  int get_chunk_start(int index) const { return std::max(std::min(index * kBlock, width_ * size_ - kBlock), 0); }

  void plan_chunk(const ptrdiff_t* offsets, Chunk& chunk) const {
    const int count = kBlock / size_;
    ptrdiff_t low = offsets[0], high = offsets[0];
    for (int i = 1; i < count; ++i) {
      low = std::min(low, offsets[i]);
      high = std::max(high, offsets[i]);
    }
    // Windows stay inside the row, since the memory beyond it may not be the tensor's.
    const ptrdiff_t last_start = (source_.rect.columns.length - 1) * source_.column_stride + size_ - kBlock;
    const ptrdiff_t windows = (high - low + size_ + kBlock - 1) / kBlock;
    chunk.windows = last_start < 0 || windows > kMaxWindows ? 0 : int(windows);

    uint8_t from_low[kBlock];
    const int shift = size_ / 2;  // its logarithm
    for (int i = 0; i < kBlock; ++i) from_low[i] = uint8_t(offsets[i >> shift] - low + (i & (size_ - 1)));
    for (int window = 0; window < chunk.windows; ++window) {
      chunk.starts[window] = std::min(low + window * kBlock, last_start);
      const Block indices = load<Block>(from_low) - uint8_t(chunk.starts[window] - low);
      chunk.shuffles[window] = indices | (Block)(load<Block>(from_low) >> 4 != uint8_t(window));
    }
  }

  // Crops and flips have the same shuffles all along the row, but for its ends and any padding.
  void find_regular_chunks() {
    const int middle = int(chunks_.size()) / 2;
    const Chunk& middle_chunk = chunks_[middle];
    if (middle_chunk.windows < 1 || middle_chunk.windows > 4) return;
    advance_ = chunks_[middle + 1].starts[0] - middle_chunk.starts[0];
    const auto is_regular = [&](int index) {
      if (index < 0 || get_chunk_start(index) != index * kBlock) return false;
      if (chunks_[index].windows != middle_chunk.windows) return false;
      for (int i = 0; i < middle_chunk.windows; ++i) {
        if (chunks_[index].starts[i] != middle_chunk.starts[i] + (index - middle) * advance_) return false;
      }
      return !std::memcmp(chunks_[index].shuffles, middle_chunk.shuffles, middle_chunk.windows * kBlock);
    };
    int start = middle, end = middle;
    while (is_regular(start - 1)) --start;
    while (is_regular(end)) ++end;
    if (end - start >= kMinRegularChunks) regular_ = {start, (end - start) / kBlocks * kBlocks};
  }

  // A nearest resize has other shuffles in every chunk. If each reads at most two windows, they are packed by vector.
  void pack_narrow_chunks() {
    const int last = int(chunks_.size()) - 1;
    Chunk last_chunk;  // vectors have no overlap
    plan_chunk(offsets_ + last * kBlock / size_, last_chunk);
    const auto get_chunk = [&](size_t index) -> const Chunk& {
      return int(index) < last ? chunks_[index] : last_chunk;
    };
    int window_count = 1;
    for (size_t index = 0; index < chunks_.size(); ++index) {
      const Chunk& chunk = get_chunk(index);
      if (chunk.windows < 1 || chunk.windows > 2) return;
      window_count = std::max(window_count, chunk.windows);
    }
    const size_t count = round_up(int(chunks_.size()), kBlocks) / kBlocks;
    packed_memory_ = Scratch(count * window_count * sizeof(PackedWindow));
    packed_ = {packed_memory_.data<PackedWindow>(), count * window_count};
    packed_window_count_ = window_count;
    regular_ = {};
    for (size_t index = 0; index < count * kBlocks; ++index) {
      const Chunk& chunk = get_chunk(index);
      for (int window = 0; window < window_count; ++window) {
        PackedWindow& packed = packed_[index / kBlocks * window_count + window];
        const bool is_used = window < chunk.windows;
        packed.starts[index % kBlocks] = chunk.starts[is_used ? window : 0];
        store(packed.shuffles + index % kBlocks * kBlock,
              is_used ? chunk.shuffles[window] : splat<Block>(uint8_t(0xFF)));
      }
    }
    for (PackedWindow& packed : packed_) {
      store(packed.shuffles, add_saturated(load<VecU8>(packed.shuffles), splat<VecU8>(uint8_t(0x70))));
    }
  }

  // A column-wise traversal of long rows would use only a few cache sets. An enlargement repeats rows.
  template <int kWindows>
  void copy_packed_rows(Rows rows) const {
    const PackedWindow *const begin = packed_.data(), *const end = begin + packed_.size();
    for (int y = 0; y < rows.count; ++y) {
      uint8_t* destination = rows.destination + y * rows.pitch;
      if (y && rows.offsets[y] == rows.offsets[y - 1]) {
        std::memcpy(destination, destination - rows.pitch, width_ * size_);
        continue;
      }
      const uint8_t* const row = rows.source + rows.offsets[y];
      const ptrdiff_t to_next_row = rows.offsets[std::min(y + 2, rows.count - 1)] - rows.offsets[y];
      for (const PackedWindow* packed = begin; packed != end; destination += kVectorBytes) {
        __builtin_prefetch(row + packed->starts[0] + to_next_row);
        VecU8 result{};
        for (int i = 0; i < kWindows; ++i, ++packed) {
          const VecU8 window = join_blocks([&](int block) { return load<Block>(row + packed->starts[block]); });
          result |= shuffle_from_0x70(window, load<VecU8>(packed->shuffles));
        }
        store(destination, result);
      }
    }
  }

  // Row by row, which the hardware prefetcher can follow, and with whole vectors.
  void copy_regular(const Planes& part, const ptrdiff_t* row_offsets) const {
    const int windows = chunks_[regular_.start].windows;
    const auto copy_row = windows == 1   ? &Copier::copy_regular_row<1>
                          : windows == 2 ? &Copier::copy_regular_row<2>
                          : windows == 3 ? &Copier::copy_regular_row<3>
                                         : &Copier::copy_regular_row<4>;
    const View to = part.view();
    const bool splits_pixels = has_packed_pixels(part.channels);
    for (int y = 0; y < part.height(); ++y) {
      const ptrdiff_t to_next = y + 1 < part.height() ? row_offsets[y + 1] - row_offsets[y] : source_.row_stride;
      if (splits_pixels) {
        split_regular_row(source_.data + row_offsets[y], to_next, to.data + y * to.row_stride + regular_.start * kBlock,
                          to);
        continue;
      }
      for (int channel = 0; channel < part.channels; ++channel) {
        (this->*copy_row)(source_.data + channel * source_.channel_stride + row_offsets[y], to_next,
                          to.data + channel * to.channel_stride + y * to.row_stride + regular_.start * kBlock);
      }
    }
  }

  // Whether each regular chunk is 16 adjacent pixels, in either order, that are 3 of 3 bytes or at most 4 of 4 bytes.
  bool has_packed_pixels(int channel_count) const {
    const ptrdiff_t stride = source_.column_stride;
    const bool is_packed = stride == 3 ? channel_count == 3 : stride == 4 && channel_count <= 4;
    if (!is_packed || size_ != 1 || source_.channel_stride != 1 || std::abs(advance_) != stride * kBlock) return false;
    const ptrdiff_t* offsets = offsets_ + regular_.start * kBlock;
    for (int i = 1; i < kBlock; ++i) {
      if (offsets[i] - offsets[i - 1] != advance_ / kBlock) return false;
    }
    return true;
  }

  void split_regular_row(const uint8_t* row, ptrdiff_t to_next_row, uint8_t* planes, const View& layout) const {
    const uint8_t* const pixels = row + chunks_[regular_.start].starts[0];
    const int length = regular_.length * kBlock;
    if (source_.column_stride == 3)
      return split_3_byte_pixels(pixels, length, advance_ < 0, to_next_row, planes, layout.channel_stride);
    split_4_byte_pixels(pixels, length, advance_ < 0, to_next_row, planes, layout.channel_stride, layout.channels);
  }

  template <int kWindows>
  void copy_regular_row(const uint8_t* row, ptrdiff_t to_next_row, uint8_t* destination) const {
    const Chunk& first = chunks_[regular_.start];
    const ptrdiff_t advance = advance_;
    VecU8 shuffles[kWindows];
    ptrdiff_t starts[kWindows];
    for (int i = 0; i < kWindows; ++i) {
      const VecU8 indices = repeat_block(first.shuffles[i]);
      shuffles[i] = add_saturated(indices, splat<VecU8>(uint8_t(0x70)));
      starts[i] = first.starts[i];
    }
    for (const uint8_t* end = destination + regular_.length * kBlock; destination != end; destination += kVectorBytes) {
      __builtin_prefetch(row + starts[0] + to_next_row);
      VecU8 result{};
      for (int i = 0; i < kWindows; ++i) {
        const VecU8 window = join_blocks([&](int block) { return load<Block>(row + block * advance + starts[i]); });
        result |= shuffle_from_0x70(window, shuffles[i]);
      }
      store(destination, result);
      row += kBlocks * advance;
    }
  }

  void copy_rows(Rows rows) const {
    if (is_one_run_) {
      for (int y = 0; y < rows.count; ++y) {
        std::memcpy(rows.destination + y * rows.pitch, rows.source + rows.offsets[y] + offsets_[0], width_ * size_);
      }
      return;
    }
    if (packed_window_count_) return packed_window_count_ == 1 ? copy_packed_rows<1>(rows) : copy_packed_rows<2>(rows);
    uint8_t* const start = rows.destination;
    for (int index = 0; index < int(chunks_.size()); ++index) {
      if (index == regular_.start && (index = regular_.end()) == int(chunks_.size())) break;
      const Chunk& chunk = chunks_[index];
      const ptrdiff_t* offsets = offsets_ + get_chunk_start(index) / size_;
      rows.destination = start + get_chunk_start(index);
      switch (chunk.windows) {
        case 0:
          size_ == 1   ? copy_elements<uint8_t>(offsets, rows)
          : size_ == 2 ? copy_elements<uint16_t>(offsets, rows)
                       : copy_elements<uint32_t>(offsets, rows);
          break;
        case 1:
          shuffle_rows<1>(chunk, rows);
          break;
        case 2:
          shuffle_rows<2>(chunk, rows);
          break;
        case 3:
          shuffle_rows<3>(chunk, rows);
          break;
        case 4:
          shuffle_rows<4>(chunk, rows);
          break;
        default:
          shuffle_rows<0>(chunk, rows);
      }
    }
  }

  // kWindows is 0 for any number.
  template <int kWindows>
  static void shuffle_rows(const Chunk& __restrict chunk, Rows rows) {
    const int windows = kWindows ? kWindows : chunk.windows;
#pragma GCC unroll 4
    for (int y = 0; y < rows.count; ++y) {
      const uint8_t* row = rows.source + rows.offsets[y];
      Block result{};
      for (int i = 0; i < windows; ++i) result |= shuffle(load<Block>(row + chunk.starts[i]), chunk.shuffles[i]);
      store(rows.destination + y * rows.pitch, result);
    }
  }

  template <class Element>
  static void copy_elements(const ptrdiff_t* __restrict offsets, Rows rows) {
    for (int y = 0; y < rows.count; ++y) {
      const uint8_t* row = rows.source + rows.offsets[y];
      for (size_t i = 0; i < kBlock / sizeof(Element); ++i) {
        store(rows.destination + y * rows.pitch + i * sizeof(Element), load<Element>(row + offsets[i]));
      }
    }
  }

  // The halves lie at the start of each row, so widening them in place goes backwards.
  void widen_halves(uint8_t* plane, const Planes& part) const {
    for (int y = 0; y < part.height(); ++y) {
      uint8_t* row = plane + y * part.pitch * sizeof(float);
      for (ptrdiff_t x = round_up(part.width(), kF32Lanes) - kF32Lanes; x >= 0; x -= kF32Lanes) {
        const auto halves = load<HalfVecU16>(row + 2 * x);
        store(row + 4 * x, source_.dtype == DType::kUint16    ? to_floats(widen(halves))
                           : source_.dtype == DType::kFloat16 ? from_float16(halves)
                                                              : from_bfloat16(halves));
      }
    }
  }

  View source_;
  int size_;
  int width_;
  bool is_one_run_;
  Scratch memory_;
  std::span<Chunk> chunks_;
  ptrdiff_t* offsets_;  // in a source row, of each output
  Range regular_;       // chunks that differ only in lying `advance_` further on
  ptrdiff_t advance_ = 0;
  Scratch packed_memory_;
  std::span<PackedWindow> packed_;
  int packed_window_count_ = 0;  // of each vector, or 0 if the chunks are not packed
};

// An index map that repeats the ends of a range.
struct Clamped {
  Range range;
  int operator()(int index) const { return std::clamp(index, range.start, range.end() - 1); }
};

// A planar copy of part of a view.
inline Planes to_planes(const View& source, Rect rect, Scratch& memory) {
  const Planes planes = Planes::shaped(source.dtype != DType::kUint8, source.channels, rect).allocated_in(memory);
  Copier(source, rect.columns, Clamped{rect.columns}).copy(planes, Clamped{rect.rows});
  return planes;
}

}  // namespace torchaug::cpu::TORCHAUG_ISA
