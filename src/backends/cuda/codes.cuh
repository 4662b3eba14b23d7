// Turns the codes of a compressed cache into pairs of f16, in registers.
//
// A pair's halves come from two strings of codes, at the same step. Which elements those are is the
// caller's affair: a sum over products is the same in any order.
#pragma once

#include "backends/cuda/device.cuh"
#include "formats/kv_records.h"

namespace godwit::cuda {

/// The compiler would spend two instructions on this.
__device__ inline uint32_t select_bits(uint32_t where_set, uint32_t elsewhere, uint32_t mask) {
  uint32_t bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(bits) : "r"(where_set), "r"(elsewhere), "r"(mask));
  return bits;
}

/// Four planes with a bit for each step, transposed: nibble k of word j holds step 4 k + j.
struct Nibbles {
  uint32_t words[4];

  __device__ Nibbles(uint32_t lowest, uint32_t second, uint32_t third, uint32_t highest) {
    const uint2 low = interleave<1>(lowest, second), high = interleave<1>(third, highest);
    const uint2 even = interleave<2>(low.x, high.x), odd = interleave<2>(low.y, high.y);
    words[0] = even.x, words[1] = odd.x, words[2] = even.y, words[3] = odd.y;
  }

 private:
  /// Puts each field of `b` above the same field of `a`: the even ones in x, and the odd in y.
  template <int kBits>
  __device__ static uint2 interleave(uint32_t a, uint32_t b) {
    constexpr uint32_t kEven = kBits == 1 ? 0x55555555 : 0x33333333;
    return {select_bits(a, b << kBits, kEven), select_bits(a >> kBits, b, kEven)};
  }
};

/// Under the exponent of 1024, an f16's low ten bits count in ones.
inline constexpr uint32_t kPairOf1024 = 0x64006400;

/// Bytes `which` and `which` + 2, each plus 1024.
__device__ inline __half2 byte_pair(uint32_t bytes, int which) {
  return bits_as<__half2>(__byte_perm(kPairOf1024, bytes, 0x1614 + 0x0101 * which));
}

// Each of these holds kSteps steps of a chunk, in a head of kDim, and has:
//
//   kUnit                  what its pairs are to be multiplied by, besides the record's scale
//   offset(chunk, first)   the bytes from the start of a record to what load() reads
//   pairs(low, high, ...)  out[i] = (low's step low_step + i, high's step high_step + i), where the
//                          steps count from `first`

template <int kBits, int kDim, int kSteps>
struct TrellisCodes {
  /// With u = kHalfRange w, the level u + bend u^3 is kUnit w (w^2 + kHalfRange / kUnit), which
  /// takes two instructions. That unit also keeps a record's scale in the range of f16.
  static constexpr float kHalfRange = 1 << kBits;
  static constexpr float kUnit = kv::trellis_levels(kBits).bend * (1 << 3 * kBits);

  uint32_t words[4];

  __device__ static uint32_t offset(uint32_t chunk, uint32_t /*first*/) {
    return chunk * 4 * kBits;
  }

  __device__ void load(const std::byte* at) {
    if constexpr (kBits == 4) {
      const uint4 all = *reinterpret_cast<const uint4*>(at);
      words[0] = all.x, words[1] = all.y, words[2] = all.z, words[3] = all.w;
    } else if constexpr (kBits == 2) {
      const uint2 all = *reinterpret_cast<const uint2*>(at);
      words[0] = all.x, words[1] = all.y;
    } else {
#pragma unroll
      for (int i = 0; i < kBits; ++i) words[i] = reinterpret_cast<const uint32_t*>(at)[i];
    }
  }

