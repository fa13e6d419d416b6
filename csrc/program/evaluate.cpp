// A register is a column with one lane for each of up to 64 samples, and a scope is a bit mask of lanes. Every
// instruction rounds once, so the compiler has nothing to contract and the results equal Python's bit for bit.
#include "program/evaluate.h"

#include <bit>
#include <cmath>
#include <new>
#include <vector>

#include "program/decode.h"

namespace torchaug::program {
namespace {

using LaneMask = uint64_t;
constexpr int64_t kMaxLanes = 64;

// SplitMix64's finalizer without its last shift, as in torchaug_ext/_ir/hashing.py.
uint64_t hash_bits(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  return (bits ^ bits >> 27) * 0x94D049BB133111EB;
}

uint64_t split_key(uint64_t key, int64_t sample) { return hash_bits(key + uint64_t(sample + 1) * 0xD1342543DE82EF95); }

bool fits_integer(double value) { return std::abs(value) < double(kMaxInteger); }

// Requires fits_integer(value). Unlike std::nearbyint, it vectorizes without SSE4.1.
double round_to_even(double value) { return (value + 0x1.8p52) - 0x1.8p52; }

double round_down(double value) {
  const double nearest = round_to_even(value);
  return nearest - (nearest > value ? 1.0 : 0.0);
}

double compute_modulo(double dividend, double divisor) {
  const double remainder = std::fmod(dividend, divisor);
  return remainder != 0 && (remainder < 0) != (divisor < 0) ? remainder + divisor : remainder;
}

struct Storage {
  std::vector<double> registers;
  std::vector<LaneMask> scopes;
};

// kIsSingle removes the loops over lanes for one sample.
template <bool kIsSingle>
class Evaluator {
 public:
  Evaluator(const Sections& program, int64_t sample_count, bool is_broadcast, double* buffer, Storage& storage)
      : program_(program),
        sample_count_(sample_count),
        register_count_(program.register_count()),
        stride_(std::min(sample_count, kMaxLanes)),
        is_broadcast_(is_broadcast),
        plan_(buffer),
        keys_(plan_ + program.header.max_plan_length * sample_count),
        results_(keys_ + (1 + program.header.input_count) * sample_count) {
    storage.registers.resize(std::max<size_t>(storage.registers.size(), program.register_count() * stride_));
    storage.scopes.resize(program.header.scope_count);
    registers_ = storage.registers.data();
    scopes_ = storage.scopes;
  }

  int64_t run() {
    for (int64_t index = 0; index < program_.header.constant_count; ++index) {
      std::fill_n(get_column(index), get_stride(), std::bit_cast<double>(program_.constants[index]));
    }
    double* plan_end = plan_;
    for (first_sample_ = 0; first_sample_ < sample_count_; first_sample_ += get_stride()) {
      load_inputs();
      if (!run_instructions()) return int64_t(Status::kMalformedProgram);
      if (has_failed_) return int64_t(Status::kCheckFailed);
      for (int64_t index = 0; index < program_.header.result_count; ++index) {
        std::copy_n(get_column(program_.results[index]), lane_count_, results_ + index * sample_count_ + first_sample_);
      }
      for (int lane = 0; lane < lane_count_; ++lane) plan_end = write_records(lane, plan_end);
    }
    return plan_end - plan_;
  }

 private:
  int64_t get_stride() const { return kIsSingle ? 1 : stride_; }
  double* get_column(int64_t index) const { return registers_ + index * get_stride(); }

  void load_inputs() {
    lane_count_ = kIsSingle ? 1 : int(std::min(stride_, sample_count_ - first_sample_));
    std::ranges::fill(scopes_, 0);
    scopes_[0] = ~LaneMask(0) >> (kMaxLanes - lane_count_);
    if (is_broadcast_) {
      uint64_t key;
      std::memcpy(&key, keys_, sizeof key);
      for (int lane = 0; lane < lane_count_; ++lane) lane_keys_[lane] = split_key(key, first_sample_ + lane);
    } else {
      std::memcpy(lane_keys_, keys_ + first_sample_, lane_count_ * sizeof(uint64_t));
    }
    for (int64_t index = 0; index < program_.header.input_count; ++index) {
      double* const column = get_column(program_.header.constant_count + index);
      if (is_broadcast_) {
        std::fill_n(column, lane_count_, keys_[1 + index]);
      } else {
        std::copy_n(keys_ + (1 + index) * sample_count_ + first_sample_, lane_count_, column);
      }
    }
    double* const sample_indices = get_column(program_.sample_index_register());
    for (int lane = 0; lane < lane_count_; ++lane) sample_indices[lane] = double(first_sample_ + lane);
  }

