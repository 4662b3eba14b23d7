#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "core/file.h"
#include "engine/benchmark.h"
#include "engine/fixture.h"
#include "engine/trained_model.h"

namespace godwit {
namespace {

class Drafting : public EngineFixture {
 protected:
  Tokens plain_reply(const Request& request, int context = 256) {
    Engine engine = make_engine({.context = context, .drafts = 0});
    return reply_to(engine, request).tokens;
  }

  /// Draws the reply with drafts taken from `truth`, but for one that is made wrong: the first in
  /// one step, the second in the next, and so on through none.
  static Tokens reply_with_rejections(Engine& engine, const Request& request, const Tokens& truth) {
    const size_t depth = engine.capacity().drafts;
    engine.set_sampler(0, request.sampler, request.prompt);
    Tokens reply = {prefill(engine, {0, request.prompt, true}).value()};
    for (size_t step = 0; reply.size() < truth.size(); ++step) {
      const auto rest = std::span(truth).subspan(reply.size() - 1);
      Tokens fed(rest.begin(), rest.begin() + std::min<int64_t>(1 + depth, std::ssize(rest) - 1));
      const size_t wrong = std::min(1 + step % (1 + depth), fed.size());
      if (wrong < fed.size()) fed[wrong] ^= 1;
      const Feed feed{0, fed, true, true};
      const auto drawn = engine.step(Phase::kDecode, {&feed, 1});
      EXPECT_EQ(drawn.size(), wrong);
      reply.insert(reply.end(), drawn.begin(), drawn.end());
    }
    return reply;
  }

