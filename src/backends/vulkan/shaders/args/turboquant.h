#ifndef GODWIT_ARGS_TURBOQUANT_H
#define GODWIT_ARGS_TURBOQUANT_H

#include "vectors.h"

#ifdef __cplusplus
namespace godwit::vulkan::tq {
#endif

/// The tokens of a span, which is what one workgroup attends to.
const int kSpanTokens = 1024;
/// How many of them it takes at a time on cooperative matrices.
const int kStepTokens = 64;

/// A turboquant::Layout, and the constants of its head size.
struct Packing {
  int heads;
  int capacity;
  int dim;
  float rotation_scale;
  float low, high, boundary, middle;  ///< turboquant::Levels
};

struct EncodeArgs {
  Vectors x;
  Packing packing;
  Address signs;
  Address cache;
  Address first_token_at;  ///< or absent
  int first_token;
  int count;
  int side;
};

struct DecodeArgs {
  Vectors x;
  Packing packing;
  Address signs;
  Address cache;
  int count;
  int side;
  float residual_scale;
};

struct RotateArgs {
  Vectors q;
  Packing packing;
  Address signs;
  Address rotated;
  int count;
};

/// Which tokens the queries [rows, heads * group] see.
struct Sight {
  Address tokens_at;  ///< or absent
  int tokens;
  int hidden;  ///< how many of the last are hidden from row 0; one fewer from each later row
  int rows;
  int group;
};

/// What each query has of each span.
struct Partials {
  Address sums;    ///< f32 [queries, spans, dim]
  Address totals;  ///< f32 [queries, spans, 2]: the top score, and the weights' sum; or absent
};

struct SpanArgs {
  Packing packing;
  Sight sight;
  Partials partials;
  Address keys;
  Address values;
  Address rotated;
  Address by_token;  ///< f32 [queries, tokens]: scores to write, or weights to read
  int spans;
  float scale;
  float residual_scale;
};

struct MergeArgs {
  Packing packing;
  Sight sight;
  Partials partials;
  Matrix y;
  Address signs;
  int spans;
};

#ifdef __cplusplus
}  // namespace godwit::vulkan::tq
#endif
#endif
