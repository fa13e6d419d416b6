// The structures that the host uploads for the kernels. All their pointers are device pointers.
#pragma once

#include <cstdint>

#include "plan/flow.h"
#include "plan/taps.h"
#include "plan/tile_grid.h"
#include "plan/view.h"
#include "plan/window.h"

namespace torchaug::cuda {

// A warp computes one tile. Each of its threads holds one column of the tile in registers.
inline constexpr int kTileWidth = 32;
inline constexpr int kTileHeight = 8;
inline constexpr int kTilesPerBlock = 4;
inline constexpr int kLevelCount = 256;

// In launch order within a level of the plan.
enum class Kernel : uint8_t {
  kTables,        // AxisTask
  kHistogram,     // HistogramTask
  kEqualization,  // HistogramTask
  kTileTables,    // TileTableTask
  kResizeRgb,     // this and the following take a PixelTask
  kWarpRgb,
  kSharpenRgb,
  kCopyRgb,
  kCopyGray,     // 1-channel uint8, such as masks
  kResizeFloat,  // 3-channel float32
  kCopyFloat,
  kFlow,  // 2-channel float32
  kGeneral,
  kCount
};

constexpr bool is_pixel_kernel(Kernel kernel) { return kernel >= Kernel::kResizeRgb; }
constexpr bool is_float_kernel(Kernel kernel) { return kernel >= Kernel::kResizeFloat && kernel <= Kernel::kFlow; }
constexpr bool uses_shared_memory(Kernel kernel) {
  return kernel >= Kernel::kHistogram && kernel <= Kernel::kTileTables;
}
// The number of channels that a thread of a pixel kernel holds.
constexpr int get_channel_count(Kernel kernel) {
  return kernel == Kernel::kGeneral ? kChannelGroup : kernel == Kernel::kCopyGray ? 1 : kernel == Kernel::kFlow ? 2 : 3;
}
constexpr int get_block_size(Kernel kernel) {
  return is_pixel_kernel(kernel) ? kTileWidth * kTilesPerBlock : kLevelCount;
}

// Tasks for one kernel, which read only what earlier launches wrote.
struct Launch {
  Kernel kernel;
  int task_count;
  int block_count;
  int blocks_per_task;      // 0 if the tasks differ in their block counts
  const int* first_blocks;  // by task
  const void* tasks;
};

// One value for each channel of a channel group. Per-channel parameters are arrays of these.
struct alignas(16) ChannelValues {
  float values[kChannelGroup];
};

// The input rows that a row of tiles reads, counted in the axis' own direction.
struct alignas(8) RowBand {
  int first_row;
  int row_count;
};

// The weight of one input row in each output row of a tile.
struct alignas(16) RowWeights {
  float values[kTileHeight];
};

// The fixed-point weights of adjacent input columns, in memory order.
inline constexpr int kTapGroup = 4;
struct alignas(8) TapGroupWeights {
  uint32_t pairs[kTapGroup / 2];  // two int16 each, as `add_dot_product` takes them
};

// Computes the table of one axis of one stage. Entry i describes the region's output i, and the last entry is
// repeated up to a multiple of the tile size.
struct alignas(16) AxisTask {
  enum class Table : uint8_t {
    kIndices,        // `starts` is the input index of each output
    kRowBands,       // `starts` is RowBand[tile row], and `weights` is RowWeights[tile row][capacity]
    kColumnWeights,  // `starts` is the first tap's input column, and `weights` is float[capacity][entry]
    kTapGroups,      // `starts` is the first group's input column, and `weights` is TapGroupWeights[capacity][entry]
  };

  AxisSampler sampler;
  Table table;
  bool is_fixed_point;
  int entry_count;
  int capacity;
  int input_end;  // of the columns that are held in memory
  Range outputs;
  const float* kernel;  // of a convolution
  void* starts;
  void* weights;
};

// Sums and extremes are integers, so the order of the atomic operations does not affect them.
struct alignas(16) ChannelStatistics {
  int64_t sum;        // of floats, in units of kSumUnit
  int32_t low, high;  // float bits, as `to_ordered_bits` maps them
};
inline constexpr float kSumUnit = 0x1p-17f;

// Counts the levels of each plane of a dense image, and derives the tables that equalize the planes.
struct alignas(16) HistogramTask {
  static constexpr int kPixelsPerBlock = 32 * kLevelCount;

