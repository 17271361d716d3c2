// The inner loops of the copy engine: move, zero, cast or add a few rows of one width.
#pragma once

#include "common/cpu.h"

#if defined(__SSE2__)
#include <immintrin.h>
#endif

namespace embmods {
namespace {

// Rows at even steps from `data`, or at the byte `offsets` where those are given.
template <class Byte>
struct RowsOf {
  Byte* data;
  int64_t stride;
  const int64_t* offsets = nullptr;

  Byte* operator[](int64_t row) const { return data + (offsets ? offsets[row] : row * stride); }
  RowsOf shifted(int64_t bytes) const { return {data + bytes, stride, offsets}; }
  RowsOf from(int64_t row) const {
    return offsets ? RowsOf{data, stride, offsets + row} : shifted(row * stride);
  }
  operator RowsOf<const char>() const { return {data, stride, offsets}; }
};

using Source = RowsOf<const char>;
using Destination = RowsOf<char>;

template <class T, int64_t bytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(bytes)));
};

template <class T, int64_t bytes = kVectorBytes>
using Vector = typename VectorOf<T, bytes>::type;

// Unaligned accesses. Compilers turn these into single instructions.
template <class T>
EMBMODS_SHARED T load(const char* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
EMBMODS_SHARED void store(char* to, T value) {
  memcpy(to, &value, sizeof value);
}

template <int64_t bytes>
EMBMODS_SHARED void move(char* to, const char* from) {
  if constexpr (bytes > kVectorBytes) {
    move<bytes / 2>(to, from);
    move<bytes / 2>(to + bytes / 2, from + bytes / 2);
  } else if constexpr (bytes >= 16) {
    store(to, load<Vector<char, bytes>>(from));
  } else {
    memcpy(to, from, bytes);
  }
}

// Writes an aligned cache line past the cache, which spares reading its old contents first.
EMBMODS_SHARED void stream_line(char* to, const char* from) {
  for (int64_t at = 0; at < kCacheLine; at += kVectorBytes) {
#if defined(__AVX512F__)
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to + at), load<__m512i>(from + at));
#elif defined(__AVX2__)
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + at), load<__m256i>(from + at));
#elif defined(__SSE2__)
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + at), load<__m128i>(from + at));
#else
    move<kVectorBytes>(to + at, from + at);
#endif
  }
}

// Makes streamed lines visible to other threads.
inline void finish_streaming() {
#if defined(__SSE2__)
  _mm_sfence();
#endif
}

// Copies a run, streaming the cache lines that it covers whole.
inline void stream_run(char* to, const char* from, int64_t bytes) {
  int64_t at = lesser<int64_t>(-reinterpret_cast<intptr_t>(to) & (kCacheLine - 1), bytes);
  if (at > 0) memcpy(to, from, at);
  for (; at + kCacheLine <= bytes; at += kCacheLine) stream_line(to + at, from + at);
  if (at < bytes) memcpy(to + at, from + at, bytes - at);
}

// Calls body(to, from) for each row. Only the source may be indexed.
template <class Body>
EMBMODS_SHARED void for_rows(Destination to, Source from, int64_t rows, Body body) {
  if (from.offsets) {
    for (int64_t r = 0; r < rows; ++r) body(to.data + r * to.stride, from.data + from.offsets[r]);
  } else {
    for (int64_t r = 0; r < rows; ++r) body(to.data + r * to.stride, from.data + r * from.stride);
  }
}

// Rows of `step` to 2 * `step` - 1 bytes take one move, or two that overlap.
template <int64_t step>
EMBMODS_SHARED void move_short_rows(Destination to, Source from, int64_t rows, int64_t bytes) {
  if (bytes == step)
    return for_rows(to, from, rows, [](char* t, const char* f) { move<step>(t, f); });
  for_rows(to, from, rows, [last = bytes - step](char* t, const char* f) {
    move<step>(t, f);
    move<step>(t + last, f + last);
  });
}

