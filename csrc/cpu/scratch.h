// A thread's temporary memory. Blocks are reused within a call, and small ones between calls.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

namespace torchaug::cpu {

inline constexpr int kAlignment = 64;

// A block of at least the requested size, returned to its thread's pool on destruction.
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(size_t size);
  Scratch(Scratch&& other) noexcept { *this = std::move(other); }
  Scratch& operator=(Scratch&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Scratch() {
    if (data_) release();
  }

  template <class T = uint8_t>
  T* data() const {
    return static_cast<T*>(data_);
  }

  // Frees what this thread holds beyond a few megabytes, so that the memory of one large image is not retained.
  static void trim();

 private:
  void release() noexcept;

  void* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace torchaug::cpu
