// Which weight formats have loops or kernels of their own.
//
// A prefill loop takes ten seconds to compile, and a branch in it costs as much as decoding a tile.
// So the formats that hold most of the popular files have one each, and the rare ones share
// another.
#pragma once

#include "formats/weight_formats.h"

namespace godwit::cuda {

constexpr bool is_common(WeightType type) {
  using enum WeightType;
  return type == kF32 || type == kF16 || type == kBF16 || type == kQ8_0 || type == kQ6_K ||
         type == kQ5_K || type == kQ5_1 || type == kQ4_K || type == kQ4_0 || type == kIQ4_NL ||
         type == kIQ3_S;
}

/// Stands for every format that is not common.
struct Rare {};

/// Calls `visit` with the type's format if it is common, and otherwise with Rare.
template <class Visit>
__device__ __forceinline__ void with_common_format(WeightType type, Visit visit) {
  if (!is_common(type)) return visit(Rare{});
  with_format(type, [&]<class F>(F format) {
    if constexpr (is_common(F::kType)) {
      visit(format);
    } else {
      __builtin_unreachable();
    }
  });
}

/// Calls `visit` with the format of a type that is not common.
template <class Visit>
__device__ __forceinline__ void with_rare_format(WeightType type, Visit visit) {
  with_format(type, [&]<class F>(F format) {
    if constexpr (is_common(F::kType)) {
      __builtin_unreachable();
    } else {
      visit(format);
    }
  });
}

// A decode kernel for every format is ten times as long as one for two, and needs more registers.
// So each has two forms, which differ in one of these lists.

struct AnyFormat {
  static constexpr bool kUsual = false;

  template <class Visit>
  __device__ static void with(WeightType type, Visit visit) {
    with_format(type, [&]<class F>(F format) {
      if constexpr (F::kType != WeightType::kF32) visit(format);  // which is read as BF16
    });
  }
};

/// The likeliest comes first.
template <class First, class... Others>
struct UsualFormats {
  static constexpr bool kUsual = true;

  static bool has(WeightType type) {
    return ((type == First::kType) || ... || (type == Others::kType));
  }

  template <class Visit>
  __device__ static void with(WeightType type, Visit visit) {
    if constexpr (sizeof...(Others) > 0) {
      if (type != First::kType) [[unlikely]] {
        return UsualFormats<Others...>::with(type, visit);
      }
    }
    visit(First{});
  }
};

using UsualDense = UsualFormats<format::Q8_0, format::BF16>;
using UsualGates = UsualFormats<format::Q4_0, format::Q4_K, format::Q8_0>;
using UsualDowns = UsualFormats<format::Q4_0, format::Q8_0, format::IQ4_NL>;

}  // namespace godwit::cuda
