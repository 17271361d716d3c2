// The unit of work of the CUDA copy engine: a pack of up to 16 aligned bytes, in several rows.
#pragma once

#include "common/cuda.h"

namespace embmods {
namespace {

constexpr int64_t kPackBytes = 16;

// The largest power of two, up to `most`, that divides all the addresses and sizes in `bits`.
EMBMODS_SHARED int64_t alignment(int64_t bits, int64_t most) {
  const uint64_t all = bits | most;
  return static_cast<int64_t>(all & (~all + 1));
}

EMBMODS_SHARED int64_t address(const char* pointer) {
  return reinterpret_cast<intptr_t>(pointer);
}

template <class T, int count>
struct alignas(sizeof(T) * count < kPackBytes ? sizeof(T) * count : kPackBytes) Pack {
  T items[count];
};

// The rows that one thread takes. Neighbouring threads take neighbouring packs of the same rows.
struct Rows {
  int64_t first, step, end;
};

// How many threads share each column of packs. A thread finds its column once, so it should take
// several rows, but beyond `least_rows` not before the device is full.
inline int64_t threads_per_column(int64_t rows, int64_t columns, int64_t pack_bytes,
                                  int64_t least_rows) {
  const double to_fill = static_cast<double>(rows) * columns / kThreadsToFill;
  const int64_t most_rows = lesser<int64_t>(256 / pack_bytes, 64);
  return divide_up(rows, greater<int64_t>(lesser<double>(to_fill, most_rows), least_rows));
}

// Which source row each row reads: the one that the index names, or its own.
struct RowMap {
  Ints index;
  int64_t limit = 0;

  EMBMODS_DEVICE int64_t at(int64_t row) const { return index.data ? index[row] : row; }
  EMBMODS_DEVICE int64_t checked(int64_t source) const {
    assert((!index.data || in_range(source, limit)) && "embmods: an index is out of range");
    return source;
  }
  EMBMODS_DEVICE int64_t checked_at(int64_t row) const { return checked(at(row)); }
};

template <class Word>
EMBMODS_DEVICE void move_words(char* to, int64_t to_stride, const char* from, int64_t from_stride,
                               Rows rows, RowMap map) {
  constexpr int kInFlight = 4;  // All are loaded before the first is stored.
  for (int64_t first = rows.first; first < rows.end; first += kInFlight * rows.step) {
    Word words[kInFlight] = {};
    int64_t sources[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t row = first + i * rows.step;
      sources[i] = map.at(row < rows.end ? row : first);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) map.checked(sources[i]);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (from && first + i * rows.step < rows.end) {
        words[i] = *reinterpret_cast<const Word*>(from + sources[i] * from_stride);
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t row = first + i * rows.step;
      if (row < rows.end) *reinterpret_cast<Word*>(to + row * to_stride) = words[i];
    }
  }
}

// Copies `bytes` from row map.at(r) to each row r, or writes zeros where `from` is null.
template <class... Args>
EMBMODS_DEVICE void move_packs(int64_t bytes, Args... args) {
  if (bytes == 16) return move_words<uint4>(args...);
  if (bytes == 8) return move_words<uint64_t>(args...);
  if (bytes == 4) return move_words<uint32_t>(args...);
  if (bytes == 2) return move_words<uint16_t>(args...);
  move_words<uint8_t>(args...);
}

// A pack of numbers, kept in the type that they are summed in.
template <class T, int count>
struct Totals {
  using Total = T;
  static constexpr int lanes = count;

  // Starts from minus zero, which unlike zero leaves every first term as it is.
  EMBMODS_DEVICE Totals() {
#pragma unroll
    for (int i = 0; i < lanes; ++i) values[i] = -Total{0};
  }

  EMBMODS_DEVICE void clear() {
#pragma unroll
    for (int i = 0; i < lanes; ++i) values[i] = 0;
  }

  template <class From>
  EMBMODS_DEVICE void add(const char* from) {
    const auto pack = *reinterpret_cast<const Pack<From, lanes>*>(from);
#pragma unroll
    for (int i = 0; i < lanes; ++i) values[i] += convert<Total>(pack.items[i]);
  }

  template <class To>
  EMBMODS_DEVICE void store(char* to) const {
    Pack<To, lanes> pack;
#pragma unroll
    for (int i = 0; i < lanes; ++i) pack.items[i] = convert<To>(values[i]);
    *reinterpret_cast<Pack<To, lanes>*>(to) = pack;
  }

  Total values[lanes];
};

// Calls `body` with a value of one of the types that are summed in Total.
template <class Total, class Body>
EMBMODS_DEVICE void with_summand(Dtype dtype, Body body) {
  with_float(dtype, [&](auto type) {
    if constexpr (sizeof(type) <= sizeof(Total)) body(type);
  });
}

// Calls `body` with empty totals of `lanes` numbers: up to 8 floats or 2 doubles.
template <class Body>
EMBMODS_DEVICE void with_totals(int64_t lanes, bool in_double, Body body) {
  if (in_double) return lanes == 2 ? body(Totals<double, 2>()) : body(Totals<double, 1>());
  if (lanes == 8) return body(Totals<float, 8>());
  if (lanes == 4) return body(Totals<float, 4>());
  if (lanes == 2) return body(Totals<float, 2>());
  body(Totals<float, 1>());
}

// Calls body(totals, value of the dtype) for a sum whose terms and result have one dtype.
template <class Body>
EMBMODS_DEVICE void with_totals_of(Dtype dtype, bool whole_packs, Body body) {
  with_float(dtype, [&](auto type) {
    using T = decltype(type);
    if (whole_packs) return body(Totals<Sum<T>, kPackBytes / sizeof(T)>(), type);
    body(Totals<Sum<T>, 1>(), type);
  });
}

}  // namespace
}  // namespace embmods
