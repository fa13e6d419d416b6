// Writes the tasks of a schedule's launches.
#pragma once

#include <span>
#include <vector>

#include "cuda/upload.h"

namespace torchaug::cuda {

// Fills everything in `upload` but the transferred pixels, and returns the launches in order.
// `range_report` has an entry for each slot of the plan's range checks, in memory that the device can write.
std::vector<Launch> write_tasks(Upload& upload, std::span<float> range_report);

}  // namespace torchaug::cuda
