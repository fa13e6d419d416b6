// The block of memory that is filled on the host and then copied to the device.
#pragma once

#include <new>
#include <stdexcept>

#include "cuda/schedule.h"
#include "plan/error.h"

namespace torchaug::cuda {

// Appends descriptors to a schedule's upload, and resolves the device addresses that they hold.
class Upload {
 public:
  Upload(const Schedule& schedule, uint8_t* host, uint8_t* device, uint8_t* scratch)
      : schedule(schedule), host(host), device(device), scratch(scratch), size_(schedule.descriptor_offset) {}

  size_t get_size() const { return size_; }

  // Uninitialized items that directly follow the previous ones.
  template <class T>
  T* allocate(size_t count) {
    T* const items = reinterpret_cast<T*>(host + size_);
    size_ += align_size(count * sizeof(T));
    if (size_ > schedule.max_upload_bytes) reject_overflow();
    return items;
  }

  template <class T>
  T* append(const T& item) {
    return new (allocate<T>(1)) T(item);
  }

  // Appends ChannelValues that hold `get_value(channel)` for each channel.
  template <class GetValue>
  const ChannelValues* append_channel_values(int channel_count, GetValue get_value) {
    const int group_count = divide_rounding_up(channel_count, kChannelGroup);
    ChannelValues* const groups = allocate<ChannelValues>(group_count);
    for (int group = 0; group < group_count; ++group) {
      for (int index = 0, channel = group * kChannelGroup; index < kChannelGroup; ++index, ++channel) {
        groups[group].values[index] = channel < channel_count ? float(get_value(channel)) : 0;
      }
    }
    return groups;
  }

  template <class T>
  const T* to_device(const T* items) const {
    return reinterpret_cast<const T*>(device + (reinterpret_cast<const uint8_t*>(items) - host));
  }

  FrameSequenceView locate_source(const Source& source) const {
    return schedule.locate_source(source, device, scratch);
  }

  const Schedule& schedule;
  uint8_t* const host;
  uint8_t* const device;
  uint8_t* const scratch;

 private:
  [[noreturn]] [[gnu::cold]] void reject_overflow() const {
    throw std::logic_error(join_text("the descriptors must fit ", schedule.max_upload_bytes, " bytes, got ", size_));
  }

  size_t size_;
};

}  // namespace torchaug::cuda
