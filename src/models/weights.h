// A model's weights, on a back end.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "backends/backend.h"
#include "core/progress.h"
#include "models/checkpoint.h"

namespace godwit {

/// What turns the residual into a block's input: a norm, or with `down` a hyper-connection.
struct InputWeights {
  const float* gain = nullptr;
  Weight down, up, inject;
};

struct GatedDeltaWeights {
  Weight qkv, gate, a, b, out;
  const float* conv = nullptr;
  const float* decay_rate = nullptr;
  const float* a_bias = nullptr;
  const float* gain = nullptr;
};

struct AttentionWeights {
  Weight q, k, v, out;
  const float* q_gain = nullptr;
  const float* k_gain = nullptr;
  Weight index_q, index_k;
  const float* index_q_gain = nullptr;
  const float* index_k_gain = nullptr;
};

struct MoeWeights {
  Weight router, shared_gate;
  SwiGlu<ExpertWeights> routed;
  SwiGlu<Weight> shared;
};

struct PleWeights {
  NgramHash hash;
  NgramTable embeddings;
  Weight key, value;
  const float* key_gain = nullptr;
  const float* query_gain = nullptr;
  const float* conv_gain = nullptr;
  const float* conv = nullptr;
};

struct LayerWeights {
  std::optional<PleWeights> ple;
  InputWeights mixer_input;
  std::variant<AttentionWeights, GatedDeltaWeights> mixer;
  InputWeights mlp_input;
  std::variant<SwiGlu<Weight>, MoeWeights> mlp;
};

/// The multi-token prediction layer. It shares the trunk's embedding and output matrices.
struct DraftHeadWeights {
  const float* embedding_gain = nullptr;
  const float* hidden_gain = nullptr;
  Weight embedding, hidden;
  LayerWeights layer;
  InputWeights head_input;
};

/// Where a layer's routed experts lie.
struct LayerExperts {
  static constexpr int kStacks = 3;

  /// One matrix of every expert.
  struct Stack {
    const void* const* table = nullptr;    ///< see ExpertWeights
    size_t bytes = 0;                      ///< from one matrix to the next
    WeightType type = WeightType::kF32;    ///< on the device
    std::vector<const std::byte*> pinned;  ///< by expert, if the layer is offloaded
    std::vector<StoredMatrix> mapped;      ///< in place of `pinned`: see LoadOptions
  };

  std::array<Stack, kStacks> stacks;  ///< gate, up and down

  /// Of one expert.
  size_t bytes() const { return stacks[0].bytes + stacks[1].bytes + stacks[2].bytes; }
};

struct WeightSizes {
  size_t device_bytes = 0;       ///< if nothing is offloaded
  size_t draft_head_bytes = 0;   ///< part of `device_bytes`
  size_t ngram_table_bytes = 0;  ///< in host memory
  size_t bytes_per_token = 0;    ///< what decoding one token reads, caches and state aside
};

struct Model {
  ModelConfig config;
  Weight embedding;
  Rope rope;
  std::vector<LayerWeights> layers;
  InputWeights head_input;
  Weight head;
  std::optional<DraftHeadWeights> draft_head;

  std::vector<LayerExperts> experts;  ///< by layer, the draft head's last; empty in a dense model
  WeightSizes sizes;
  std::vector<std::shared_ptr<const void>> storage;

  /// What one expert from each of the first `layer_count` layers takes.
  size_t bytes_per_expert(int layer_count) const;
};

struct LoadOptions {
  /// Q8_0 or Q4_0, for the large matrices that are stored in more bits than that.
  std::optional<WeightType> quantize;
  /// Replaces the file's YaRN factor.
  std::optional<double> yarn_factor;
  /// Copies the n-gram table to pinned memory instead of reading it where it is mapped.
  bool pin_ngram_table = false;
  /// Loads the draft head too, if there is one.
  bool draft_head = false;
  /// The routed experts of so many layers, from the first, go to pinned memory. Their tables lead
  /// there, so the model runs as it is, and faster with a cache.
  int offloaded_layers = 0;
  /// Those experts stay in their files instead, unread. Their tables lead nowhere, so the model
  /// runs only in an engine, which packs each one when it is chosen.
  bool maps_experts = false;
  /// The token embedding goes to pinned memory too, unless it is also the head.
  bool offloads_embedding = false;
  int threads = 0;
};

/// The matrix with its rows in one piece, and quantised to `type` if that is not its own.
StoredMatrix ready_to_pack(const StoredMatrix& stored, WeightType type, ThreadPool& pool);
/// Backend::pack_all, after throwing for a matrix with a weight that is NaN or infinite.
void check_and_pack(Backend& backend, std::span<const Placement> placements, ThreadPool& pool);

/// Checks every tensor's name, shape and type without reading weights or allocating. The result
/// has sizes, and addresses that are good only for measuring programs.
Model outline_model(const Checkpoint& checkpoint, const Backend& backend,
                    const LoadOptions& options);

Model load_model(const Checkpoint& checkpoint, Backend& backend, const LoadOptions& options,
                 const Progress& progress = {});

}  // namespace godwit
