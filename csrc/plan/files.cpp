#include "plan/files.h"

#include "plan/program.h"
#include "plan/validate.h"

namespace torchaug {
namespace {

// Beyond this, the decoder's own filter changes a resized image by less than a level on average.
constexpr int kMinRemainingShrink = 3;

int get_max_reduction(const Stage& stage) {
  if (!stage.fetches(Op::kResize)) return 1;
  const auto resize = stage.fetch.as<ResizeStep>();
  const auto filter = to_enum<Filter>(resize.filter);
  if (filter <= Filter::kNearestExact || (filter <= Filter::kBicubic && !resize.antialias)) return 1;
  const int shrink = std::min(stage.rows.source.length / stage.rows.filtered_length,
                              stage.columns.source.length / stage.columns.filtered_length);
  int reduction = 8;
  while (reduction > 1 && reduction * kMinRemainingShrink > shrink) reduction /= 2;
  return reduction;
}

// Calls `visit(file, stage, is_input)` wherever a stage reads a file.
template <class Visit>
void for_each_reader(Program& program, Visit visit) {
  for (Stage& stage : program.stages) {
    if (stage.region.empty()) continue;
    if (File* file = program.find_file(stage.input)) visit(*file, stage, true);
    for (int op = stage.first_op; op != kNone; op = program.ops[op].next) {
      if (program.ops[op].other == kNone) continue;
      if (File* file = program.find_file(program.others[program.ops[op].other])) visit(*file, stage, false);
    }
  }
}

void reduce_input(Stage& stage, const File& file) {
  // The decoder's last block is partial, and a mirrored axis starts with it.
  const auto phase = [&](int length, bool is_mirrored) {
    return is_mirrored ? file.reduced(length) * file.reduction - length : 0;
  };
  stage.rows.reduce(file.reduction, phase(file.height, file.orientation.mirrors_rows()));
  stage.columns.reduce(file.reduction, phase(file.width, file.orientation.mirrors_columns()));
  stage.input.format.height = file.reduced(file.height);
  stage.input.format.width = file.reduced(file.width);
}

}  // namespace

void plan_files(Program& program) {
  for_each_reader(program, [](File& file, const Stage& stage, bool is_input) {
    if (file.may_reduce) file.reduction = std::min(file.reduction, is_input ? get_max_reduction(stage) : 1);
  });
  for_each_reader(program, [](File& file, Stage& stage, bool is_input) {
    if (file.may_reduce && file.reduction > 1) reduce_input(stage, file);
    file.region = file.region | (is_input ? get_input_region(stage) : stage.region);
    ++file.reader_count;
  });
  for (const File& file : program.files) {
    View& pixels = program.views[file.view_index].first;
    if (!pixels.data || file.region.empty()) continue;
    if (pixels.rect == Rect{{0, file.reduced(file.height)}, {0, file.reduced(file.width)}}) continue;
    if (pixels.rect != Rect{{0, file.region.rows.length}, {0, file.region.columns.length}}) {
      throw Error(ErrorCode::kInvalidPlan, join_text("decode needs the whole image or the ", file.region.rows.length,
                                                     "x", file.region.columns.length, " pixels that are read, got ",
                                                     pixels.rect.rows.length, "x", pixels.rect.columns.length));
    }
    pixels.rect = file.region;
  }
}

}  // namespace torchaug
