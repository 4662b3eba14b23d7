// What sequences keep between steps.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "models/config.h"
#include "models/pieces.h"
#include "ops/program.h"

namespace godwit {

inline constexpr int kPageTokens = 64;

/// A layer's share of the paged cache and the state pool. What the layer does not use is null.
struct LayerState {
  CachePlane keys, values, block_keys;
  History pending_index_keys;
  /// With a compressed cache. The fresh entries have only their type and width.
  ExactCache exact;
  Codec codec;
  float* codec_tables = nullptr;  ///< must be filled, by make_codec_tables
  History conv;
  float* delta = nullptr;
  History journal;  ///< see DeltaJournal
  History ple_conv;
};

struct StateShape {
  int slots = 0;
  int pages = 0;  ///< of kPageTokens each, shared by all slots
  DType cache_type = DType::kF16;
  int drafts = 0;  ///< how many tokens a sequence can take back
  bool draft_head = false;
  KvOptions kv;

  /// The most rows of a run that go to the delta rule's journal.
  int longest_run() const { return 1 + drafts; }
  /// The most tokens that are in the journal alone. Past 8, applying them in every step costs more
  /// than storing the state less often saves.
  int longest_lag() const { return std::max(8, longest_run()); }
};

DeltaHeads delta_heads(const GatedDeltaConfig& config);

/// The draft head is the layer after the last.
bool has_attention(const ModelConfig& config, int layer);

/// But for the codec's tables, the memory needs no initial contents.
LayerState place_layer_state(const ModelConfig& config, int layer, const StateShape& shape,
                             Pieces& memory);
std::vector<LayerState> place_state(const ModelConfig& config, const StateShape& shape,
                                    Pieces& memory);

/// Stretches of a back end's memory. Their number and sizes are the same for every page or slot.
using ByteRanges = std::vector<std::span<std::byte>>;

size_t total_bytes(const ByteRanges& ranges);

/// All that a page holds, in every plane of every layer.
ByteRanges page_ranges(std::span<const LayerState> layers, int page);
/// All that a slot keeps outside the pages, which is nothing in some models. With its pages,
/// and once its journals have been replayed, this is enough to continue a sequence.
ByteRanges slot_ranges(const ModelConfig& config, std::span<const LayerState> layers, int slot);
/// Names and versions what those ranges hold. For one model, bytes saved under a name may be
/// restored wherever the name is the same.
std::string state_format(const StateShape& shape);

/// Bytes of cache and state that decoding the token at `position` reads and writes.
size_t state_bytes_per_token(const ModelConfig& config, const StateShape& shape, int position);

}  // namespace godwit
