// Small random models, and a back end that tests can watch and tamper with.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "backends/devices.h"
#include "core/support.h"
#include "engine/memory_plan.h"

namespace godwit {

/// Attention alone: it has no recurrent state.
inline ModelConfig dense_config() {
  return {.vocab_size = 512,
          .hidden_size = 128,
          .trained_context = 4096,
          .layers = {TokenMixer::kAttention, TokenMixer::kAttention},
          .rope = {.dims = 64},
          .attention = {.heads = 2, .kv_heads = 1, .head_dim = 64},
          .feed_forward_width = 128};
}

/// Every kind of state. Selection drops blocks from the 68th token on.
inline ModelConfig hybrid_config() {
  ModelConfig config = dense_config();
  config.architecture = Architecture::kQwen4Exp;
  config.layers.front() = TokenMixer::kGatedDelta;
  config.attention = {.heads = 2, .kv_heads = 1, .head_dim = 128, .qk_norm = true, .gated = true};
  config.moe = {.experts = 8, .experts_used = 3, .width = 64, .shared_width = 64};
  config.gated_delta = {
      .key_heads = 1, .value_heads = 2, .key_dim = 128, .value_dim = 128, .conv_taps = 4};
  config.indexer = {.heads = 4, .head_dim = 128, .block_tokens = 4, .top_blocks = 16};
  config.hyper_connections = {.streams = 4, .rank = 32};
  config.ple = {.layer = 1,
                .ngram_size = 3,
                .heads_per_ngram = 1,
                .row_width = 32,
                .conv_taps = 4,
                .table_rows = 204,
                .multipliers = {1000003, 7919, 104729},
                .head_sizes = {101, 103},
                .head_offsets = {0, 101}};
  return config;
}

/// Passes everything on to a real back end.
class WatchedBackend : public Backend {
 public:
  struct Counts {
    size_t allocated = 0, uploads = 0, downloaded = 0, compiles = 0, runs = 0, relayed = 0;
  };

  explicit WatchedBackend(DeviceKind device)
      : real_(open_backend({.device = device, .threads = 1})) {}

  Counts counts;
  bool can_pin = true;
  std::optional<bool> relays;  ///< tokens; through the host, if the real one cannot
  size_t allocation_cap = SIZE_MAX;
  std::optional<size_t> posing_as_gpu_with;  ///< free bytes
  size_t posed_overhead = 0;  ///< in place of the real one, which other processes can move
  std::function<void(std::vector<Op>&)> tamper;  ///< sees each program before it is compiled

  std::string name() const override { return real_->name(); }
  bool is_host() const override { return !posing_as_gpu_with && real_->is_host(); }
  size_t free_bytes() const override { return posing_as_gpu_with.value_or(real_->free_bytes()); }
  size_t overhead_bytes() const override { return posed_overhead; }
  Numerics numerics(Precision precision) const override { return real_->numerics(precision); }
  size_t largest_allocation() const override {
    return std::min(allocation_cap, real_->largest_allocation());
  }

  Buffer allocate(size_t bytes) override {
    EXPECT_LE(bytes, allocation_cap);
    counts.allocated += bytes;
    return real_->allocate(bytes);
  }
  Buffer allocate_pinned(size_t bytes) override {
    require(can_pin, "no memory is left to pin");
    EXPECT_LE(bytes, allocation_cap);
    return real_->allocate_pinned(bytes);
  }
  const void* address_of(const void* pinned) const override { return real_->address_of(pinned); }
  void upload(void* to, const void* from, size_t bytes) override {
    ++counts.uploads;
    real_->upload(to, from, bytes);
  }
  void download(void* to, const void* from, size_t bytes) override {
    counts.downloaded += bytes;
    real_->download(to, from, bytes);
  }

  void copy_all(std::span<const Transfer> transfers) override { real_->copy_all(transfers); }
  void copy_aside(std::span<const Transfer> transfers) override { real_->copy_aside(transfers); }
  void join_copies() override { real_->join_copies(); }

  bool relays_tokens() const override { return relays.value_or(real_->relays_tokens()); }
  void relay_tokens(const int32_t* drawn, int count, int32_t* pinned, Row* rows) override {
    counts.relayed += count;
    if (real_->relays_tokens()) return real_->relay_tokens(drawn, count, pinned, rows);
    real_->download(pinned, drawn, count * sizeof(int32_t));
    for (int i = 0; rows && i < count; ++i) {
      const int32_t token = std::max(pinned[i], 0);
      real_->upload(&rows[i].token, &token, sizeof(token));
    }
  }
  void await_relay() override { real_->await_relay(); }

  size_t packed_bytes(const MatrixShape& of) const override { return real_->packed_bytes(of); }
  void pack(const StoredMatrix& matrix, void* to) override { real_->pack(matrix, to); }
  void pack_random(const MatrixShape& shape, RandomWeights random, void* to) override {
    real_->pack_random(shape, random, to);
  }
  void fill_random(const MatrixShape& shape, RandomWeights random, std::byte* pinned) override {
    real_->fill_random(shape, random, pinned);
  }

  size_t workspace_bytes(std::span<const Op> ops) const override {
    return real_->workspace_bytes(ops);
  }
  std::unique_ptr<Executable> compile(std::span<const Op> ops, void* workspace) override {
    ++counts.compiles;
    std::vector<Op> copy(ops.begin(), ops.end());
    if (tamper) tamper(copy);
    return std::make_unique<Counted>(real_->compile(copy, workspace), counts.runs);
  }

 private:
  class Counted final : public Executable {
   public:
    Counted(std::unique_ptr<Executable> real, size_t& runs) : real_(std::move(real)), runs_(runs) {}
    void run() override {
      ++runs_;
      real_->run();
    }

   private:
    std::unique_ptr<Executable> real_;
    size_t& runs_;
  };

  std::unique_ptr<Backend> real_;
};

}  // namespace godwit
