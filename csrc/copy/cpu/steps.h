// The inner loops of the copy engine. A step writes a few rows of one segment, and is compiled for
// that kind of segment, so that narrow ones cost little.
#pragma once

#include <array>
#include <bit>

#include "common/floats.h"
#include "common/streaming.h"
#include "copy/plan.h"

namespace embmods {
namespace {

// Writes `rows` rows from row `first` on, starting at `to`. Returns false if an index is out of
// range.
using Step = bool (*)(const Segment& segment, const Term* terms, char* to, int64_t first,
                      int64_t rows);

// Of a large table's rows, this much is fetched ahead. The processor goes on from there.
constexpr int64_t kFetchedRowBytes = 256;

// Calls body(to, source row) for each row of a tile.
template <bool indexed, class Body>
EMBMODS_SHARED bool for_rows(const Segment& segment, const Term* terms, char* to, int64_t first,
                             int64_t rows, Body body) {
  const int64_t stride = segment.row_stride, end = first + rows;
  if constexpr (indexed) {
    const Ints index = segment.index;
    const int64_t limit = segment.index_limit, last = segment.rows - 1;
    const uint64_t table_stride = segment.num_terms ? terms->row_stride : 0;
    const bool prefetch = segment.fetches_rows;
    const int64_t fetched =
        prefetch ? lesser<int64_t>(segment.width * size_of(terms->dtype), kFetchedRowBytes) : 0;
    const int64_t rows_ahead = fetched <= kCacheLine ? 48 : 16;
    for (int64_t r = first; r < end; ++r, to += stride) {
      const int64_t row = index[r];
      if (!in_range(row, limit)) return false;
      if (prefetch) {
        const uint64_t later = index[lesser(r + rows_ahead, last)];
        prefetch_run(reinterpret_cast<uintptr_t>(terms->data) + later * table_stride, fetched);
      }
      body(to, row);
    }
  } else {
#pragma GCC unroll 4
    for (int64_t r = first; r < end; ++r, to += stride) body(to, r);
  }
  return true;
}

// Ways to move a run of bytes.
template <int64_t size>
struct Exactly {
  static EMBMODS_SHARED void run(char* to, const char* from, int64_t) { move<size>(to, from); }
};

template <int64_t size>
struct UnderTwice {
  static EMBMODS_SHARED void run(char* to, const char* from, int64_t bytes) {
    move<size>(to, from);
    move<size>(to + bytes - size, from + bytes - size);
  }
};

struct Lines {
  static EMBMODS_SHARED void run(char* to, const char* from, int64_t bytes) {
    const int64_t last = bytes - kCacheLine;
    for (int64_t at = 0; at < last; at += kCacheLine) move<kCacheLine>(to + at, from + at);
    move<kCacheLine>(to + last, from + last);
  }
};

struct Streamed {
  static EMBMODS_SHARED void run(char* to, const char* from, int64_t bytes) {
    stream_run(to, from, bytes);
  }
};

struct Zeros {
  static EMBMODS_SHARED void run(char* to, const char*, int64_t bytes) {
    if (bytes > 0) memset(to, 0, bytes);
  }
};

alignas(kCacheLine) constexpr char kZeros[1024] = {};

template <class Move, bool indexed>
bool move_step(const Segment& segment, const Term* terms, char* to, int64_t first, int64_t rows) {
  const char* const from = segment.num_terms ? terms->data : kZeros;
  const int64_t stride = segment.num_terms ? terms->row_stride : 0, bytes = segment.width;
  return for_rows<indexed>(segment, terms, to, first, rows, [=](char* run, int64_t row) {
    Move::run(run, from + row * stride, bytes);
  });
}

template <bool indexed>
Step move_step_for(const Segment& segment) {
  static constexpr auto kShort = []<int... n>(std::integer_sequence<int, n...>) {
    return std::array{std::array<Step, 2>{move_step<UnderTwice<1 << n>, indexed>,
                                          move_step<Exactly<1 << n>, indexed>}...};
  }(std::make_integer_sequence<int, 8>());
  const uint64_t bytes = segment.width;
  if (segment.num_terms == 0 && bytes - 1 >= sizeof kZeros) return move_step<Zeros, indexed>;
  const size_t log = std::bit_width(bytes) - 1;
  return log < kShort.size() ? kShort[log][std::has_single_bit(bytes)] : move_step<Lines, indexed>;
}

// For terms of one dtype. A single term is a cast.
template <class To, class From, class Total, int64_t lanes>
bool sum_step(const Segment& segment, const Term* terms, char* to, int64_t first, int64_t rows) {
  const int64_t width = segment.width;
  const auto at = [](const Term& term, int64_t row, int64_t i) {
    return load_as<Total, From, lanes>(term.data + row * term.row_stride + i * sizeof(From));
  };
  const auto write = [&](auto values_at) {
    const auto body = [=](char* run, int64_t row) {
      store_run<To, Total, lanes>(run, width, [&](int64_t i) { return values_at(row, i); });
    };
    return segment.index.data ? for_rows<true>(segment, terms, to, first, rows, body)
                              : for_rows<false>(segment, terms, to, first, rows, body);
  };
  if (segment.num_terms == 1) {
    return write([=, term = terms[0]](int64_t row, int64_t i) { return at(term, row, i); });
  }
  return write([=, a = terms[0], b = terms[1], count = segment.num_terms](int64_t row, int64_t i) {
    auto totals = at(a, row, i) + at(b, row, i);
    for (int32_t t = 2; t < count; ++t) totals += at(terms[t], row, i);
    return totals;
  });
}

// For terms of different dtypes, which are rare.
template <class To, class Total>
bool mixed_sum_step(const Segment& segment, const Term* terms, char* to, int64_t first,
                    int64_t rows) {
  return for_rows<false>(segment, terms, to, first, rows, [&](char* run, int64_t row) {
    store_run<To, Total, 1>(run, segment.width, [&](int64_t i) {
      Total total = -Total{0};  // Unlike zero, it leaves every first term as it is.
      for (const Term* term = terms; term != terms + segment.num_terms; ++term) {
        total += static_cast<Total>(Floats{term->data + row * term->row_stride, 1, term->dtype}[i]);
      }
      return total;
    });
  });
}

inline Step sum_step_for(const Segment& segment, const Term* terms) {
  bool mixed = false;
  for (int32_t t = 1; t < segment.num_terms; ++t) mixed |= terms[t].dtype != terms[0].dtype;
  return with_float(segment.dtype, [&]<class To>(To) -> Step {
    if (mixed)
      return segment.sums_in_double ? mixed_sum_step<To, double> : mixed_sum_step<To, float>;
    return with_float(terms[0].dtype, [&]<class From>(From) -> Step {
      using Total = decltype(Sum<To>() + Sum<From>());
      if constexpr (sizeof(Total) == 8 && !std::is_same_v<To, From>) {
        return sum_step<To, From, Total, 1>;
      } else {
        return with_lanes<Total>(segment.width, [](auto lanes) -> Step {
          return sum_step<To, From, Total, decltype(lanes)::value>;
        });
      }
    });
  });
}

// The step for one block of a segment.
EMBMODS_SHARED Step block_step_for(const Segment& segment, const Term* terms) {
  if (segment.dtype != Dtype::byte) return sum_step_for(segment, terms);
  return segment.index.data ? move_step_for<true>(segment) : move_step_for<false>(segment);
}

// Runs a segment of several blocks as segments of one: along its rows, or along its blocks where
// the sources lie closer that way.
inline bool blocks_step(const Segment& segment, const Term* terms, char* to, int64_t first,
                        int64_t rows) {
  const bool indexed = segment.index.data;
  const bool transposed =
      segment.num_terms > 0 && !indexed && terms->block_stride > terms->row_stride;
  const bool along_rows = segment.blocks < 8 || transposed;
  Segment part = segment;
  Term parts[kMaxTerms];
  if (!along_rows) {
    part.index = {};
    part.row_stride = segment.block_stride;
  }
  const Step step = block_step_for(part, terms);
  for (int64_t n = 0; n < (along_rows ? segment.blocks : rows); ++n) {
    const int64_t row = along_rows ? 0 : indexed ? segment.index[first + n] : first + n;
    if (indexed && !along_rows && !in_range(row, segment.index_limit)) return false;
    for (int32_t t = 0; t < segment.num_terms; ++t) {
      const Term& term = terms[t];
      parts[t] = along_rows
                     ? Term{term.data + n * term.block_stride, term.row_stride, 0, term.dtype}
                     : Term{term.data + row * term.row_stride, term.block_stride, 0, term.dtype};
    }
    const bool ok = along_rows ? step(part, parts, to + n * segment.block_stride, first, rows)
                               : step(part, parts, to + n * segment.row_stride, 0, segment.blocks);
    if (!ok) return false;
  }
  return true;
}

inline Step streaming_step_for(const Segment& segment) {
  return segment.index.data ? move_step<Streamed, true> : move_step<Streamed, false>;
}

EMBMODS_SHARED Step step_for(const Segment& segment, const Term* terms) {
  return segment.blocks > 1 ? blocks_step : block_step_for(segment, terms);
}

}  // namespace
}  // namespace embmods
