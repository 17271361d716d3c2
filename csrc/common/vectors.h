// Loading and storing vectors, at the width that this file is compiled for.
#pragma once

#include "common/cpu.h"

#if defined(__SSE2__)
#include <immintrin.h>
#endif

namespace embmods {
namespace {

template <class T, int64_t lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(lanes * sizeof(T))));
};

template <class T>
struct VectorOf<T, 1> {
  using type = T;
};

template <class T, int64_t lanes>
using Vector = typename VectorOf<T, lanes>::type;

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

}  // namespace
}  // namespace embmods
