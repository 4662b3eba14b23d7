#include "models/weights.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "models/weight_loader.h"

namespace godwit {
namespace {

using Role = WeightLoader::Role;

/// Asks a loader for each tensor of an architecture, by name and shape.
class Describer {
 public:
  Describer(const ModelConfig& config, WeightLoader& loader)
      : config_(config),
        loader_(loader),
        hidden_(config.hidden_size),
        residual_(hidden_ * config.streams()) {}

  Model model(bool with_draft_head) {
    Model model{.config = config_};
    const RopeFrequencies rope = rope_frequencies(config_.rope);
    model.rope = {loader_.constants(rope.radians_per_position), config_.rope.dims / 2,
                  rope.amplitude};
    for (size_t index = 0; index < config_.layers.size(); ++index) {
      model.layers.push_back(layer(static_cast<int>(index), config_.layers[index]));
    }
    prefix_.clear();
    model.head_input = input("output", "output_hc", /*injects=*/false);
    model.head = matrix(config_.tied_embeddings ? "token_embd" : "output", config_.vocab_size,
                        hidden_, Role::kSensitive);
    model.embedding = config_.tied_embeddings
                          ? model.head
                          : loader_.lookup_matrix("token_embd.weight", config_.vocab_size, hidden_);
    model.sizes = loader_.sizes();
    if (with_draft_head && config_.mtp_layers > 0) {
      model.draft_head = draft_head();
      model.sizes.draft_head_bytes = loader_.sizes().device_bytes - model.sizes.device_bytes;
      model.sizes.device_bytes += model.sizes.draft_head_bytes;
    }
    model.experts = loader_.layer_experts();
    return model;
  }

 private:
  Weight matrix(const std::string& name, int64_t rows, int64_t cols, Role role = Role::kBulk) {
    return loader_.matrix(prefix_ + name + ".weight", rows, cols, role);
  }

  const float* values(const std::string& name, int64_t count) {
    return loader_.values(prefix_ + name + ".weight", count);
  }

  DraftHeadWeights draft_head() {
    DraftHeadWeights head{
        .layer = layer(static_cast<int>(config_.layers.size()), TokenMixer::kAttention)};
    prefix_ += "nextn.";
    head.embedding_gain = values("enorm", hidden_);
    head.hidden_gain = values("hnorm", residual_);
    head.embedding = matrix("e_proj", hidden_, hidden_, Role::kSensitive);
    head.hidden = matrix("h_proj", hidden_, hidden_, Role::kSensitive);
    head.head_input = input("shared_head", "hc_head", /*injects=*/false);
    return head;
  }

  LayerWeights layer(int index, TokenMixer mixer) {
    prefix_ = "blk." + std::to_string(index) + ".";
    LayerWeights layer;
    if (config_.ple && config_.ple->layer == index) layer.ple = ple(*config_.ple);
    layer.mixer_input = input("attn", "hc_attn");
    if (mixer == TokenMixer::kGatedDelta) {
      layer.mixer = gated_delta(config_.gated_delta.value());
    } else {
      layer.mixer = attention(config_.attention);
    }
    layer.mlp_input = input("ffn", "hc_ffn");
    if (config_.moe) {
      layer.mlp = moe(*config_.moe);
    } else {
      layer.mlp = swiglu("", config_.feed_forward_width);
    }
    return layer;
  }

  InputWeights input(const std::string& plain, const std::string& hyper, bool injects = true) {
    if (!config_.hyper_connections) return {.gain = values(plain + "_norm", hidden_)};
    const auto [streams, rank] = *config_.hyper_connections;
    return {
        .gain = values(hyper + "_norm", residual_),
        .down = matrix(hyper + "_down", rank, residual_, Role::kSensitive),
        .up = matrix(hyper + "_up", residual_, rank, Role::kSensitive),
        .inject = injects ? matrix(hyper + "_inject", streams, residual_, Role::kExact) : Weight{}};
  }

  GatedDeltaWeights gated_delta(const GatedDeltaConfig& delta) {
    const int64_t width = int64_t{delta.value_heads} * delta.value_dim;
    return {.qkv = matrix("attn_qkv", delta.qkv_width(), hidden_),
            .gate = matrix("attn_gate", width, hidden_),
            .a = matrix("ssm_alpha", delta.value_heads, hidden_, Role::kExact),
            .b = matrix("ssm_beta", delta.value_heads, hidden_, Role::kExact),
            .out = matrix("ssm_out", hidden_, width),
            .conv = values("ssm_conv1d", int64_t{delta.qkv_width()} * delta.conv_taps),
            .decay_rate = loader_.values(prefix_ + "ssm_a", delta.value_heads),
            .a_bias = loader_.values(prefix_ + "ssm_dt.bias", delta.value_heads),
            .gain = values("ssm_norm", delta.value_dim)};
  }

