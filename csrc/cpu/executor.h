// Running the stages of one frame of one job, band by band.
#pragma once

#include "cpu/band.h"
#include "cpu/blur.h"
#include "cpu/copy.h"
#include "cpu/flow.h"
#include "cpu/resample.h"
#include "cpu/statistics.h"
#include "cpu/transpose.h"
#include "cpu/warp.h"
#include "cpu/window.h"
#include "jpeg/file_decoder.h"

namespace torchaug::cpu::TORCHAUG_ISA {

class Executor {
 public:
  Executor(const Program& program, bool streams) : program_(program), streams_(streams) {}

  void run(const Task& task) {
    frame_ = task.frame;
    for (int index = task.job->first_stage; index != kNone; index = program_.stages[index].next) {
      if (task.rows.length) {
        Stage part = program_.stages[index];
        part.region.rows = task.rows;
        run_stage(part, index);
      } else if (!program_.stages[index].region.empty()) {
        run_stage(program_.stages[index], index);
      }
    }
    decoded_.clear();
  }

 private:
  // Small enough that a band and its source rows stay in the first-level cache.
  static constexpr ptrdiff_t kBandBytes = 12 << 10;
  // A smaller region of a file stays in cache as a whole.
  static constexpr int kMinBandedPixels = 1 << 16;

  // A stage's pixels, kept until its last reader has run.
  struct Result {
    int stage;
    int readers;
    Planes planes;
    Scratch memory;
  };

  Result& find_result(int stage) { return *std::ranges::find(results_, stage, &Result::stage); }

  // A file's pixels, kept for the rest of the job.
  struct Decoded {
    int file;
    View view;
    Scratch memory;
  };

  View decoded(int file) {
    if (auto found = std::ranges::find(decoded_, file, &Decoded::file); found != decoded_.end()) return found->view;
    Decoded& entry = decoded_.emplace_back(Decoded{file, {}, {}});
    return entry.view = FileDecoder(program_.files[file]).decode(entry.memory);
  }

  bool is_encoded(const Source& source) const {
    return source.file != kNone && !program_.views[source.view_index].first.data;
  }

  View get_view(const Source& source) {
    if (is_encoded(source)) return decoded(source.file);
    return source.stage == kNone ? program_.views[source.view_index].frame(frame_)
                                 : find_result(source.stage).planes.view();
  }

  View get_second_operand(const PointOp& op) {
    if (op.destination != kNone) return program_.views[op.destination].frame(frame_);
    return op.other == kNone ? View{} : get_view(program_.others[op.other]);
  }

  void release(const Source& source) {
    if (source.stage != kNone && --find_result(source.stage).readers == 0) {
      results_.erase(results_.begin() + (&find_result(source.stage) - results_.data()));
    }
  }

  void run_stage(const Stage& stage, int index) {
    Statistics statistics;
    if (stage.needs_statistic) {
      const Planes& input = find_result(stage.input.stage).planes;
      const Record record = program_.ops[stage.first_op].record;
      const Op op = record.op();
      if (op == Op::kEqualizeTiles) {
        statistics.tile_equalizer.emplace(input,
                                          TileGrid::from_step(record.as<EqualizeTilesStep>(), stage.input.format));
      } else if (stage.input.format.dtype == DType::kUint16) {
        statistics.measure_uint16(input, op);
      } else if (input.is_float) {
        statistics.measure<float>(input, op);
      } else {
        statistics.measure<uint8_t>(input, op);
      }
    }

    Result result{index, stage.readers, {}, {}};
    Pass pass{stage, statistics, result};
    if (can_run_in_place(stage)) {
      Result& input = find_result(stage.input.stage);
      run_bands(pass, &input, [=](const Planes&) {});
    } else {
      fetch_and_run(pass);
    }

    release(stage.input);
    for (int op = stage.first_op; op != kNone; op = program_.ops[op].next) {
      if (program_.ops[op].other != kNone) release(program_.others[program_.ops[op].other]);
    }
    if (stage.destination == kNone) results_.push_back(std::move(result));
  }

  bool can_run_in_place(const Stage& stage) {
    if (stage.input.stage == kNone || stage.moves_pixels()) return false;
    const Result& input = find_result(stage.input.stage);
    return input.readers == 1 && input.planes.rect == stage.region;
  }

  struct Pass {
    const Stage& stage;
    const Statistics& statistics;
    Result& result;
  };

