#include "cpu/run.h"

#include <stdexcept>

#include "cpu/planes.h"
#include "cpu/scratch.h"

namespace torchaug::cpu {
namespace {

constexpr int64_t kMaxCachedOutputBytes = 256 << 10;
// Waking a thread takes about as long as computing this many elements.
constexpr int64_t kMinValuesPerThread = 1 << 15;

// Minimum element count per row partition. Each partition recomputes its filter coefficients.
constexpr int64_t kMinValuesPerPartition = 1 << 18;

// A later stage would need the whole result, and each partition would decode a file again.
bool can_split(const Program& program, const Task& task) {
  const int stage = task.job->first_stage;
  return stage != kNone && stage == task.job->last_stage && program.stages[stage].input.file == kNone;
}

struct Isa {
  const char* name;
  void (*work)(Queue&);
};

std::vector<Isa> detect_isas() {
  std::vector<Isa> isas;
#if defined(TORCHAUG_EMULATE_AVX512)
  isas.push_back({"avx512", avx512::work});
#elif defined(__x86_64__)
  __builtin_cpu_init();
  // Every CPU with these also has F16C, BMI1 and MOVBE.
  const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    isas.push_back({"avx512", avx512::work});
  }
  if (has_avx2) isas.push_back({"avx2", avx2::work});
  if (__builtin_cpu_supports("sse4.2")) isas.push_back({"baseline", baseline::work});
#else
  isas.push_back({"baseline", baseline::work});
#endif
  return isas;
}

const std::vector<Isa> kSupportedIsas = detect_isas();

}  // namespace

std::vector<std::string> list_supported_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : kSupportedIsas) names.emplace_back(isa.name);
  return names;
}

Queue::Queue(const Program& program, int64_t output_bytes, const std::string& isa)
    : program(program), streams(output_bytes > kMaxCachedOutputBytes) {
  const auto found = std::ranges::find(kSupportedIsas, isa, &Isa::name);
  if (found == kSupportedIsas.end()) {
    std::string names;
    for (const Isa& each : kSupportedIsas) names.append(names.empty() ? "" : ", ").append(each.name);
    throw std::invalid_argument("isa must be one of " + names + " on this CPU, got '" + isa + "'");
  }
  kernels_ = found->work;
  tasks_.reserve(program.jobs.size());
  for (const Job& job : program.jobs) {
    for (int frame = 0; frame < job.frames; ++frame) tasks_.push_back({&job, frame});
  }
}

int64_t Queue::count_useful_threads() const {
  int64_t values = int64_t(program.files.size()) * kMinValuesPerThread;
  for (const Stage& stage : program.stages) {
    values +=
        int64_t(stage.region.rows.length) * stage.region.columns.length * stage.format.channels * stage.format.frames;
  }
  if (tasks_.size() == 1 && !can_split(program, tasks_[0])) return 1;
  return std::max<int64_t>(values / (tasks_.size() == 1 ? kMinValuesPerPartition : kMinValuesPerThread), 1);
}

void Queue::partition_for_threads(int64_t threads) {
  is_shared_ = true;
  const int64_t partition_count = threads / int64_t(tasks_.size());
  for (size_t index = 0, count = tasks_.size(); partition_count > 1 && index < count; ++index) {
    if (!can_split(program, tasks_[index])) continue;
    const Task unsplit_task = tasks_[index];
    const Range rows = program.stages[unsplit_task.job->first_stage].region.rows;
    const int row_count = round_up(int((rows.length + partition_count - 1) / partition_count), 32);
    tasks_[index].rows = Range{rows.start, row_count} & rows;
    for (int top = rows.start + row_count; top < rows.end(); top += row_count)
      tasks_.push_back({unsplit_task.job, unsplit_task.frame, Range{top, row_count} & rows});
  }
}

std::optional<Task> Queue::take() {
  // A locked instruction waits for the previous frame's non-temporal stores, so one thread does without it.
  const size_t index = is_shared_ ? next_.fetch_add(1, std::memory_order_relaxed) : next_unshared_++;
  if (index >= tasks_.size() || has_failed_.load(std::memory_order_relaxed)) return std::nullopt;
  return tasks_[index];
}

void Queue::work() noexcept {
  try {
    kernels_(*this);
  } catch (...) {
    if (!has_failed_.exchange(true)) error_ = std::current_exception();
  }
  Scratch::trim();
}

void Queue::finish() const {
  if (error_) std::rethrow_exception(error_);
}

}  // namespace torchaug::cpu