  template <int kCount>
  __device__ static void pairs(const TrellisCodes& low, int low_step, const TrellisCodes& high,
                               int high_step, uint32_t first, uint32_t (&out)[kCount]) {
    const uint32_t halves =
        0x5410 + (first + low_step) / 8 * 0x11 + (first + high_step) / 8 * 0x1100;
    const auto plane = [&](int i) {
      if (i > kBits) return 0u;
      if (kCount == 16 && high_step == low_step + 16) return low.plane(i);  // of one chunk
      return __byte_perm(low.plane(i), high.plane(i), halves);
    };
    if constexpr (kBits == 4) {
      // An index has five bits. Multiplications join them, and leave the logic unit to the rest.
      const Nibbles nibbles(plane(1), plane(2), plane(3), plane(4));
      const uint32_t lowest = plane(0);
#pragma unroll
      for (int step = 0; step < 8; ++step) {
        const int j = step % 4, shift = step < 4 ? max(j, 1) : 3;
        const uint32_t bits = (step < 4 ? lowest : lowest >> 4) & 0x01010101 << j;
        const uint32_t bytes =
            step < 4 ? (nibbles.words[j] & 0x0f0f0f0f) * (2 << shift) + bits * (1 << (shift - j))
                     : (nibbles.words[j] & 0xf0f0f0f0) + bits * (8 >> j);
#pragma unroll
        for (int i = 0; i < kCount / 8; ++i) out[8 * i + step] = levels(byte_pair(bytes, i), shift);
      }
    } else {
      const Nibbles nibbles(plane(0), plane(1), plane(2), plane(3));
#pragma unroll
      for (int step = 0; step < kCount; ++step) {
        const uint32_t word =
            step < 8 ? nibbles.words[step % 4] << 2 : nibbles.words[step % 4] >> 6;
        const int shift = 2 + step / 4 % 2 * 4;
        out[step] =
            levels(bits_as<__half2>(select_bits(word, kPairOf1024, 0x000f000f << shift)), shift);
      }
    }
  }

 private:
  /// Bit `i` of each step's index.
  __device__ uint32_t plane(int i) const {
    return i == 0 ? kv::lowest_plane(words[0]) : i == 1 ? kv::second_plane(words[0]) : words[i - 1];
  }

  /// From 1024 + (index << shift). Without a shift, f16 could not hold what is subtracted.
  __device__ static uint32_t levels(__half2 indices, int shift) {
    constexpr float kCentre = kv::trellis_levels(kBits).centre / kHalfRange;
    const float step = 1 / (kHalfRange * float(1 << shift));
    const __half2 w =
        __hfma2(indices, __float2half2_rn(step), __float2half2_rn(-1024 * step - kCentre));
    return bits_as<uint32_t>(__hmul2(w, __hfma2(w, w, __float2half2_rn(kHalfRange / kUnit))));
  }
};

template <int kDim, int kSteps>
struct ByteCodes {
  static constexpr float kUnit = 1;

  uint32_t words[kSteps / 4];

  __device__ static uint32_t offset(uint32_t chunk, uint32_t first) {
    return chunk * kv::kChunk + first;
  }

  __device__ void load(const std::byte* at) {
    using Piece = std::conditional_t<kSteps == 8, uint2, uint4>;
#pragma unroll
    for (int i = 0; i < kSteps / int{sizeof(Piece)}; ++i) {
      const Piece piece = reinterpret_cast<const Piece*>(at)[i];
      memcpy(words + i * sizeof(Piece) / 4, &piece, sizeof(Piece));
    }
  }

  template <int kCount>
  __device__ static void pairs(const ByteCodes& low, int low_step, const ByteCodes& high,
                               int high_step, uint32_t /*first*/, uint32_t (&out)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint32_t bytes =
          __byte_perm(low.words[(low_step + i) / 4], high.words[(high_step + i) / 4],
                      i % 4 < 2 ? 0x5410 : 0x7632);
      out[i] = bits_as<uint32_t>(
          __hsub2(byte_pair(bytes, i % 2), __float2half2_rn(1024 + kv::kByteCentre)));
    }
  }
};

/// The elements of an exact entry that a chunk's steps would code.
template <int kDim, int kSteps>
struct ExactCodes {
  static constexpr float kUnit = 1;

  uint32_t words[kSteps / 2];

  __device__ static uint32_t offset(uint32_t chunk, uint32_t first) {
    return sizeof(Half) * kv::element_at(kDim / kv::kChunk, chunk, first);
  }

  __device__ void load(const std::byte* at) {
#pragma unroll
    for (int step = 0; step < kSteps; step += 8) {
      const uint4 piece = *reinterpret_cast<const uint4*>(at + offset(0, step));
      memcpy(words + step / 2, &piece, sizeof(piece));
    }
  }

  template <int kCount>
  __device__ static void pairs(const ExactCodes& low, int low_step, const ExactCodes& high,
                               int high_step, uint32_t /*first*/, uint32_t (&out)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      out[i] = __byte_perm(low.words[(low_step + i) / 2], high.words[(high_step + i) / 2],
                           i % 2 == 0 ? 0x5410 : 0x7632);
    }
  }
};

/// Sixteen bits stand for an exact entry.
template <int kBits, int kDim, int kSteps>
using Codes = std::conditional_t<
    kBits == 16, ExactCodes<kDim, kSteps>,
    std::conditional_t<kBits == 8, ByteCodes<kDim, kSteps>, TrellisCodes<kBits, kDim, kSteps>>>;

}  // namespace godwit::cuda