  FrameSequenceView image;
  int pixel_count;
  int blocks_per_plane;
  uint32_t* histograms;  // [frame][channel][level], initially 0
  uint8_t* tables;       // likewise
};

// Derives CLAHE's table for each tile of the first plane of each frame. A block computes one tile.
struct alignas(16) TileTableTask {
  FrameSequenceView image;
  TileGrid grid;
  uint8_t* tables;  // [frame][tile][level]
};

// Maps output indices to input indices: by a table, or else as clamp(origin + step * output, low, high).
struct IndexMap {
  const int* table;
  int origin, step;
  int low, high;
};

struct CopyFetch {
  IndexMap rows, columns;
};

// How the channels of 3-channel uint8 pixels lie in memory.
enum class RgbLayout : uint8_t {
  kWords,        // aligned 4-byte pixels
  kInterleaved,  // 3-byte pixels
  kPlanar,
  kStrided,
};

// The tables are those of two AxisTasks.
struct FilterFetch {
  const RowBand* row_bands;
  const RowWeights* row_weights;
  const int* first_columns;
  const void* column_weights;
  int row_capacity, column_capacity;
  int row_step, column_step;  // -1 along a reversed axis, otherwise 1
};

struct WarpFetch {
  float matrix[9];
  uint8_t tap_count;
  bool is_affine;
  Border border;
  int row_spacing;  // of a remap's displacement field, or 0 for a warp
  const ChannelValues* fill;
  const float* field;
  int field_row_stride, field_plane_stride;  // in elements
};

// A 2-D filter, or a median if `taps` is null.
struct WindowFetch {
  Window window;
  int tap_count;
  const WindowTap* taps;
};

struct FlowFetch {
  const FlowMap* map;
  const FrameSequenceView* mask;
};

// The payload that follows an instruction is named beside its opcode.
enum class Opcode : uint8_t {
  kBrightness,
  kContrast,  // StatisticsPayload
  kSaturation,
  kHue,
  kOffset,  // ChannelValues[group]
  kGrayscale,
  kSelectChannels,  // ChannelValues
  kInvert,
  kPosterize,
  kSolarize,
  kSolarizeAdd,
  kAutocontrast,  // StatisticsPayload
  kEqualize,      // StatisticsPayload
  kNormalize,     // ChannelValues[group][2]: the means, and the reciprocal deviations
  kScale,
  kFillInside,       // Rect, ChannelValues[group]
  kFillOutside,      // Rect, ChannelValues[group]
  kFillWithMean,     // StatisticsPayload, Rect[int(first)]
  kNoise,            // NoisePayload
  kBlend,            // ImagePayload
  kPaste,            // ImagePayload
  kStoreValidity,    // ImagePayload
  kLookup,           // float[int(first)][kLookupLength], in the image's units
  kSaturationValue,  // SaturationValueMap
  kRgbToLab,
  kLabToRgb,
  kEqualizeTiles,  // TilePayload
};

// What makes an instruction's results integer levels again.
enum class Rounding : uint8_t { kNone, kRound, kClampAndRound };

// A point operation. instructions.cpp encodes it, and point_ops.h applies it.
struct alignas(16) Instruction {
  Opcode opcode;
  Rounding rounding;
  bool is_byte_input;
  int stride;  // to the next instruction, in units of sizeof(Instruction)
  float first, second;
};

struct alignas(16) StatisticsPayload {
  const void* entries;  // [frame][channel] of ChannelStatistics, or of equalization tables
  int channel_count;
  float mean_scale;  // takes a sum to a mean
};

struct alignas(16) NoisePayload {
  Rect rect;
  uint32_t seed;
  int planes_per_frame;  // 0 if all frames get the same noise
  bool adds, clamps, is_per_channel;
};

struct alignas(16) TilePayload {
  TileGrid grid;
  const uint8_t* tables;  // of a TileTableTask
};

struct alignas(16) ImagePayload {
  FrameSequenceView image;
  Rect rect;
  bool holds_words;  // the image is an intermediate with RgbLayout::kWords
};

// One stage of one sample.
struct alignas(16) PixelTask {
  enum class Fetch : uint8_t { kCopy, kFilter, kWarp, kSharpen, kWindow, kFlow };

  FrameSequenceView input, output;  // the output's rectangle is the region to compute
  int tile_columns, tiles_per_plane, tile_count, group_count;
  int input_height, input_width;
  int fetched_channels;
  int instruction_count = 0;
  const Instruction* instructions;
  const ChannelValues* input_channels = nullptr;  // the input channel of each fetched one, or null if they are the same
  ChannelStatistics* statistics = nullptr;        // of the output, [frame][channel], or null
  float* range_report = nullptr;                  // receives an input value outside the bounds, or null
  float range_low, range_high;
  Fetch fetch;
  RgbLayout input_layout;
  bool stores_words;  // the output has RgbLayout::kWords, and its padding byte may be written
  bool tracks_extremes;
  union {
    CopyFetch copy;
    FilterFetch filter;
    WarpFetch warp;
    float sharpness;
    WindowFetch window;
    FlowFetch flow;
  };
};

}  // namespace torchaug::cuda
