// The arithmetic of CLAHE. Needs `round_down` for the lane type.
#pragma once

#include <cmath>

#include "pixel/lanes.h"
#include "plan/tile_grid.h"

namespace torchaug {

// The result for `level` in one tile. `clipped_up_to` is the sum of the clipped counts of the levels up to and
// including it, and `clipped_total` that of all levels. The excess is spread evenly, and its remainder at equal steps.
TORCHAUG_INLINE int equalize_tile_level(int level, int clipped_up_to, int clipped_total, int area) {
  const int excess = area - clipped_total, remainder = excess % 256;
  const int spread = (level + 1) * (excess / 256) + (remainder ? minimum(level / (256 / remainder) + 1, remainder) : 0);
  return int(minimum(rintf(float(clipped_up_to + spread) * (255.f / float(area))), 255.f));
}

// Along one axis, a pixel lies between the centers of the tiles `next - 1` and `next`, which may be outside the grid.
template <class Lanes>
struct TilePosition {
  Lanes next, fraction;
};

template <class Lanes>
TORCHAUG_INLINE TilePosition<Lanes> locate_in_tiles(Lanes index, int tile_length) {
  const Lanes position = multiply_add(index, 1 / float(tile_length), 0.5f), next = round_down(position);
  return {next, position - next};
}

// `results` are those of the top left, the top right, the bottom left and the bottom right tile.
template <class Lanes>
TORCHAUG_INLINE Lanes interpolate_tiles(const Lanes (&results)[4], Lanes fraction_x, float fraction_y) {
  const Lanes top = multiply_add(results[1] - results[0], fraction_x, results[0]);
  const Lanes bottom = multiply_add(results[3] - results[2], fraction_x, results[2]);
  return multiply_add(bottom - top, fraction_y, top);
}

}  // namespace torchaug
