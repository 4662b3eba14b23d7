#ifndef GODWIT_ARGS_MIX_STREAMS_H
#define GODWIT_ARGS_MIX_STREAMS_H

#include "linear.h"

#ifdef __cplusplus
namespace godwit::vulkan {
#endif

const int kMaxRank = 1024;

/// The residual, what norms it, and the arguments of an Accumulate if one is fused. All are f32.
struct Streams {
  Address residual;
  Address gain;
  Address update;
  Address update_weights;
  int width;
  float epsilon;
};

/// `terms` has a row for each stream of each token: the stream's terms of `down N`, then those of
/// `inject N`, and last its scale.
struct MixDownArgs {
  Weights weights;
  Streams streams;
  Matrix terms;
  int first_term;
  int rows;
};

struct MixUpArgs {
  Weights weights;
  Streams streams;
  Matrix terms;
  Matrix y;
  Address inject_weights;
  int rank;
  int rows;
};

struct MixGatesArgs {
  Streams streams;
  Matrix gates;
  Matrix scales;
  Matrix y;
  Address inject_weights;  ///< holds `inject N` on entry
};

#ifdef __cplusplus
}  // namespace godwit::vulkan
#endif
#endif
