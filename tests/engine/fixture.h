// An engine over a small model, on each kind of device.
#pragma once

#include "engine/batcher.h"
#include "engine/generate.h"
#include "engine/prefill.h"
#include "engine/random_tokens.h"
#include "engine/support.h"
#include "models/random_checkpoint.h"

namespace godwit {

using Tokens = std::vector<int32_t>;

inline constexpr Sampler kSampler{.seed = 7, .temperature = 1, .top_k = 20, .top_p = 0.95f};

/// The logits of one row of the latest step.
inline std::vector<float> logits_of(Engine& engine, int row) {
  std::vector<float> logits(engine.config().vocab_size);
  engine.logits(row, logits);
  return logits;
}

inline std::vector<float> decode(Engine& engine, int slot, int32_t token) {
  const Feed feed{slot, {&token, 1}};
  engine.step(Phase::kDecode, {&feed, 1});
  return logits_of(engine, 0);
}

inline constexpr Sampler kPenalised{.seed = 3,
                                    .temperature = 0.7f,
                                    .top_k = 40,
                                    .top_p = 0.9f,
                                    .min_p = 0.02f,
                                    .repetition_penalty = 1.1f,
                                    .presence_penalty = 0.3f,
                                    .frequency_penalty = 0.1f};

inline ModelConfig with_head(ModelConfig config) {
  config.mtp_layers = 1;
  return config;
}

inline Tokens operator+(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

struct Reply : Generation {
  Tokens tokens;
  std::vector<float> odds;  ///< every logprob, if they were asked for
  bool finished = false;
};

/// A TokenRequest that can be copied.
struct Request {
  Tokens prompt;
  Sampler sampler;
  Tokens stop_tokens;
  int max_tokens = kMaxContext;
  std::vector<int> boundaries;
  std::optional<int> logprobs;
  bool repeatable = false;
  std::function<std::unique_ptr<Constraint>()> constraint;
  std::stop_token cancel;

  TokenRequest into(Reply& reply) const {
    const auto on_token = [&reply](const DrawnToken& drawn) {
      reply.tokens.push_back(drawn.token);
      if (drawn.logprob != 0) reply.odds.push_back(drawn.logprob);
      for (const TokenLogprob& each : drawn.likeliest) reply.odds.push_back(each.logprob);
      return true;
    };
    const auto on_finish = [&reply](const Generation& generation) {
      EXPECT_FALSE(std::exchange(reply.finished, true));
      static_cast<Generation&>(reply) = generation;
    };
    return {.prompt = prompt,
            .boundaries = boundaries,
            .sampler = sampler,
            .stop_tokens = stop_tokens,
            .max_tokens = max_tokens,
            .logprobs = logprobs,
            .constraint = constraint ? constraint() : nullptr,
            .repeatable = repeatable,
            .cancel = cancel,
            .on_token = on_token,
            .on_finish = on_finish};
  }
};

inline std::vector<Reply> replies_to(Batcher& batcher, const std::vector<Request>& requests) {
  std::vector<Reply> replies(requests.size());
  for (size_t i = 0; const Request& request : requests) {
    batcher.add(batcher.make_job(request.into(replies[i++])));
  }
  batcher.drain();
  return replies;
}

inline Reply reply_to(Batcher& batcher, const Request& request) {
  return replies_to(batcher, {request}).front();
}

/// With no prefix cache.
inline Reply reply_to(Engine& engine, const Request& request) {
  Batcher batcher(engine, {.cache = {.enabled = false}});
  return reply_to(batcher, request);
}

class EngineFixture : public testing::TestWithParam<DeviceKind> {
 protected:
  void SetUp() override {
    try {
      backend_ = std::make_unique<WatchedBackend>(GetParam());
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
    load(hybrid_config());
  }

  void load(const Checkpoint& checkpoint) {
    model_ = load_model(checkpoint, *backend_, {.draft_head = true, .threads = 1});
  }
  void load(const ModelConfig& config) { load(*make_random_checkpoint(config, "q8_0")); }

  MemoryPlan plan(PlanOptions options) const {
    options.context = options.context.value_or(256);
    return plan_memory(model_, *backend_, options);
  }

  Engine make_engine(const PlanOptions& options = {}) {
    return {*backend_, model_, plan(options), "the-model"};
  }

  std::unique_ptr<WatchedBackend> backend_;
  Model model_;
  RandomTokens deck_{512};
};

#define GODWIT_ON_EACH_DEVICE(suite)                                                        \
  INSTANTIATE_TEST_SUITE_P(On, suite, testing::Values(DeviceKind::kCpu, DeviceKind::kCuda), \
                           [](const auto& run) { return run.index == 0 ? "cpu" : "cuda"; })

}  // namespace godwit
