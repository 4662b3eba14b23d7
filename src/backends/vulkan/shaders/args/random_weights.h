#ifndef GODWIT_ARGS_RANDOM_WEIGHTS_H
#define GODWIT_ARGS_RANDOM_WEIGHTS_H

#include "regrouping.h"

#ifdef __cplusplus
namespace godwit::vulkan {
#endif

/// Sizes and places count shorts of 16 bits.
struct RandomWeightsArgs {
  Address to;
  uint64_t seed;
  Regrouping regrouping;
  uint size;  ///< or the words of `regrouping`, if it has any
  uint block_size;
  int float_type;  ///< the DType of a format of floats, or -1
  float spread;    ///< of those floats
  int unit_place;
  int minimum_place;  ///< or -1
  uint unit;          ///< an f16, before its random sign
  uint minimum;
};

#ifdef __cplusplus
}  // namespace godwit::vulkan
#endif
#endif
