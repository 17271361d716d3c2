// For data that does not fit the cache: fetching it ahead, and writing it past the cache.
#pragma once

#include "common/vectors.h"

namespace embmods {
namespace {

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

// Copies a run, streaming the cache lines that it covers whole.
EMBMODS_SHARED void stream_run(char* to, const char* from, int64_t bytes) {
  int64_t at = lesser<int64_t>(-reinterpret_cast<intptr_t>(to) & (kCacheLine - 1), bytes);
  if (at > 0) memcpy(to, from, at);
  for (; at + kCacheLine <= bytes; at += kCacheLine) stream_line(to + at, from + at);
  if (at < bytes) memcpy(to + at, from + at, bytes - at);
}

inline void stream_zeros(char* to, int64_t bytes) {
  alignas(kCacheLine) static constexpr char kZeros[1024] = {};
  for (int64_t count; bytes > 0; to += count, bytes -= count) {
    count = lesser<int64_t>(sizeof kZeros - reinterpret_cast<uintptr_t>(to) % kCacheLine, bytes);
    stream_run(to, kZeros, count);
  }
}

// Whether an output is too large to stay in the cache for its reader, and so is best streamed.
// Smaller ones are also written faster so, but their reader then loses more than that.
inline bool worth_streaming(int64_t bytes, int64_t threads) {
  return bytes >= greater<int64_t>(kStreamedBytes, threads * (2 << 20));
}

// Takes an address, since that of a row whose index is not checked yet may lie anywhere.
EMBMODS_SHARED void prefetch_run(uintptr_t address, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + at));
  }
}

// Fetches `count` values of a dense list from `first` on, which may pass its end.
EMBMODS_SHARED void prefetch_values(const Ints& ints, int64_t first, int64_t count) {
  const int64_t size = ints.wide ? 8 : 4;
  if (ints.stride == 1)
    prefetch_run(reinterpret_cast<uintptr_t>(ints.data) + first * size, count * size);
}

EMBMODS_SHARED void prefetch_values(const Floats& floats, int64_t first, int64_t count) {
  const int64_t size = size_of(floats.dtype);
  if (floats.stride == 1)
    prefetch_run(reinterpret_cast<uintptr_t>(floats.data) + first * size, count * size);
}

// Makes streamed lines visible to other threads.
inline void finish_streaming() {
#if defined(__SSE2__)
  _mm_sfence();
#endif
}

}  // namespace
}  // namespace embmods
