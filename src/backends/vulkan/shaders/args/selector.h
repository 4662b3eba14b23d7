#ifndef GODWIT_ARGS_SELECTOR_H
#define GODWIT_ARGS_SELECTOR_H

#include "common.h"

#ifdef __cplusplus
namespace godwit::vulkan {
#endif

/// Which blocks each row of a BlockSearch sees. A Scalar travels as its address, or as its value
/// above a low word of 1.
struct Sight {
  Address rows;  ///< of the table, if keys are paged
  uint64_t pos_start;
  uint64_t logical_blocks;
  int capacity;
  int ratio;
  int top_k;
  int first_row;  ///< of those whose ranks are in the workspace
};

/// A row of the workspace has a rank for each block, up to a multiple of kRankUnit, and then the
/// best rank of each octet of blocks. Only a row with more than kPickItems blocks need have those.
const int kRankUnit = 256;
/// One workgroup picks among this many ranks at a time.
const int kPickItems = 8192;

/// StridedVectors.
struct Strided {
  Address data;
  int type;
  int step;
};

/// A DType says that keys of that type are contiguous and fill whole pieces of 16 bytes.
const int kAnyKeyLayout = -1;

/// The queries that cooperative matrices take.
const int kMatrixHeads = 4;
const int kMatrixDim = 128;
/// The blocks that a workgroup takes at a time: in rank_blocks_matrices.comp, and in
/// rank_row_matrices.comp.
const int kMatrixTileBlocks = 128;
const int kMatrixRowBlocks = 64;

/// In f16: a row's queries, and then 16 bytes that start with the exponent of their scale.
const int kHalvedRowSize = kMatrixHeads * kMatrixDim + 8;

struct HalveQueriesArgs {
  Strided q;
  Address halves;
  int row_stride;
  int head_stride;
};

struct RankBlocksArgs {
  Sight sight;
  Strided q;
  Strided keys;
  Address pages;
  Address ranks;
  int row_stride;
  int head_stride;
  int block_stride;
  int heads;
  int dim;
  int rows;
  int pages_per_slot;
  int across;  ///< how many workgroups share the blocks of a row
};

/// What `ids` and `flags` are.
const int kListBlocks = 0, kMarkTokens = 1, kListTokens = 2;

struct PickBlocksArgs {
  Sight sight;
  uint64_t total_tokens;
  Address ranks;
  Address ids;
  Address flags;
  Address scores;
  int mask_width;
};

#ifdef __cplusplus
}  // namespace godwit::vulkan
#endif
#endif
