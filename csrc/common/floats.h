// Converting and summing runs of floats, a vector at a time.
#pragma once

#include "common/vectors.h"

namespace embmods {
namespace {

// `lanes` elements of T, widened to Total as element.h does for one.
template <class Total, class T, int64_t lanes>
EMBMODS_SHARED Vector<Total, lanes> load_as(const char* from) {
  using Wide = Vector<Total, lanes>;
  if constexpr (lanes == 1) {
    return convert<Total>(load<T>(from));
  } else if constexpr (std::is_same_v<T, Total>) {
    return load<Wide>(from);
#if defined(__AVX512F__)
  } else if constexpr (lanes == 16 && std::is_same_v<T, Half>) {
    return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
  } else if constexpr (lanes == 16) {
    const __m512i widened = _mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from));
    return bits_as<Wide>(bits_as<Vector<uint32_t, 16>>(widened) << 16);
#endif
#if defined(__AVX2__)
  } else if constexpr (lanes == 8 && std::is_same_v<T, Half>) {
    return _mm256_cvtph_ps(load<__m128i>(from));
  } else if constexpr (lanes == 8) {
    return bits_as<Wide>(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load<__m128i>(from)), 16));
  } else if constexpr (std::is_same_v<T, Half>) {
    return _mm_cvtph_ps(_mm_loadu_si64(from));
  } else if constexpr (lanes == 4) {
    return bits_as<Wide>(_mm_unpacklo_epi16(_mm_setzero_si128(), _mm_loadu_si64(from)));
#endif
  } else {
    Wide values{};
    for (int64_t i = 0; i < lanes; ++i) values[i] = convert<Total>(load<T>(from + i * sizeof(T)));
    return values;
  }
}

template <class T, class Total, int64_t lanes>
EMBMODS_SHARED void store_as(char* to, Vector<Total, lanes> values) {
  if constexpr (lanes == 1) {
    store(to, convert<T>(values));
  } else if constexpr (std::is_same_v<T, Total>) {
    store(to, values);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const auto wide = bits_as<Vector<uint32_t, lanes>>(values);
    const auto nearest_even = (wide + 0x7fff + ((wide >> 16) & 1)) >> 16;
    const Vector<uint32_t, lanes> bits = values != values ? 0x7fc0 : nearest_even;
    store(to, __builtin_convertvector(bits, Vector<uint16_t, lanes>));
#if defined(__AVX512F__)
  } else if constexpr (lanes == 16) {
    store(to, _mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
#endif
#if defined(__AVX2__)
  } else if constexpr (lanes == 8) {
    store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  } else if constexpr (lanes == 4) {
    _mm_storeu_si64(to, _mm_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#endif
  } else {
    for (int64_t i = 0; i < lanes; ++i) store(to + i * sizeof(T), convert<T>(Total{values[i]}));
  }
}

template <int64_t lanes>
using Lanes = std::integral_constant<int64_t, lanes>;

// Calls `body` with the most lanes of Total that a run of `width` elements fills.
template <class Total, int64_t lanes = kVectorBytes / sizeof(Total), class Body>
auto with_lanes(int64_t width, Body body) {
  if constexpr (lanes * sizeof(Total) < 16) {
    return body(Lanes<1>());
  } else {
    return width >= lanes ? body(Lanes<lanes>()) : with_lanes<Total, lanes / 2>(width, body);
  }
}

// Stores values_at(i) over a run of at least `lanes` elements. The last vector overlaps the one
// before it, and is computed first, so that values_at may read the run itself.
template <class T, class Total, int64_t lanes, class ValuesAt>
EMBMODS_SHARED void store_run(char* to, int64_t width, ValuesAt values_at) {
  const int64_t last = width - lanes;
  const auto tail = values_at(last);
  for (int64_t i = 0; i < last; i += lanes)
    store_as<T, Total, lanes>(to + i * sizeof(T), values_at(i));
  store_as<T, Total, lanes>(to + last * sizeof(T), tail);
}

// Converts a run of `count` elements, a vector at a time.
template <class To, class From>
void convert_run(To* __restrict to, const From* __restrict from, int64_t count) {
  if constexpr (sizeof(To) + sizeof(From) == 6) {
    if (count == 0) return;
    with_lanes<float>(count, [&]<int64_t lanes>(Lanes<lanes>) {
      store_run<To, float, lanes>(reinterpret_cast<char*>(to), count, [&](int64_t i) {
        return load_as<float, From, lanes>(reinterpret_cast<const char*>(from + i));
      });
    });
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = convert<To>(from[i]);
  }
}

// Converts `count` values, starting at `first`, into `out`.
template <class T>
void read_floats(const Floats& floats, int64_t first, int64_t count, T* __restrict out) {
  with_float(floats.dtype, [&]<class From>(From) {
    const From* in = static_cast<const From*>(floats.data) + first * floats.stride;
    if (floats.stride != 1) {
      for (int64_t i = 0; i < count; ++i) out[i] = convert<T>(in[i * floats.stride]);
    } else if constexpr (sizeof(From) == 2 && sizeof(T) == 8) {
      float widened[256];
      for (int64_t at = 0; at < count; at += 256) {
        convert_run(widened, in + at, lesser<int64_t>(count - at, 256));
        convert_run(out + at, widened, lesser<int64_t>(count - at, 256));
      }
    } else {
      convert_run(out, in, count);
    }
  });
}

template <class T>
void write_floats(void* floats, Dtype dtype, int64_t first, int64_t count, const T* values) {
  with_float(dtype,
             [&]<class To>(To) { convert_run(static_cast<To*>(floats) + first, values, count); });
}

}  // namespace
}  // namespace embmods
