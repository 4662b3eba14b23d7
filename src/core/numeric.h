#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define GODWIT_HOST_DEVICE __host__ __device__
#else
#define GODWIT_HOST_DEVICE
#endif

namespace godwit {

template <class T>
GODWIT_HOST_DEVICE constexpr T ceil_div(T value, decltype(value + 0) divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
GODWIT_HOST_DEVICE constexpr T round_up(T value, decltype(value + 0) multiple) {
  return ceil_div(value, multiple) * multiple;
}

/// std::bit_cast for host and device code.
template <class To, class From>
GODWIT_HOST_DEVICE inline To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

/// SplitMix64's output function: every random draw in godwit is a hash of its coordinates.
GODWIT_HOST_DEVICE constexpr uint64_t hash64(uint64_t seed, uint64_t index) {
  uint64_t z = seed + (index + 1) * 0x9E3779B97F4A7C15;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
  z = (z ^ z >> 27) * 0x94D049BB133111EB;
  return z ^ z >> 31;
}

/// IEEE binary16 as stored. Conversion from float rounds to nearest even.
struct Half {
  static constexpr float kMax = 65504;

  uint16_t bits;

  Half() = default;

  GODWIT_HOST_DEVICE explicit Half(float value) {
#ifdef __CUDA_ARCH__
    bits = __half_as_ushort(__float2half_rn(value));
#else
    const auto all = bits_as<uint32_t>(value);
    const uint32_t magnitude = all & 0x7fffffff;
    uint32_t half = 0;
    if (magnitude >= 0x47800000) {
      half = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    } else if (magnitude < 0x38800000) {  // subnormal: adding 0.5 rounds at the right bit
      half = bits_as<uint32_t>(bits_as<float>(magnitude) + 0.5f) - 0x3f000000;
    } else {
      half = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
    }
    bits = static_cast<uint16_t>(half | (all >> 16 & 0x8000));
#endif
  }

  GODWIT_HOST_DEVICE explicit operator float() const {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    const uint32_t sign = (bits & 0x8000u) << 16;
    const uint32_t magnitude = bits & 0x7fffu;
    if (magnitude >= 0x7c00) return bits_as<float>(sign | 0x7f800000 | magnitude << 13);
    if (magnitude >= 0x400) return bits_as<float>(sign | ((magnitude << 13) + 0x38000000));
    return bits_as<float>(sign | bits_as<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f));
#endif
  }
};

/// bfloat16 as stored. Conversion from float rounds to nearest even.
struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;

  GODWIT_HOST_DEVICE explicit BFloat16(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const auto all = bits_as<uint32_t>(value);
    const bool is_nan = (all & 0x7fffffff) > 0x7f800000;
    bits = static_cast<uint16_t>(is_nan ? 0x7fc0 : (all + 0x7fff + (all >> 16 & 1)) >> 16);
#endif
  }

  GODWIT_HOST_DEVICE explicit operator float() const {
    return bits_as<float>(static_cast<uint32_t>(bits) << 16);
  }
};

/// Rounds to binary16, clamping where it would overflow. NaN stays NaN.
GODWIT_HOST_DEVICE inline Half saturate_half(float value) {
  if (value > Half::kMax) return Half(Half::kMax);
  return Half(value < -Half::kMax ? -Half::kMax : value);
}

}  // namespace godwit