  AttentionWeights attention(const AttentionConfig& attention) {
    const int64_t width = int64_t{attention.heads} * attention.head_dim;
    const int64_t kv_width = int64_t{attention.kv_heads} * attention.head_dim;
    AttentionWeights weights{.q = matrix("attn_q", attention.gated ? 2 * width : width, hidden_),
                             .k = matrix("attn_k", kv_width, hidden_),
                             .v = matrix("attn_v", kv_width, hidden_),
                             .out = matrix("attn_output", hidden_, width)};
    if (attention.qk_norm) {
      weights.q_gain = values("attn_q_norm", attention.head_dim);
      weights.k_gain = values("attn_k_norm", attention.head_dim);
    }
    if (const auto& indexer = config_.indexer) {
      const int64_t dim = indexer->head_dim;
      weights.index_q = matrix("indexer.q_proj", indexer->heads * dim, hidden_, Role::kExact);
      weights.index_k = matrix("indexer.k_proj", dim, hidden_, Role::kExact);
      weights.index_q_gain = values("indexer.q_norm", dim);
      weights.index_k_gain = values("indexer.k_norm", dim);
    }
    return weights;
  }

  SwiGlu<Weight> swiglu(const std::string& suffix, int64_t width) {
    return {.gate = matrix("ffn_gate" + suffix, width, hidden_),
            .up = matrix("ffn_up" + suffix, width, hidden_),
            .down = matrix("ffn_down" + suffix, hidden_, width)};
  }

  MoeWeights moe(const MoeConfig& moe) {
    return {.router = matrix("ffn_gate_inp", moe.experts, hidden_, Role::kExact),
            .shared_gate = matrix("ffn_gate_inp_shexp", 1, hidden_, Role::kExact),
            .routed = loader_.experts(prefix_, moe.width, hidden_),
            .shared = swiglu("_shexp", moe.shared_width)};
  }

  PleWeights ple(const PleConfig& ple) {
    NgramHash hash{.size = ple.ngram_size,
                   .heads = ple.heads(),
                   .boundary_token = ple.boundary_token,
                   .head_sizes = loader_.constants(ple.head_sizes),
                   .head_offsets = loader_.constants(ple.head_offsets)};
    std::copy_n(ple.multipliers.begin(), ple.ngram_size, hash.multipliers);
    const int64_t width = int64_t{ple.heads()} * ple.row_width;
    return {.hash = hash,
            .embeddings = loader_.ngram_table(),
            .key = matrix("ple_key", residual_, width),
            .value = matrix("ple_value", hidden_, width),
            .key_gain = values("ple_norm_key", residual_),
            .query_gain = values("ple_norm_query", residual_),
            .conv_gain = values("ple_norm_conv", residual_),
            .conv = values("ple_conv1d", residual_ * ple.conv_taps)};
  }

  const ModelConfig& config_;
  WeightLoader& loader_;
  int64_t hidden_;
  int64_t residual_;
  std::string prefix_;
};

ModelConfig with_options(ModelConfig config, const LoadOptions& options) {
  if (!options.yarn_factor) return config;
  auto& yarn = config.rope.yarn;
  if (!yarn) yarn = RopeConfig::Yarn{.original_context = config.trained_context};
  yarn->factor = *options.yarn_factor;
  yarn->attention_factor.reset();
  config.trained_context = std::llround(yarn->factor * static_cast<double>(yarn->original_context));
  return config;
}

Model describe(const Checkpoint& checkpoint, const LoadOptions& options, WeightLoader& loader) {
  return Describer(with_options(checkpoint.config(), options), loader).model(options.draft_head);
}

}  // namespace

size_t Model::bytes_per_expert(int layer_count) const {
  size_t bytes = 0;
  for (int layer = 0; layer < layer_count; ++layer) bytes += experts.at(layer).bytes();
  return bytes;
}

Model outline_model(const Checkpoint& checkpoint, const Backend& backend,
                    const LoadOptions& options) {
  WeightMemory counter;
  WeightLoader loader(checkpoint, backend, options, counter);
  return describe(checkpoint, options, loader);
}

Model load_model(const Checkpoint& checkpoint, Backend& backend, const LoadOptions& options,
                 const Progress& progress) {
  WeightMemory counter{Pieces(backend.largest_allocation()), Pieces(backend.largest_allocation())};
  WeightLoader outliner(checkpoint, backend, options, counter);
  describe(checkpoint, options, outliner);

  const auto memory = std::make_shared<WeightMemory>(
      WeightMemory{counter.device.allocate(backend), counter.pinned.allocate_pinned(backend)});
  WeightLoader loader(checkpoint, backend, options, *memory);
  Model model = describe(checkpoint, options, loader);
  if (options.offloads_embedding && !model.config.tied_embeddings) {
    model.embedding.data = backend.address_of(model.embedding.data);
  }
  model.storage = {memory, loader.transfer(backend, progress)};
  return model;
}

}  // namespace godwit
