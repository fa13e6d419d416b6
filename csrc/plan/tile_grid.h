// The tiles of contrast-limited adaptive histogram equalization (CLAHE), as OpenCV lays them out.
#pragma once

#include <algorithm>

#include "plan/axis.h"

namespace torchaug {

struct TileGrid {
  int row_count, column_count;
  int tile_height, tile_width;
  int max_level_count;  // at which a tile's histogram is clipped

  // Unless both sides divide evenly, the tiles extend past the bottom and the right, into a mirror image.
  static TileGrid from_step(EqualizeTilesStep step, const Format& format) {
    const auto rows = int(step.tile_rows), columns = int(step.tile_columns);
    const int extension = format.height % rows || format.width % columns;
    const int height = format.height / rows + extension, width = format.width / columns + extension;
    const double area = double(height) * width;
    const double limit = step.clip_limit > 0 ? std::clamp(step.clip_limit * area / 256, 1.0, area) : area;
    return {rows, columns, height, width, int(limit)};
  }

  constexpr int get_tile_count() const { return row_count * column_count; }
  constexpr int get_tile_area() const { return tile_height * tile_width; }
  constexpr Rect get_tile_rect(int tile) const {
    return {{tile / column_count * tile_height, tile_height}, {tile % column_count * tile_width, tile_width}};
  }
};

}  // namespace torchaug
