// Decodes the region of a file that a program reads: all at once, or as a window of rows that slides down.
#pragma once

#include "jpeg/orientation.h"
#include "jpeg/region_decoder.h"

namespace torchaug::cpu::TORCHAUG_ISA {

// Every method throws an Error with the file's input index if the decoder rejects the file.
class FileDecoder {
 public:
  explicit FileDecoder(const File& file)
      : file_(file),
        stored_region_(
            to_stored_region(file.region, file.orientation, file.reduced(file.height), file.reduced(file.width))) {
    attribute_errors([&] {
      const std::optional<jpeg::Header> header = jpeg::parse_header(file.bytes);
      const bool transposes = file.orientation.transposes();
      if (!header || (transposes ? header->width : header->height) != file.height ||
          (transposes ? header->height : header->width) != file.width) {
        jpeg::reject_unsupported_file("its header does not match the plan");
      }
      decoder_.emplace(*header, file.reduction, stored_region_);
    });
  }

  // Returns the upright region, in `memory`.
  View decode(Scratch& memory) {
    const Planes stored = Planes::shaped(false, kChannels, stored_region_).allocated_in(memory);
    decode_into(stored.view());
    if (file_.orientation.code == 1) return stored.view();
    const Scratch stored_memory = std::move(memory);
    const Planes upright = Planes::shaped(false, kChannels, file_.region).allocated_in(memory);
    for (int channel = 0; channel < kChannels; ++channel) orient_plane(stored, channel, file_.orientation, upright);
    return upright.view();
  }

  // Writes the stored region to `output`, which has dense rows.
  void decode_into(const View& output) {
    attribute_errors([&] { decoder_->decode_rows(stored_region_.rows, output); });
    finish();
  }

  // Starts a window of at most `max_row_count` rows, and returns it empty. The file must be stored upright.
  View create_window(int max_row_count) {
    const Rect capacity{{stored_region_.rows.start, max_row_count}, stored_region_.columns};
    window_ = Planes::shaped(false, kChannels, capacity).allocated_in(window_memory_).view();
    window_.rect.rows.length = 0;
    return window_;
  }

  // Returns the window at `rows`. Neither end may move up. Call `finish` after the last one.
  View slide_window(Range rows) {
    const Range kept = rows & window_.rect.rows;
    for (int channel = 0; kept.length && channel < kChannels; ++channel) {
      uint8_t* const plane = window_.data + channel * window_.channel_stride;
      std::memmove(plane, window_.at(channel, kept.start, window_.rect.columns.start),
                   kept.length * window_.row_stride);
    }
    window_.rect.rows = rows;
    attribute_errors([&] { decoder_->decode_rows(Range::between(rows.start + kept.length, rows.end()), window_); });
    return window_;
  }

  void finish() {
    attribute_errors([&] { decoder_->finish(); });
  }

 private:
  static constexpr int kChannels = 3;

  template <class Function>
  void attribute_errors(Function function) const {
    try {
      function();
    } catch (Error& error) {
      error.input_index = file_.input;
      throw;
    }
  }

  const File& file_;
  const Rect stored_region_;
  std::optional<RegionDecoder> decoder_;
  View window_;
  Scratch window_memory_;
};

}  // namespace torchaug::cpu::TORCHAUG_ISA
