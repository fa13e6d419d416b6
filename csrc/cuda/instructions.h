// Encodes a stage's padding and point operations as the instructions that point_ops.h applies.
#pragma once

#include "cuda/upload.h"

namespace torchaug::cuda {

constexpr size_t get_channel_list_bytes(int channel_count) {
  return divide_rounding_up(channel_count, kChannelGroup) * sizeof(ChannelValues);
}

// A thread holds one channel group, so it selects among more channels as it fetches them. Returns the record of such a
// selection, or an empty one.
Record find_fetch_selection(const Program& program, const Stage& stage);

// An upper bound on what `encode_instructions` appends.
size_t get_max_instruction_bytes(const Program& program, const Stage& stage);

// Sets the task's `fetched_channels`, `input_channels`, `instructions` and `instruction_count`.
void encode_instructions(const Stage& stage, Upload& upload, PixelTask& task);

// For a stage whose first operation is Op::kEqualizeTiles.
TileGrid get_tile_grid(const Program& program, const Stage& stage);

// Whether the stage has an instruction that the specialized kernels omit.
bool needs_general_kernel(const Program& program, const Stage& stage);

}  // namespace torchaug::cuda
