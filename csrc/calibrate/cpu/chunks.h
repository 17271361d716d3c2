// Reads examples in chunks that stay in the cache, so that each step is one simple loop.
#pragma once

#include "calibrate/maths.h"
#include "common/floats.h"
#include "common/streaming.h"

namespace embmods {
namespace {

constexpr int64_t kChunk = 256;
constexpr int kSearchWidth = 16;

// T is float, or double for float64 logits.
template <class T>
struct Chunk {
  int64_t first, count;
  alignas(kCacheLine) double z[kChunk];
  alignas(kCacheLine) T p[kChunk];
  int32_t segment[kChunk] = {};
  int32_t bin_id[kChunk];  // 0 for NaN, so that it can be looked up.

  void read_logits(const Examples& examples) {
    read_floats(examples.logits, first, count, z);
    for (int64_t i = 0; i < count && examples.shift != 0; ++i) z[i] += examples.shift;
    if (examples.round_to_logits) {
      with_float(examples.logits.dtype, [&](auto type) {
        for (int64_t i = 0; i < count; ++i) z[i] = rounded_as<decltype(type)>(z[i]);
      });
    }
  }

  bool has_one_value_each(const Examples& examples, int64_t next_value) const {
    return with_ints(examples.segment_lengths, [&](auto lengths) {
      int64_t others = 0;
      for (int64_t i = 0; i < count; ++i) others |= lengths[first + i] ^ 1;
      return others == 0 && in_range(next_value, examples.num_values - count + 1) &&
             count <= examples.num_values;
    });
  }

  // `next_value` is the position in segment_value that this chunk starts at, and moves past it.
  void read_segments(const Examples examples, int64_t& next_value) {
    if (!examples.has_segments || examples.num_values == 0) {
      return;
    }
    with_ints(examples.segment_value, [&](auto values) {
      if (!examples.segment_lengths.data || has_one_value_each(examples, next_value)) {
        const int64_t at = next_value;
        for (int64_t i = 0; i < count; ++i) segment[i] = examples.segment_of(values[at + i]);
        next_value += count;
        return;
      }
      with_ints(examples.segment_lengths, [&](auto lengths) {
        int64_t firsts[kChunk];
        uint64_t at = next_value;
#pragma GCC unroll 4
        for (int64_t i = 0; i < count; ++i) {
          firsts[i] = values[lesser<uint64_t>(at, examples.num_values - 1)];
          at += lengths[first + i];
        }
        for (int64_t i = 0; i < count; ++i) {
          segment[i] =
              examples.segment_of(firsts[i] | -static_cast<int64_t>(lengths[first + i] != 1));
        }
        next_value = at;
      });
    });
  }

  // The sigmoid of logit_at(i), in three loops: one long chain would stall the processor.
  template <class LogitAt>
  EMBMODS_SHARED void find_probabilities(LogitAt logit_at) {
    const Range<T> range = unforeseen(exponents<T>());
    for (int64_t i = 0; i < count; ++i) p[i] = range.clamp(-static_cast<T>(logit_at(i)));
    for (int64_t i = 0; i < count; ++i) p[i] = exponential(p[i]);
    for (int64_t i = 0; i < count; ++i) p[i] = probability_at(p[i]);
  }

  void find_probabilities() {
    find_probabilities([&](int64_t i) { return z[i]; });
  }

  void find_bin_ids(const Bins bins) {
    int64_t padded = count;
    for (; padded % kSearchWidth != 0; ++padded) z[padded] = p[padded] = 0;
    find_bins<kSearchWidth>(bins, padded, z, p, bin_id);
    for (int64_t i = 0; i < count; ++i) bin_id[i] += segment[i] * bins.count;
  }
};

// Calls body(chunk) on examples [begin, end), with their logits and segments read.
template <class T, class Body>
void for_chunks(const Examples& examples, int64_t begin, int64_t end, int64_t first_value,
                Body body) {
  Chunk<T> chunk;
  for (chunk.first = begin; chunk.first < end; chunk.first += kChunk) {
    chunk.count = lesser(kChunk, end - chunk.first);
    chunk.read_logits(examples);
    chunk.read_segments(examples, first_value);
    prefetch_values(examples.logits, chunk.first + kChunk, kChunk);
    prefetch_values(examples.segment_lengths, chunk.first + kChunk, kChunk);
    prefetch_values(examples.segment_value, first_value, kChunk);
    body(chunk);
  }
}

// How many segment values examples [begin, end) have, or -1 if one of their lengths is invalid.
inline int64_t count_values(const Examples examples, int64_t begin, int64_t end) {
  return with_ints(examples.segment_lengths, [&](auto lengths) {
    uint64_t sum = 0;
    int64_t bad = 0;
    for (int64_t i = begin; i < end; ++i) {
      bad |= !examples.valid_length(lengths[i]);
      sum += lengths[i];
    }
    return bad ? -1 : static_cast<int64_t>(sum);
  });
}

inline bool valid_boundaries(const Bins bins) {
  if (bins.rule != Bins::Rule::boundaries || bins.count == 1) return true;
  int64_t bad = !bins.valid_boundary(0);
  for (int64_t i = 1; i < bins.count - 1; ++i) bad |= !bins.valid_boundary(i);
  return !bad;
}

}  // namespace
}  // namespace embmods
