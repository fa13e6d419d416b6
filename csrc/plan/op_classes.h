// Case labels for classes of operations. A switch over an enum lists every member and has no default, so that
// -Werror=switch reports a new member in each switch that must handle it.
#pragma once

// clang-format off
#define TORCHAUG_BINDING_OPS \
  Op::kCheckRange: case Op::kLoad: case Op::kStore: case Op::kDecode: case Op::kFork: case Op::kCount
#define TORCHAUG_FETCH_OPS \
  Op::kCrop: case Op::kFlip: case Op::kPad: case Op::kShift: case Op::kResize: case Op::kWarp: case Op::kConvolve: \
  case Op::kSharpness: case Op::kFlow: case Op::kRemap: case Op::kFilter2D: case Op::kMedian
#define TORCHAUG_COLOR_OPS \
  Op::kBrightness: case Op::kContrast: case Op::kSaturation: case Op::kHue: case Op::kOffset: case Op::kInvert: \
  case Op::kPosterize: case Op::kSolarize: case Op::kSolarizeAdd: case Op::kAutocontrast: case Op::kEqualize: \
  case Op::kLookup: case Op::kSaturationValue: case Op::kLab: case Op::kEqualizeTiles
#define TORCHAUG_FORMAT_OPS \
  Op::kGrayscale: case Op::kChannels: case Op::kNormalize: case Op::kConvert
#define TORCHAUG_REGION_OPS \
  Op::kErase: case Op::kEraseWithMean: case Op::kNoise: case Op::kBlend: case Op::kPaste: case Op::kStoreValidity
// clang-format on
