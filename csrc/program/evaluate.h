// Evaluates a traced program to the records of a plan. torchaug_ext/_ir/instructions.py defines the encoding.
#pragma once

#include <cstdint>

// `buffer` has four consecutive parts, each with `sample_count` times the stated length: the plan (max_plan_length),
// the samples' uint64 keys (1), the inputs (input_count) and the results (result_count). Each input and each result
// is a column of `sample_count` values. The plan is written sample by sample.
//
// With `is_broadcast`, the keys and the inputs are replaced by one key, from which those of the samples are split, and
// one value for each input, which all samples share.
//
// Returns the plan's length, or a negative torchaug::program::Status. No contents of `code` cause an access outside the
// arrays.
extern "C" __attribute__((visibility("default"))) int64_t torchaug_evaluate(const int64_t* code, int64_t code_length,
                                                                            int64_t sample_count, bool is_broadcast,
                                                                            double* buffer,
                                                                            int64_t buffer_length) noexcept;
