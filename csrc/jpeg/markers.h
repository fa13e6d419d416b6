// The marker codes of ITU-T T.81, table B.1. Each follows a 0xFF byte.
#pragma once

#include <cstdint>

namespace torchaug::jpeg {

enum Marker : uint8_t {
  kBaselineFrame = 0xC0,
  kExtendedFrame = 0xC1,
  kHuffmanTables = 0xC4,
  kFirstRestart = 0xD0,
  kStartOfImage = 0xD8,
  kEndOfImage = 0xD9,
  kStartOfScan = 0xDA,
  kQuantizationTables = 0xDB,
  kRestartInterval = 0xDD,
  kApp0 = 0xE0,
  kApp1 = 0xE1,
  kApp2 = 0xE2,
  kApp13 = 0xED,
  kApp14 = 0xEE,
  kApp15 = 0xEF,
  kComment = 0xFE,
  kMarkerPrefix = 0xFF,
};

inline constexpr int kRestartMarkerCount = 8;

}  // namespace torchaug::jpeg
