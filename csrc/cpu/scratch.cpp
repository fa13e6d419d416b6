#include "cpu/scratch.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <new>

namespace torchaug::cpu {
namespace {

constexpr size_t kHugePage = size_t(2) << 20;
constexpr size_t kRetainedBytesBetweenCalls = size_t(8) << 20;

#ifdef __SANITIZE_ADDRESS__
constexpr bool kReuses = false;  // a larger block would hide an overrun from the sanitizer
#else
constexpr bool kReuses = true;
#endif

struct Block {
  void* data = nullptr;
  size_t size = 0;

  void free() {
    if (data) std::free(data);
    *this = {};
  }
};

struct Pool {
  std::array<Block, 16> blocks;

  Block& find_empty_or_smallest() {
    Block* found = blocks.data();
    for (Block& block : blocks) {
      if (!block.data) return block;
      if (block.size < found->size) found = &block;
    }
    return *found;
  }
  ~Pool() {
    for (Block& block : blocks) block.free();
  }
};

thread_local Pool pool;

Block allocate(size_t size) {
  // Page faults cost more than the kernels, and a huge page has one where small pages have 512.
  const size_t alignment = size >= kHugePage ? kHugePage : kAlignment;
  Block block{nullptr, size};
  if (posix_memalign(&block.data, alignment, size)) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  if (size >= kHugePage) madvise(block.data, size, MADV_HUGEPAGE);
#endif
  return block;
}

}  // namespace

Scratch::Scratch(size_t size) {
  auto& blocks = pool.blocks;  // each mention of a thread_local is a call
  Block* best = nullptr;
  Block* too_small = nullptr;
  for (Block& block : blocks) {
    if (block.size >= size && (!best || block.size < best->size)) best = &block;
    if (block.size < size && (!too_small || block.size > too_small->size)) too_small = &block;
  }
  // Replacing a block, not adding one, keeps images of growing sizes from filling the pool.
  if (!best && too_small) too_small->free();
  const Block block = best ? std::exchange(*best, {}) : allocate(std::max<size_t>(size, 1));
  data_ = block.data;
  size_ = block.size;
}

void Scratch::release() noexcept {
  Block& slot = pool.find_empty_or_smallest();
  slot.free();
  slot = {data_, size_};
  if (!kReuses) slot.free();
}

void Scratch::trim() {
  size_t kept = 0;
  for (Block& block : pool.blocks) {
    if (kept + block.size > kRetainedBytesBetweenCalls) block.free();
    kept += block.size;
  }
}

}  // namespace torchaug::cpu