  double* write_records(int lane, double* output) const {
    const double* const values = registers_ + lane;
    const int64_t stride = get_stride();
    const int64_t* const end = program_.records.data() + program_.records.size();
    for (const int64_t* record = program_.records.data(); record != end; record += 2 + record[1]) {
      if (!(scopes_[record[0]] >> lane & 1)) continue;
      const int64_t length = record[1];
      for (int64_t field = 0; field < length; ++field) output[field] = values[record[2 + field] * stride];
      output += length;
    }
    return output;
  }

  // Returns false for a malformed instruction.
  [[gnu::flatten]] bool run_instructions() {
    for (int64_t index = 0; index < program_.header.instruction_count;) {
      const Instruction instruction = program_.get_instruction(index);
      if (!is_index(instruction.scope, scopes_.size()) || !is_index(instruction.opcode, kOpcodeCount)) return false;
      active_lanes_ = scopes_[instruction.scope];
      if (active_lanes_) {
        destination_ = instruction.destination;
        if (!is_index(destination_, register_count_) || !run_instruction(instruction)) return false;
        ++index;
      } else {
        if (instruction.skip_to <= index) return false;
        index = instruction.skip_to;
      }
    }
    return true;
  }

  template <class Function>
  void for_each_lane(LaneMask lanes, Function function) const {
    if constexpr (kIsSingle) {
      if (lanes) function(0);
    } else if (lanes == scopes_[0]) {
      for (int lane = 0, count = lane_count_; lane < count; ++lane) function(lane);
    } else {
      for (; lanes; lanes &= lanes - 1) function(std::countr_zero(lanes));
    }
  }

  bool is_operand(int64_t index) const { return is_index(index, register_count_) && index != destination_; }

  // Stores function(operands...) in the destination. Returns false if an operand is no other register.
  template <class Function, class... Index>
  bool map(Function function, Index... operands) {
    if (!(is_operand(operands) && ...)) return false;
    [&](double* __restrict output, const auto*... columns) {
      for_each_lane(active_lanes_, [=](int lane) { output[lane] = function(columns[lane]...); });
    }(get_column(destination_), get_column(operands)...);
    return true;
  }

  // Fails the evaluation unless `predicate` holds for the register's active lanes. Returns true, for chaining.
  template <class Predicate>
  bool require(int64_t index, Predicate predicate) {
    const double* const column = get_column(index);
    uint64_t violations = 0;  // a union of bit patterns, which vectorizes without SSE4.1
    for_each_lane(active_lanes_,
                  [&](int lane) { violations |= std::bit_cast<uint64_t>(predicate(column[lane]) ? 0.0 : 1.0); });
    has_failed_ |= violations != 0;
    return true;
  }

  template <class Function, class... Index>
  bool map_to_finite(Function function, Index... operands) {
    return map(function, operands...) && require(destination_, [](double value) { return std::isfinite(value); });
  }

  template <class Function>
  bool map_to_integer(Function function, int64_t operand) {
    return map(function, operand) && require(operand, [](double value) { return fits_integer(value); });
  }

  template <class Function>
  bool map_bits(Function function, int64_t a, int64_t b) {
    const auto apply = [=](double x, double y) {
      return fits_integer(x) && fits_integer(y) ? double(function(int64_t(x), int64_t(y))) : double(NAN);
    };
    return map_to_finite(apply, a, b);
  }

  bool look_up(int64_t index_register, int64_t offset, int64_t length) {
    const int64_t table_length = program_.header.table_length;
    if (!is_index(offset, table_length) || !is_index(length, table_length - offset + 1)) return false;
    const int64_t* const table = &program_.tables[offset];
    const auto get_entry = [=](double index) {
      return index >= 0 && index < double(length) ? std::bit_cast<double>(table[int64_t(index)]) : double(NAN);
    };
    return map_to_finite(get_entry, index_register);
  }

  bool draw_uniform(uint64_t offset) {
    double* const output = get_column(destination_);
    for_each_lane(active_lanes_, [&](int lane) {
      output[lane] = double(int64_t(hash_bits(lane_keys_[lane] + offset) >> 11)) * 0x1p-53;
    });
    return true;
  }

  bool define_scope(int64_t condition, int64_t scope) {
    if (!is_operand(condition) || !is_index(scope, scopes_.size()) || scope == 0) return false;
    const double* const column = get_column(condition);
    LaneMask lanes = 0;
    for_each_lane(active_lanes_, [&](int lane) { lanes |= LaneMask(column[lane] != 0) << lane; });
    scopes_[scope] = lanes;
    return true;
  }

  bool merge(int64_t inside, int64_t outside, int64_t scope) {
    constexpr auto copy = [](double value) { return value; };
    if (!is_index(scope, scopes_.size()) || !map(copy, outside)) return false;
    active_lanes_ &= scopes_[scope];
    return map(copy, inside);
  }

