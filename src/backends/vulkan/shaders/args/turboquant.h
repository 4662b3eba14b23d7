#ifndef GODWIT_ARGS_TURBOQUANT_H
#define GODWIT_ARGS_TURBOQUANT_H

#include "vectors.h"

#ifdef __cplusplus
namespace godwit::vulkan::tq {
#endif

/// A span is what one workgroup attends to. On cooperative matrices the first spans are short, so
/// that a short context fills the device too. Their bounds never move, so neither do a row's bits.
const int kSpanTokens = 1024;
const int kShortSpanTokens = 256, kShortSpans = 64;

/// A workgroup on cooperative matrices has a subgroup for each fragment across this many tokens.
const int kTokensAcross = 64;

/// A query's operands are its two rotations in f16, each by [plane][element], and then these bytes,
/// which start with their f32 unit.
const int kOperandTailBytes = 16;
/// What a query or a weight is scaled to, within a factor of two.
const float kScaledPeak = 16384;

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
  float residual_scale;  ///< for operands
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
  int short_spans;
};

#ifdef __cplusplus
}  // namespace godwit::vulkan::tq
#endif
#endif
