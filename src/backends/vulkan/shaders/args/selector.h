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
/// What a workgroup takes at a time: in rank_blocks_matrices.comp, and in rank_row_matrices.comp.
const int kMatrixGroupRows = 128, kMatrixTileBlocks = 128;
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
  Address ranks;  ///< [rows, capacity rounded up to 4]
  int row_stride;
  int head_stride;
  int block_stride;
  int heads;
  int dim;
  int rows;
  int pages_per_slot;
  int across;  ///< how many workgroups share the blocks of a row
};

/// One workgroup picks among this many items.
const int kSegmentItems = 8192;

/// What `ids` and `flags` are.
const int kListBlocks = 0, kMarkTokens = 1, kListTokens = 2;

/// The items of round 0 are a row of ranks. Those of later rounds are a row of ranks and then a row
/// of ids, as `kept` is.
struct PickBlocksArgs {
  Sight sight;
  uint64_t total_tokens;
  Address items;
  Address kept;
  Address ids;
  Address flags;
  Address scores;
  int item_stride;
  int kept_stride;
  int round;
  int mask_width;
  int across;  ///< how many workgroups share the segments of a row
};

#ifdef __cplusplus
}  // namespace godwit::vulkan
#endif
#endif
