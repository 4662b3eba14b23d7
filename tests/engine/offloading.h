// A model whose experts can be offloaded, and requests that exercise it.
#pragma once

#include "engine/serving.h"

namespace godwit {

/// Three layers and a draft head, whose experts have three sizes in the mix "ud-q4_k_xl".
inline ModelConfig offload_config() {
  ModelConfig config = with_head(hybrid_config());
  config.layers.push_back(TokenMixer::kGatedDelta);
  config.moe->experts = 16;
  return config;
}

inline std::unique_ptr<Checkpoint> mixed_checkpoint() {
  return make_random_checkpoint(offload_config(), "ud-q4_k_xl");
}

/// A random checkpoint whose experts have bytes behind them, as a file's do.
class StoredExperts final : public Checkpoint {
 public:
  bool is_damaged = false;

  const ModelConfig& config() const override { return random_->config(); }
  StoredMatrix matrix(const std::string& name, int64_t rows, int64_t cols) const override {
    return random_->matrix(name, rows, cols);
  }
  std::vector<StoredMatrix> experts(const std::string& name, int count, int64_t rows,
                                    int64_t cols) const override {
    ThreadPool pool(1);
    std::vector<StoredMatrix> matrices = random_->experts(name, count, rows, cols);
    for (StoredMatrix& matrix : matrices) {
      matrix = random_matrix(matrix, random_->recipe(matrix).value(), pool);
      // All ones is a NaN as a scale and as a weight.
      if (is_damaged)
        std::fill_n(const_cast<std::byte*>(matrix.data), matrix.bytes(), std::byte{0xff});
    }
    return matrices;
  }
  std::vector<float> values(const std::string& name, int64_t count) const override {
    return random_->values(name, count);
  }
  std::vector<StoredMatrix> ngram_table() const override { return random_->ngram_table(); }
  std::optional<RandomWeights> recipe(const StoredMatrix& matrix) const override {
    return matrix.data ? std::nullopt : random_->recipe(matrix);
  }

 private:
  std::unique_ptr<Checkpoint> random_ = mixed_checkpoint();
};

/// A batch of long and short prompts, and then one that goes on from the prefix cache.
inline std::vector<Reply> serve(Engine& engine, int max_tokens) {
  RandomTokens deck(500);
  const Tokens shared = deck.take(70);
  std::vector<Request> requests;
  for (const Tokens& prompt : {shared + deck.take(3), deck.take(4), shared + deck.take(9)}) {
    requests.push_back(
        {.prompt = prompt, .sampler = kSampler, .max_tokens = max_tokens, .logprobs = 2});
  }
  Batcher batcher(engine, {.cache = {.host_bytes = 1 << 26}});
  std::vector<Reply> replies = replies_to(batcher, {requests[0], requests[1]});
  replies.push_back(reply_to(batcher, requests[2]));
  return replies;
}

}  // namespace godwit
