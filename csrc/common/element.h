// The element types that kernels compute on. Like all of common/, it is free of torch.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__F16C__)
#include <immintrin.h>
#endif

// Marks code that the CPU and CUDA kernels share.
#if defined(__CUDACC__)
#define EMBMODS_SHARED __host__ __device__ __forceinline__
#else
#define EMBMODS_SHARED inline __attribute__((always_inline))
#endif

namespace embmods {

template <class To, class From>
EMBMODS_SHARED To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
EMBMODS_SHARED T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
EMBMODS_SHARED T greater(T a, T b) {
  return b > a ? b : a;
}

// A NaN stays a NaN.
template <class T>
EMBMODS_SHARED T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

EMBMODS_SHARED int64_t divide_up(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  EMBMODS_SHARED explicit BFloat16(float value) {
    const uint32_t wide = bits_as<uint32_t>(value);
    const uint32_t nearest_even = (wide + 0x7fff + ((wide >> 16) & 1)) >> 16;
    bits = static_cast<uint16_t>(value != value ? 0x7fc0 : nearest_even);
  }
  EMBMODS_SHARED explicit operator float() const { return bits_as<float>(uint32_t{bits} << 16); }
};

struct Half {
  uint16_t bits;

  Half() = default;
  EMBMODS_SHARED explicit Half(float value) {
#if defined(__CUDA_ARCH__)
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#elif defined(__F16C__)
    bits = _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
    bits = bits_as<uint16_t>(static_cast<__fp16>(value));
#else
    const uint32_t size = bits_as<uint32_t>(value) & 0x7fffffff;
    // Floats next to 0.5 are spaced as subnormal halves are, so adding it rounds for us.
    const uint32_t subnormal = bits_as<uint32_t>(bits_as<float>(size) + 0.5f) & 0x7ff;
    const uint32_t normal = (size - (112u << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
    const uint32_t finite = size < (113u << 23) ? subnormal : lesser(normal, 0x7c00u);
    const uint32_t sign = (bits_as<uint32_t>(value) >> 16) & 0x8000;
    bits = static_cast<uint16_t>(sign | (value != value ? 0x7e00 : finite));
#endif
  }
  EMBMODS_SHARED explicit operator float() const {
#if defined(__CUDA_ARCH__)
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#elif defined(__F16C__)
    return _cvtsh_ss(bits);
#elif defined(__aarch64__)
    return bits_as<__fp16>(bits);
#else
    const uint32_t size = bits & 0x7fffu;
    const uint32_t subnormal = bits_as<uint32_t>(static_cast<float>(size) * 0x1p-24f);
    const uint32_t normal = (size << 13) + ((size >= 0x7c00 ? 224u : 112u) << 23);
    return bits_as<float>(((bits & 0x8000u) << 16) | (size < 0x400 ? subnormal : normal));
#endif
  }
};

// Converts as torch does: 16-bit types go through float.
template <class To, class From>
EMBMODS_SHARED To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (sizeof(To) == 2 || sizeof(From) == 2) {
    return static_cast<To>(static_cast<float>(value));
  } else {
    return static_cast<To>(value);
  }
}

// The type in which sums of T are kept.
template <class T>
using Sum = std::conditional_t<std::is_same_v<T, double>, double, float>;

// `byte` stands for any dtype whose elements are only moved.
enum class Dtype : uint8_t { byte, half, bfloat16, float32, float64 };

EMBMODS_SHARED int64_t size_of(Dtype dtype) {
  return dtype == Dtype::byte ? 1 : dtype == Dtype::float64 ? 8 : dtype == Dtype::float32 ? 4 : 2;
}

// Calls `body` with a value of the floating type that `dtype` names.
#if defined(__CUDACC__)
#pragma nv_exec_check_disable
#endif
template <class Body>
EMBMODS_SHARED auto with_float(Dtype dtype, Body&& body) {
  if (dtype == Dtype::float32) return body(float{});
  if (dtype == Dtype::bfloat16) return body(BFloat16{});
  if (dtype == Dtype::half) return body(Half{});
  return body(double{});
}

// A strided list of float16, bfloat16, float32 or float64 values. `data` is null where absent.
struct Floats {
  const void* data = nullptr;
  int64_t stride = 0;
  Dtype dtype = Dtype::float32;

  EMBMODS_SHARED double operator[](int64_t i) const {
    return with_float(dtype, [&](auto type) {
      return convert<double>(static_cast<const decltype(type)*>(data)[i * stride]);
    });
  }
};

// A strided list of int32 or int64 values. `data` is null where absent.
struct Ints {
  const void* data = nullptr;
  int64_t stride = 0;
  bool wide = false;

  EMBMODS_SHARED int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i * stride]
                : static_cast<const int32_t*>(data)[i * stride];
  }
};

EMBMODS_SHARED bool in_range(int64_t value, int64_t limit) {
  return static_cast<uint64_t>(value) < static_cast<uint64_t>(limit);
}

}  // namespace embmods