  /// `count` tokens for each prompt, decoded together.
  static std::vector<Tokens> batch_replies(Engine& engine, const std::vector<Tokens>& prompts,
                                           int count) {
    std::vector<Request> requests(prompts.size(), {.max_tokens = count});
    for (size_t i = 0; Request& request : requests) request.prompt = prompts[i++];
    Batcher batcher(engine, {.cache = {.enabled = false}});
    std::vector<Tokens> tokens;
    for (const Reply& reply : replies_to(batcher, requests)) tokens.push_back(reply.tokens);
    return tokens;
  }
};

GODWIT_ON_EACH_DEVICE(Drafting);

TEST_P(Drafting, RejectionsLeaveNoTraceInAnyState) {
  const Tokens prompt = deck_.take(50);
  for (const ModelConfig& config : {with_head(hybrid_config()), dense_config()}) {
    load(config);
    for (const Sampler& sampler : {Sampler{}, kPenalised}) {
      const Request request{.prompt = prompt, .sampler = sampler, .max_tokens = 45};
      Engine plain = make_engine({.drafts = 0});
      const Tokens truth = reply_to(plain, request).tokens;
      reply_with_rejections(plain, request, truth);
      const std::vector<float> next_logits = decode(plain, 0, 5);
      for (const int depth : {1, 4, kMaxDrafts}) {
        Engine engine = make_engine({.drafts = depth});
        EXPECT_EQ(reply_with_rejections(engine, request, truth), truth) << depth;
        EXPECT_EQ(decode(engine, 0, 5), next_logits) << depth;
      }
    }
  }
}

TEST_P(Drafting, RejectionsLeaveNoTraceInACompressedCache) {
  using enum KvType;
  const Tokens prompt = deck_.take(50);
  const Request request{.prompt = prompt, .max_tokens = 45};
  for (const ModelConfig& config : {with_head(hybrid_config()), dense_config()}) {
    load(config);
    for (const KvOptions kv :
         {KvOptions{kQ8, 1}, {kTurbo, 8}, {kQjl, 0}, {kK4V4, 64}, {kK3V2, 4}}) {
      Engine plain = make_engine({.drafts = 0, .kv = kv});
      const Tokens truth = reply_to(plain, request).tokens;
      reply_with_rejections(plain, request, truth);
      Engine engine = make_engine({.drafts = 7, .kv = kv});
      EXPECT_EQ(reply_with_rejections(engine, request, truth), truth) << name_of(kv.type);
      EXPECT_EQ(decode(engine, 0, 5), decode(plain, 0, 5)) << name_of(kv.type);
    }
  }
}

TEST_P(Drafting, APrefillAndASnapshotStartFromTheKeptState) {
  load(with_head(hybrid_config()));
  const Tokens prompt = deck_.take(63);
  const Tokens more = deck_.take(9);
  const auto logits_after = [&](int drafts) {
    Engine engine = make_engine({.drafts = drafts});
    prefill(engine, {0, prompt});
    const Feed feed{0, std::span(more).first(1 + drafts), true, true};
    EXPECT_EQ(engine.step(Phase::kDecode, {&feed, 1}).size(), 1);
    const Snapshot saved = engine.snapshot(0);
    prefill(engine, {0, more});
    const std::vector<float> logits = logits_of(engine, 8);
    engine.restore(0, saved);
    prefill(engine, {0, more});
    EXPECT_EQ(logits_of(engine, 8), logits);
    return logits;
  };
  EXPECT_EQ(logits_after(3), logits_after(0));
}

TEST_P(Drafting, ARunTooLongForTheJournalSharesAStepWithDrafts) {
  const Tokens tokens = deck_.take(20);
  const std::span<const int32_t> all(tokens);
  Engine engine = make_engine({.slots = 8, .drafts = 2});
  Engine plain = make_engine({.slots = 2, .drafts = 0});
  for (const int slot : {0, 1}) {
    for (Engine* each : {&plain, &engine}) decode(*each, slot, 5);
  }
  const std::array<Feed, 2> feeds = {{{0, all.first(3), true, true}, {1, all}}};
  engine.step(Phase::kDecode, feeds);
  for (const int slot : {0, 1}) {
    for (const int32_t token : all.first(engine.sequences().length(slot) - 1))
      decode(plain, slot, token);
    EXPECT_EQ(decode(engine, slot, 6), decode(plain, slot, 6));
  }
}

TEST_P(Drafting, ADraftNeedsNoCopyOfTheDeltaRulesState) {
  const size_t copy = sizeof(float) * 2 * 128 * 128;
  EXPECT_LT(plan({.drafts = 7}).state - plan({.drafts = 0}).state, copy);
}

TEST_P(Drafting, StopsAtTheEndOfTheContextAndOfTheCache) {
  load(with_head(hybrid_config()));
  const Tokens prompt = deck_.take(55);
  const Request request{.prompt = prompt, .sampler = kSampler};
  Engine engine = make_engine({.context = 64, .drafts = 5});
  EXPECT_EQ(reply_to(engine, request).tokens, plain_reply(request, 64));

  // Two sequences fill their pages, and only one can have another.
  Engine shared = make_engine({.slots = 2, .cache_tokens = 320, .drafts = 5});
  const Tokens truth = plain_reply({.prompt = prompt, .max_tokens = 80});
  EXPECT_EQ(batch_replies(shared, {prompt, prompt}, 80), (std::vector{truth, truth}));
}

TEST_P(Drafting, RefusesWhatThePlanHasNoRoomFor) {
  load(with_head(hybrid_config()));
  Engine engine = make_engine({.slots = 2, .drafts = 2});
  const Tokens four = deck_.take(4);
  const Feed feed{0, four, true, true};
  EXPECT_ERROR(engine.step(Phase::kDecode, {&feed, 1}), "3 drafts are outside the plan");
  EXPECT_ERROR(engine.draft(std::vector<Lead>{{0, 1}}, 1), "follows only a decode step");
  decode(engine, 0, 5);
  EXPECT_ERROR(engine.draft(std::vector<Lead>{{0, 1}}, 3), "a depth from 1 to 2");
  EXPECT_ERROR(engine.draft(std::vector<Lead>{{1, 1}}, 1), "slot 1 did not end in the latest step");
  EXPECT_EQ(engine.draft(std::vector<Lead>{{0, 1}}, 2).size(), 2);
  EXPECT_EQ(engine.sequences().length(0), 1);
}

TEST_P(Drafting, ADamagedHeadCostsOnlySpeed) {
  load(with_head(hybrid_config()));
  const float nan = std::nanf("");
  backend_->upload(const_cast<float*>(model_.draft_head.value().hidden_gain), &nan, sizeof(nan));
  const Tokens prompt = deck_.take(70);
  const Request request{.prompt = prompt, .sampler = kSampler, .max_tokens = 20};
  Engine engine = make_engine({.drafts = 3});
  EXPECT_EQ(reply_to(engine, request).tokens, plain_reply(request));
}

TEST_P(Drafting, TheBenchmarkTimesCycles) {
  load(with_head(hybrid_config()));
  const BenchmarkOptions options{.decode_tokens = 3, .depths = {58}, .batch = 2, .drafts = 3};
  const auto context = static_cast<int>(options.context());
  Engine engine = make_engine({.slots = 2,
                               .context = context,
                               .cache_tokens = context + options.extra_cache_tokens(),
                               .drafts = 3});
  std::optional<double> cycle_ms;
  run_benchmark(engine, options, [&](const Rates& rates) { cycle_ms = rates.draft_cycle_ms; });
  EXPECT_GT(cycle_ms.value_or(0), 0);
}

/// On a trained model, whose head is often right. It is not part of the repository.
class TrainedDrafting : public Drafting {
 protected:
  static constexpr int kContext = 1024;