  bool run_instruction(const Instruction& instruction) {
    const int64_t a = instruction.a, b = instruction.b, c = instruction.c;
    switch (Opcode(instruction.opcode)) {
      case Opcode::kAdd:
        return map([](double x, double y) { return x + y; }, a, b);
      case Opcode::kSubtract:
        return map([](double x, double y) { return x - y; }, a, b);
      case Opcode::kMultiply:
        return map([](double x, double y) { return x * y; }, a, b);
      case Opcode::kDivide:
        return map([](double x, double y) { return x / y; }, a, b) && require(b, [](double y) { return y != 0; });
      case Opcode::kModulo:
        return map_to_finite(compute_modulo, a, b);
      case Opcode::kPower:
        return map_to_finite([](double x, double y) { return std::pow(x, y); }, a, b);
      case Opcode::kMinimum:
        return map([](double x, double y) { return y < x ? y : x; }, a, b);
      case Opcode::kMaximum:
        return map([](double x, double y) { return y > x ? y : x; }, a, b);
      case Opcode::kLess:
        return map([](double x, double y) { return x < y ? 1.0 : 0.0; }, a, b);
      case Opcode::kLessEqual:
        return map([](double x, double y) { return x <= y ? 1.0 : 0.0; }, a, b);
      case Opcode::kEqual:
        return map([](double x, double y) { return x == y ? 1.0 : 0.0; }, a, b);
      case Opcode::kNotEqual:
        return map([](double x, double y) { return x != y ? 1.0 : 0.0; }, a, b);
      case Opcode::kBitAnd:
        return map_bits([](int64_t x, int64_t y) { return x & y; }, a, b);
      case Opcode::kBitOr:
        return map_bits([](int64_t x, int64_t y) { return x | y; }, a, b);
      case Opcode::kBitXor:
        return map_bits([](int64_t x, int64_t y) { return x ^ y; }, a, b);
      case Opcode::kAbsolute:
        return map([](double x) { return std::abs(x); }, a);
      case Opcode::kRound:
        return map_to_integer([](double x) { return round_to_even(x); }, a);
      case Opcode::kFloor:
        return map_to_integer([](double x) { return round_down(x); }, a);
      case Opcode::kTruncate:
        return map_to_integer([](double x) { return std::copysign(round_down(std::abs(x)), x) + 0.0; }, a);
      case Opcode::kSqrt:
        return map_to_finite([](double x) { return std::sqrt(x); }, a);
      case Opcode::kExp:
        return map_to_finite([](double x) { return std::exp(x); }, a);
      case Opcode::kLog:
        return map_to_finite([](double x) { return std::log(x); }, a);
      case Opcode::kSin:
        return map_to_finite([](double x) { return std::sin(x); }, a);
      case Opcode::kCos:
        return map_to_finite([](double x) { return std::cos(x); }, a);
      case Opcode::kTan:
        return map_to_finite([](double x) { return std::tan(x); }, a);
      case Opcode::kSelect:
        return map([](double condition, double x, double y) { return condition != 0 ? x : y; }, a, b, c);
      case Opcode::kLookup:
        return look_up(a, b, c);
      case Opcode::kUniform:
        return draw_uniform(uint64_t(a));
      case Opcode::kScope:
        return define_scope(a, b);
      case Opcode::kMerge:
        return merge(a, b, c);
      case Opcode::kCheck:
        return is_operand(a) && require(a, [](double x) { return x == 0; });
    }
    return false;
  }

  const Sections& program_;
  const int64_t sample_count_, register_count_, stride_;
  const bool is_broadcast_;
  double* const plan_;
  double* const keys_;
  double* const results_;
  double* registers_;
  std::span<LaneMask> scopes_;
  int64_t first_sample_ = 0, destination_ = 0;
  int lane_count_ = 0;
  LaneMask active_lanes_ = 0;
  uint64_t lane_keys_[kIsSingle ? 1 : kMaxLanes];
  bool has_failed_ = false;
};

}  // namespace
}  // namespace torchaug::program

int64_t torchaug_evaluate(const int64_t* code, int64_t code_length, int64_t sample_count, bool is_broadcast,
                          double* buffer, int64_t buffer_length) noexcept {
  using namespace torchaug::program;
  const auto sections = decode_sections({code, size_t(std::max<int64_t>(code_length, 0))});
  if (!sections) return int64_t(Status::kMalformedProgram);
  const ProgramHeader& header = sections->header;
  const int64_t sample_length = header.max_plan_length + 1 + header.input_count + header.result_count;
  if (sample_count < 1 || sample_count > buffer_length / sample_length) return int64_t(Status::kBufferTooSmall);
  try {
    thread_local Storage storage;
    return sample_count == 1 ? Evaluator<true>(*sections, sample_count, is_broadcast, buffer, storage).run()
                             : Evaluator<false>(*sections, sample_count, is_broadcast, buffer, storage).run();
  } catch (const std::bad_alloc&) {
    return int64_t(Status::kOutOfMemory);
  }
}