inline void move_rows(Destination to, Source from, int64_t rows, int64_t bytes) {
  if (bytes >= 2 * kCacheLine) {
    for_rows(to, from, rows, [last = bytes - kCacheLine](char* t, const char* f) {
      for (int64_t at = 0; at < last; at += kCacheLine) move<kCacheLine>(t + at, f + at);
      move<kCacheLine>(t + last, f + last);
    });
  } else if (bytes >= 16) {
    if (bytes >= 64) return move_short_rows<64>(to, from, rows, bytes);
    if (bytes >= 32) return move_short_rows<32>(to, from, rows, bytes);
    move_short_rows<16>(to, from, rows, bytes);
  } else if (bytes >= 4) {
    if (bytes >= 8) return move_short_rows<8>(to, from, rows, bytes);
    move_short_rows<4>(to, from, rows, bytes);
  } else if (bytes > 0) {
    if (bytes >= 2) return move_short_rows<2>(to, from, rows, bytes);
    move_short_rows<1>(to, from, rows, bytes);
  }
}

alignas(kCacheLine) constexpr char kZeros[1024] = {};

inline void zero_rows(Destination to, int64_t rows, int64_t bytes) {
  if (bytes <= int64_t{sizeof kZeros}) return move_rows(to, {kZeros, 0}, rows, bytes);
  for (int64_t r = 0; r < rows; ++r) memset(to[r], 0, bytes);
}

// `lanes` elements of T, widened to float and narrowed back as element.h does for one.
template <class T, int64_t lanes>
EMBMODS_SHARED Vector<float, 4 * lanes> load_floats(const char* from) {
  using Wide = Vector<float, 4 * lanes>;
  if constexpr (std::is_same_v<T, float>) {
    return load<Wide>(from);
#if defined(__AVX2__)
  } else if constexpr (lanes == 8 && std::is_same_v<T, Half>) {
    return _mm256_cvtph_ps(load<__m128i>(from));
  } else if constexpr (lanes == 8 && std::is_same_v<T, BFloat16>) {
    return bits_as<Wide>(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load<__m128i>(from)), 16));
#endif
  } else {
    Wide values;
    for (int64_t i = 0; i < lanes; ++i) values[i] = convert<float>(load<T>(from + i * sizeof(T)));
    return values;
  }
}

template <class T, int64_t lanes>
EMBMODS_SHARED void store_floats(char* to, Vector<float, 4 * lanes> values) {
  if constexpr (std::is_same_v<T, float>) {
    store(to, values);
#if defined(__AVX2__)
  } else if constexpr (lanes == 8 && std::is_same_v<T, Half>) {
    store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  } else if constexpr (lanes == 8 && std::is_same_v<T, BFloat16>) {
    const auto wide = bits_as<Vector<uint32_t, 32>>(values);
    const auto rounded = (wide + 0x7fff + ((wide >> 16) & 1)) >> 16;
    const auto bits = bits_as<__m256i>(values != values ? 0x7fc0 : rounded);
    store(to, _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)));
#endif
  } else {
    for (int64_t i = 0; i < lanes; ++i) store(to + i * sizeof(T), convert<T>(float{values[i]}));
  }
}

// to = from, or to += from, for rows of `width` elements. Either side may be indexed.
template <class To, class From, bool add>
void convert_rows(Destination to, Source from, int64_t rows, int64_t width) {
  constexpr bool has_double = std::is_same_v<To, double> || std::is_same_v<From, double>;
  constexpr int64_t lanes = kVectorBytes >= 32 ? 8 : 4;
  const auto one = [](char* t, const char* f) {
    if constexpr (add) {
      store(t, load<To>(t) + convert<To>(load<From>(f)));
    } else {
      store(t, convert<To>(load<From>(f)));
    }
  };
  if (width == 1) {
    for (int64_t r = 0; r < rows; ++r) one(to[r], from[r]);
    return;
  }
  for (int64_t r = 0; r < rows; ++r) {
    char* __restrict t = to[r];
    const char* __restrict f = from[r];
    int64_t i = 0;
    if constexpr (!has_double) {
      for (; i + lanes <= width; i += lanes) {
        auto values = load_floats<From, lanes>(f + i * sizeof(From));
        if constexpr (add) values = load_floats<To, lanes>(t + i * sizeof(To)) + values;
        store_floats<To, lanes>(t + i * sizeof(To), values);
      }
      if (width - i >= lanes) __builtin_unreachable();  // Keeps the tail a plain loop.
    }
    for (; i < width; ++i) one(t + i * sizeof(To), f + i * sizeof(From));
  }
}

}  // namespace
}  // namespace embmods