  void fetch_and_run(Pass pass) {
    const Stage& stage = pass.stage;
    if (reads_file_in_order(stage) && (decode_to_destination(stage) || decode_in_bands(pass))) return;
    const View source = get_view(stage.input);
    const auto run_with = [&](const auto& fetcher, int min_band_rows = Resampler::kRows) {
      run_bands(pass, nullptr, [&](const Planes& band) { fetcher.fetch(band); }, min_band_rows);
    };
    const View guide = stage.guide == kNone ? View{} : get_view(program_.others[stage.guide]);
    if (Transposer::supports(stage)) return run_with(Transposer(source, stage), Transposer::kBandRows);
    if (stage.warps()) return run_with(Warper(source, guide, stage));
    if (Blur::supports(stage)) return run_with(Blur(source, stage), 2 * Resampler::kRows);
    if (stage.filters_window()) return run_with(WindowFilter(source, stage), 2 * Resampler::kRows);
    if (stage.fetches(Op::kFlow)) {
      const FlowMap map = FlowMap::of(stage.fetch);
      if (map.scatters) return run_with(FlowScatterer(source, guide, stage));
      return map.is_axis_aligned ? run_with(FlowInterpolator(source, guide, stage))
                                 : run_with(FlowWarper(source, guide, stage));
    }

    const auto rows = AxisSampler::for_rows(stage), columns = AxisSampler::for_columns(stage);
    const Rect fetched = get_unfilled_region(stage);
    if (fetched.empty()) return run_bands(pass, nullptr, [](const Planes&) {});
    const auto run_on_part = [&](auto fetch) {
      run_bands(pass, nullptr, [&](const Planes& band) {
        if (!(band.rect & fetched).empty()) fetch(band.part(band.rect & fetched));
      });
    };
    if (!rows.copies() || !columns.copies()) {
      const Resampler resampler(source, rows, columns, fetched, taps_);
      return run_on_part([&](const Planes& part) { resampler.fetch(part); });
    }
    const Copier copier(source, fetched.columns, [&](int x) { return columns.get_input_index(x); });
    run_on_part([&](const Planes& part) { copier.copy(part, [&](int y) { return rows.get_input_index(y); }); });
  }

  // Whether the stage is the only reader of a file, and reads its stored rows from top to bottom.
  bool reads_file_in_order(const Stage& stage) const {
    if (!is_encoded(stage.input) || !stage.is_axis_aligned() || stage.is_padded()) return false;
    if (stage.fetches(Op::kConvolve)) return false;
    const File& file = program_.files[stage.input.file];
    return file.reader_count == 1 && file.orientation.code == 1 && stage.rows.step > 0 && !stage.rows.reversed;
  }

  // If the stage only crops its file into planes, decodes straight into them and returns true.
  bool decode_to_destination(const Stage& stage) {
    if (stage.fetch || stage.first_op != kNone || stage.destination == kNone || stage.columns.step < 0) return false;
    const File& file = program_.files[stage.input.file];
    View output = program_.views[stage.destination].frame(frame_);
    if (output.column_stride != 1) return false;
    output.rect = file.region;
    FileDecoder(file).decode_into(output);
    return true;
  }

  // If the stage filters a large region of its file, runs it while holding only each band's rows, and returns true.
  bool decode_in_bands(Pass pass) {
    const Stage& stage = pass.stage;
    const File& file = program_.files[stage.input.file];
    const Rect& read = file.region;
    const auto rows = AxisSampler::for_rows(stage), columns = AxisSampler::for_columns(stage);
    // The resampler would copy a source that is narrower than a vector.
    if (rows.copies() || read.columns.length < kVectorBytes ||
        read.rows.length * read.columns.length < kMinBandedPixels) {
      return false;
    }
    int max_row_count = 0;
    for (int top = stage.region.rows.start; top < stage.region.rows.end(); top += Resampler::kRows) {
      max_row_count =
          std::max(max_row_count, rows.get_input_range(Range{top, Resampler::kRows} & stage.region.rows).length);
    }
    FileDecoder decoder(file);
    Resampler resampler(decoder.create_window(max_row_count), rows, columns, stage.region, taps_);
    run_bands(pass, nullptr, [&](const Planes& band) {
      for (int top = band.rect.rows.start; top < band.rect.rows.end(); top += Resampler::kRows) {
        const Planes part = band.with_rows(Range{top, Resampler::kRows} & band.rect.rows);
        resampler.set_source(decoder.slide_window(rows.get_input_range(part.rect.rows)));
        resampler.fetch(part);
      }
    });
    decoder.finish();
    return true;
  }

