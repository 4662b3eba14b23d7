#include "models/state.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "models/kv_basis.h"

namespace godwit {
namespace {

size_t delta_elements(const GatedDeltaConfig& delta) {
  return size_t{1} * delta.value_heads * delta.key_dim * delta.value_dim;
}

/// On average, a token reads the state and half of the journal, writes an entry, and has its share
/// of storing the state.
size_t delta_bytes_per_token(const GatedDeltaConfig& delta, size_t lag) {
  const size_t state = delta_elements(delta);
  const size_t entry = DeltaJournal::entry_width(delta_heads(delta));
  return sizeof(float) * (state + state / lag + entry * (lag + 3) / 2);
}

/// Adds item `index` of a pool whose items have `bytes` each, if there is such a pool.
void add_range(ByteRanges& ranges, void* pool, int index, size_t bytes) {
  if (pool) ranges.emplace_back(static_cast<std::byte*>(pool) + index * bytes, bytes);
}

Window window_of(const StateShape& shape) {
  constexpr int kFirstTokens = 4;
  if (shape.kv.window == 0) return {};
  const auto half = static_cast<int>(std::bit_floor(static_cast<unsigned>(shape.kv.window)) / 2);
  const int grain = std::clamp(half, 1, kChunkTokens);
  const int span = shape.kv.window / grain * grain;
  return {.first = kFirstTokens, .span = span, .grain = grain, .ring = span + shape.drafts};
}

size_t kept_bytes(const Window& window, Tensor entries) {
  entries.rows = window.first + window.ring;
  return entries.bytes();
}

size_t page_bytes(const CachePlane& plane) {
  return plane.entry_bytes() * plane.heads << plane.page_shift;
}

void place_codec(LayerState& state, const AttentionConfig& attention, const StateShape& shape,
                 Pieces& memory) {
  state.exact.window = window_of(shape);
  for (ExactEntries* side : {&state.exact.keys, &state.exact.values}) {
    side->fresh = {.type = shape.cache_type, .cols = attention.kv_heads * attention.head_dim};
    const size_t bytes = kept_bytes(state.exact.window, side->fresh);
    if (bytes > 0) side->kept = memory.take(shape.slots * bytes);
  }
  state.codec_tables = memory.take<float>(codec_table_floats(attention, shape.kv.type));
  state.codec = codec_over(attention, shape.kv.type, state.codec_tables);
}

}  // namespace

DeltaHeads delta_heads(const GatedDeltaConfig& config) {
  return {config.key_heads, config.value_heads, config.key_dim, config.value_dim,
          config.tiled_heads};
}

bool has_attention(const ModelConfig& config, int layer) {
  return layer >= std::ssize(config.layers) || config.layers[layer] == TokenMixer::kAttention;
}

LayerState place_layer_state(const ModelConfig& config, int layer, const StateShape& shape,
                             Pieces& memory) {
  const auto plane = [&](int heads, int dim, unsigned entries, RecordFormat format = {}) {
    CachePlane made{nullptr, shape.cache_type, heads, dim, std::countr_zero(entries), format};
    made.data = memory.take(shape.pages * page_bytes(made));
    return made;
  };
  const auto ring = [&](int length, int width) {
    return History{memory.take<float>(size_t{1} * shape.slots * length * width), length, width};
  };
  // The spare row lets a decode kernel store the newest input while the oldest is being read.
  const auto history = [&](int reach, int width) { return ring(reach + 1 + shape.drafts, width); };

  LayerState state;
  if (config.ple && config.ple->layer == layer) {
    state.ple_conv = history((config.ple->conv_taps - 1) * config.ple->ngram_size,
                             config.streams() * config.hidden_size);
  }
  if (!has_attention(config, layer)) {
    const GatedDeltaConfig& delta = config.gated_delta.value();
    state.conv = history(delta.conv_taps - 1, delta.qkv_width());
    state.delta = memory.take<float>(delta_elements(delta) * shape.slots);
    state.journal = ring(shape.longest_lag() + shape.longest_run(),
                         DeltaJournal::entry_width(delta_heads(delta)));
    return state;
  }
  const AttentionConfig& attention = config.attention;
  const RecordFormats formats = formats_of(shape.kv.type);
  state.keys = plane(attention.kv_heads, attention.head_dim, kPageTokens, formats.keys);
  state.values = plane(attention.kv_heads, attention.head_dim, kPageTokens, formats.values);
  if (shape.kv.compresses()) place_codec(state, attention, shape, memory);
  if (const auto& indexer = config.indexer) {
    state.block_keys = plane(1, indexer->head_dim, kPageTokens / indexer->block_tokens);
    state.pending_index_keys = history(indexer->block_tokens - 1, indexer->head_dim);
  }
  return state;
}

std::vector<LayerState> place_state(const ModelConfig& config, const StateShape& shape,
                                    Pieces& memory) {
  std::vector<LayerState> layers(config.layers.size() + (shape.draft_head ? 1 : 0));
  for (int layer = 0; LayerState& state : layers) {
    state = place_layer_state(config, layer++, shape, memory);
  }
  return layers;
}

size_t total_bytes(const ByteRanges& ranges) {
  size_t bytes = 0;
  for (const auto range : ranges) bytes += range.size();
  return bytes;
}

ByteRanges page_ranges(std::span<const LayerState> layers, int page) {
  ByteRanges ranges;
  for (const LayerState& layer : layers) {
    for (const CachePlane& plane : {layer.keys, layer.values, layer.block_keys}) {
      add_range(ranges, plane.data, page, page_bytes(plane));
    }
  }
  return ranges;
}

ByteRanges slot_ranges(const ModelConfig& config, std::span<const LayerState> layers, int slot) {
  const size_t delta = delta_elements(config.gated_delta.value_or(GatedDeltaConfig{}));
  ByteRanges ranges;
  for (const LayerState& layer : layers) {
    for (const History& history : {layer.pending_index_keys, layer.conv, layer.ple_conv}) {
      add_range(ranges, history.data, slot, sizeof(float) * history.length * history.width);
    }
    for (const ExactEntries& side : {layer.exact.keys, layer.exact.values}) {
      add_range(ranges, side.kept, slot, kept_bytes(layer.exact.window, side.fresh));
    }
    add_range(ranges, layer.delta, slot, sizeof(float) * delta);
  }
  return ranges;
}

std::string state_format(const StateShape& shape) {
  const std::string codec =
      shape.kv.compresses() ? fmt::format(" {} window={}", name_of(shape.kv.type), shape.kv.window)
                            : "";
  return fmt::format("{}.v1{} drafts={}{}", shape.cache_type == DType::kF16 ? "f16" : "f32", codec,
                     shape.drafts, shape.draft_head ? " head" : "");
}

size_t state_bytes_per_token(const ModelConfig& config, const StateShape& shape, int position) {
  size_t visible = position + 1;
  size_t index_elements = 0;
  if (const auto& indexer = config.indexer) {
    const size_t blocks = visible / indexer->block_tokens;
    const size_t dropped = blocks - std::min<size_t>(blocks, indexer->top_blocks);
    visible -= dropped * indexer->block_tokens;
    index_elements = dropped > 0 ? blocks * indexer->head_dim : 0;
  }
  const int dim = config.attention.head_dim;
  const size_t element = element_bytes(shape.cache_type);
  const auto [keys, values] = formats_of(shape.kv.type);
  const size_t head_bytes = keys ? keys.bytes(dim) + values.bytes(dim) : 2 * element * dim;

  size_t bytes = 0;
  for (const TokenMixer mixer : config.layers) {
    bytes += mixer == TokenMixer::kAttention
                 ? visible * config.attention.kv_heads * head_bytes + index_elements * element
                 : delta_bytes_per_token(config.gated_delta.value(), shape.longest_lag());
  }
  return bytes;
}

}  // namespace godwit
