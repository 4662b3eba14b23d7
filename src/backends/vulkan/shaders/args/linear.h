#ifndef GODWIT_ARGS_LINEAR_H
#define GODWIT_ARGS_LINEAR_H

#include "common.h"

#ifdef __cplusplus
namespace godwit::vulkan {
#endif

/// A Weight, or ExpertWeights, less its format and its number of columns.
struct Weights {
  Address data;  ///< for experts, the table of their addresses
  Address codebook;
  int rows;
  int row_bytes;
};

struct EmbedArgs {
  Table table;
  Weights weights;
  Matrix y;
  int cols;
};

/// With `up`, y = silu(x weights^T) * (x up^T).
struct MatvecArgs {
  Weights weights;
  Weights up;
  Matrix x;
  Matrix y;
  int rows;
};

/// y = silu(x gate^T) * (x up^T), in a row for each choice and with its expert's matrices.
struct ExpertsUpArgs {
  Weights gate;
  Weights up;
  Matrix x;
  Matrix choices;  ///< the ids, or the logits that they follow from
  Address y;
  Address downs;         ///< the table of the experts' last matrices
  Address chosen_downs;  ///< gets each choice's, which spares the next stage a trip to memory
  int rows;              ///< of y
};

/// y = sum_i shares[i] x[i] weights[i]^T + sigmoid(shared_logit) always, for each row's choices.
struct ExpertsDownArgs {
  Weights weights;  ///< a matrix for each choice
  Matrix x;         ///< a row for each choice
  Address shares;
  Address always;
  Address shared_logits;
  Address y;
  int rows;
};

/// The size of a tile of a prefill product.
const int kTileOutputs = 128;
const int kTileTokens = 64;
const int kMatrixTileTokens = 128;  ///< with cooperative matrices

/// A tile's worth of the choices that fell on one expert.
struct ExpertTile {
  int expert;
  int first;  ///< in Groups::choices
  int count;  ///< 0 in the tiles that are left over
};

/// Indices of the elements of Experts::ids, sorted by expert, and the tiles that cover them.
struct Groups {
  Address choices;
  Address tiles;
};

struct GroupArgs {
  Groups groups;
  Address ids;
  int choice_count;
  int expert_count;
  int tile_count;
  int tile_tokens;
};

/// How the left factor of a prefill product is held.
const int kFloats = 0;  ///< f32
const int kHalves = 1;  ///< f16, and a scale for each row
const int kBytes = 2;   ///< int8, and for each 16 their scale and their scaled sum

struct Operand {
  Matrix values;
  Address scales;
};

/// What an operand is made of.
const int kPlain = 0;    ///< x
const int kGated = 1;    ///< silu(x) * other
const int kLowRank = 2;  ///< silu(x / streams)
const int kNormed = 3;   ///< rms(x) * gain for each stream; `other` gets the streams' scales

struct OperandArgs {
  Matrix x;
  Matrix other;
  Operand y;
  Address gain;
  int streams;
  float epsilon;
};

/// With `groups`, row i of y is the product of row i / uses of x with the expert of choice i.
struct MatmulArgs {
  Weights weights;
  Operand x;
  Matrix y;
  Groups groups;
  int rows;
  int uses;
};

struct CombineArgs {
  Matrix routed;  ///< a row for each choice
  Matrix always;  ///< the shared expert's rows
  Matrix weights;
  Matrix y;
  Address shared_logits;
};

struct PackArgs {
  Address from;
  Address to;
  int64_t bytes;
};

#ifdef __cplusplus
}  // namespace godwit::vulkan
#endif
#endif