  // The stage's region, less most of its constant padding. It starts a whole number of vectors further on.
  static Rect get_unfilled_region(const Stage& stage) {
    if (stage.pad_mode != PadMode::kConstant) return stage.region;
    const auto trimmed = [](Range all, Range shown, int multiple) {
      shown = shown & all;
      return shown.length ? Range::between(shown.start - (shown.start - all.start) % multiple, shown.end()) : Range{};
    };
    return {trimmed(stage.region.rows, stage.rows.unpadded_outputs(), Resampler::kRows),
            trimmed(stage.region.columns, stage.columns.unpadded_outputs(), Planes::kRowMultiple)};
  }

  // The output as planes without padding, if the stage only copies pixels and maps their values. That saves two passes.
  static Planes view_as_planes(const Stage& stage, const View& output) {
    const ptrdiff_t size = element_size(output.dtype), width = stage.region.columns.length;
    const bool is_supported = !stage.fetch && stage.works_in_place && !stage.uses_position && size != 2 &&
                              output.column_stride == size && output.row_stride == width * size &&
                              output.row_stride >= 2 * kAlignment;
    if (!is_supported) return {};
    return {output.data, size == 4, output.channels, output.rect, width, output.channel_stride / size};
  }

  // The bands lie in `reused`, whose pixels are then already fetched; or in the stage's result, if
  // that has their format; or else one after the other in the same small buffer.
  template <class Fetch>
  void run_bands(Pass pass, Result* reused, Fetch fetch, int min_band_rows = Resampler::kRows) {
    const auto& [stage, statistics, result] = pass;
    const Rect& region = stage.region;
    const Format& input = stage.input.format;
    const bool is_kept = stage.destination == kNone;
    const bool works_in_result = is_kept && stage.works_in_place;

    const ptrdiff_t row_bytes = ptrdiff_t(region.columns.length) * input.channels * (input.is_float() ? 4 : 1);
    const int rows = int(std::max<ptrdiff_t>(kBandBytes / row_bytes / min_band_rows, 1)) * min_band_rows;
    const int row_multiple = stage.fetch ? std::max(Resampler::kRows, kBlock) : 1;

    Scratch memory;
    Planes canvas;
    if (reused) {
      canvas = reused->planes;
      memory = std::move(reused->memory);
    } else {
      const Range held = works_in_result ? region.rows : Range{region.rows.start, rows} & region.rows;
      canvas =
          Planes::shaped(input.is_float(), input.channels, {held, region.columns}, row_multiple).allocated_in(memory);
    }
    if (works_in_result) {
      result.planes = canvas;
      result.memory = std::move(memory);
    } else if (is_kept) {
      result.planes =
          Planes::shaped(stage.format.is_float(), stage.format.channels, region).allocated_in(result.memory);
    }
    const View output = is_kept ? result.planes.view() : program_.views[stage.destination].frame(frame_);
    const Planes output_planes = is_kept || reused ? Planes{} : view_as_planes(stage, output);
    const Rect unpadded{stage.rows.unpadded_outputs(), stage.columns.unpadded_outputs()};
    if (affines_.size() < size_t(stage.max_channels)) affines_.resize(stage.max_channels);

    for (int top = region.rows.start; top < region.rows.end(); top += rows) {
      if (!reused && !works_in_result) canvas.rect.rows.start = top;
      // Kernels write up to a vector past a band, so the last one never lies in the output.
      const bool is_in_output = output_planes.data && top + rows < region.rows.end();
      const Planes planes = (is_in_output ? output_planes : canvas).with_rows(Range{top, rows} & region.rows);
      fetch(planes);
      Band band(planes, input.dtype, frame_, affines_.data());
      if (stage.fetch) band.round_uint16();
      if (stage.pad_mode == PadMode::kConstant && !stage.fills_last) band.fill_outside(unpadded, stage.pad);
      for (int index = stage.first_op; index != kNone; index = program_.ops[index].next) {
        const PointOp& op = program_.ops[index];
        band.apply(op.record, statistics, get_second_operand(op));
      }
      if (stage.fills_last) band.fill_outside(unpadded, stage.pad);
      if (!works_in_result && !is_in_output) band.write_to(output, streams_ && !is_kept);
    }
  }

  const Program& program_;
  bool streams_;
  int frame_ = 0;
  std::vector<Result> results_;
  std::vector<Decoded> decoded_;
  std::vector<Affine> affines_;
  Taps taps_[2];
};

void work(Queue& queue) {
  Executor executor(queue.program, queue.streams);
  while (const std::optional<Task> task = queue.take()) executor.run(*task);
  finish_streaming();
}

}  // namespace torchaug::cpu::TORCHAUG_ISA