  void SetUp() override {
    Drafting::SetUp();
    const auto folder = trained_model();
    if (IsSkipped()) return;
    if (!exists(folder)) GTEST_SKIP() << folder << " is absent";
    load(*open_checkpoint(folder));
    const auto expected = nlohmann::json::parse(read_text_file(folder / "expected.json"));
    code_ = expected["cases"][0]["prompt_ids"].get<Tokens>();
  }

  Tokens code_;
};

GODWIT_ON_EACH_DEVICE(TrainedDrafting);

TEST_P(TrainedDrafting, FiveHundredTokensAreTheSameAtEveryDepth) {
  const Request request{.prompt = code_, .max_tokens = 500};
  const Tokens truth = plain_reply(request, kContext);
  for (int depth = 1; depth <= 5; ++depth) {
    Engine engine = make_engine({.context = kContext, .drafts = depth});
    const Reply reply = reply_to(engine, request);
    EXPECT_EQ(reply.tokens, truth) << depth;
    EXPECT_LT(reply.steps, 330) << depth;
    EXPECT_EQ(reply_with_rejections(engine, request, truth), truth) << depth;
  }
  Engine adaptive = make_engine({.context = kContext});
  EXPECT_EQ(reply_to(adaptive, request).tokens, truth);
}

TEST_P(TrainedDrafting, FiveHundredTokensAreTheSameInABatch) {
  constexpr size_t kPrompts = 3;
  std::vector<Tokens> prompts, truths;
  for (size_t i = 0; i < kPrompts; ++i) {
    prompts.emplace_back(code_.begin(), code_.end() - static_cast<int64_t>(5 * i));
    truths.push_back(plain_reply({.prompt = prompts[i], .max_tokens = 500}, kContext));
  }
  for (const auto& [batch, depth] : {std::pair{2, 5}, {7, 3}, {40, 1}}) {
    while (std::ssize(prompts) < batch) prompts.push_back(prompts[prompts.size() % kPrompts]);
    Engine engine = make_engine({.slots = batch, .context = kContext, .drafts = depth});
    const auto replies = batch_replies(engine, {prompts.begin(), prompts.begin() + batch}, 500);
    for (int i = 0; i < batch; ++i)
      EXPECT_EQ(replies[i], truths[i % kPrompts]) << batch << " " << i;
  }
}

TEST_P(TrainedDrafting, ASeedGivesTheSameReplyUnderEverySampler) {
  Engine engine = make_engine({.context = kContext, .drafts = 3});
  for (const Sampler& sampler : {Sampler{.seed = 1, .temperature = 1.3f}, kSampler, kPenalised}) {
    const Request request{.prompt = code_, .sampler = sampler, .max_tokens = 100};
    const Reply reply = reply_to(engine, request);
    EXPECT_EQ(reply.tokens, plain_reply(request, kContext));
    EXPECT_LT(reply.steps, 90);
  }
}

TEST_P(TrainedDrafting, AStopAmongKeptDraftsEndsTheSequenceThere) {
  const Tokens truth = plain_reply({.prompt = code_, .max_tokens = 16}, kContext);
  Engine plain = make_engine({.context = kContext, .drafts = 0});
  Engine engine = make_engine({.context = kContext, .drafts = 5});
  for (const int32_t stop : truth) {
    const auto next_turn = [&](Engine& which) {
      Batcher batcher(which, {});
      const Reply first = reply_to(batcher, {.prompt = code_, .stop_tokens = {stop}});
      const Reply next = reply_to(
          batcher, {.prompt = code_ + first.tokens + Tokens{5}, .max_tokens = 1, .logprobs = 5});
      EXPECT_TRUE(first.tokens.empty() || next.prefilled == 1);
      return std::pair(first.tokens, next.odds);
    };
    EXPECT_EQ(next_turn(engine), next_turn(plain));
  }
}

TEST_P(TrainedDrafting, TheHeadDraftsAsWellFromARestoredPrefix) {
  const ScratchFolder folder;
  Tokens prompt = code_;
  while (prompt.size() < 200) prompt = prompt + code_;
  const auto reply_after_restart = [&] {
    Engine engine = make_engine({.context = kContext, .drafts = 3});
    Batcher batcher(engine, {.cache = {.folder = folder.path()}});
    return reply_to(batcher, {.prompt = prompt, .sampler = kSampler, .max_tokens = 150});
  };
  const Reply cold = reply_after_restart();
  const Reply restored = reply_after_restart();
  EXPECT_GE(restored.reused, 192);
  EXPECT_EQ(restored.tokens, cold.tokens);
  EXPECT_EQ(restored.steps, cold.steps);
}

/// Other seeds on each side, so that this holds without the two drawing alike.
TEST_P(TrainedDrafting, DraftedAndPlainSamplingHaveOneDistribution) {
  constexpr int kSeeds = 600;
  constexpr int kCommon = 10;
  const Tokens prompt(code_.begin(), code_.begin() + 12);
  std::map<int32_t, std::array<double, 2>> counts;  // of the fourth token, the first often drafted
  int kept_drafts = 0;
  for (const int side : {0, 1}) {
    Engine engine = make_engine({.drafts = 2 * side});
    for (uint64_t seed = 0; seed < kSeeds; ++seed) {
      const Sampler sampler{.seed = 2 * seed + side, .temperature = 1};
      const Reply reply = reply_to(engine, {.prompt = prompt, .sampler = sampler, .max_tokens = 5});
      ++counts[reply.tokens.at(3)].at(side);
      kept_drafts += 4 - reply.steps;
    }
  }
  EXPECT_GT(kept_drafts, kSeeds / 4);

  std::vector<std::array<double, 2>> bins(1);  // the first pools the rare tokens
  for (const auto& [token, count] : counts) {
    if (count[0] + count[1] >= kCommon) {
      bins.push_back(count);
    } else {
      bins[0] = {bins[0][0] + count[0], bins[0][1] + count[1]};
    }
  }
  double chi_squared = 0;
  for (const auto& [plain, drafted] : bins) {
    chi_squared += (plain - drafted) * (plain - drafted) / std::max(plain + drafted, 1.0);
  }
  const auto freedom = static_cast<double>(bins.size() - 1);
  EXPECT_GE(freedom, 5);
  EXPECT_LT(chi_squared, freedom + 4 * std::sqrt(2 * freedom));
}

}  // namespace
}  // namespace godwit
