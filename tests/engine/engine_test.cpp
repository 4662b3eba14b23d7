#include <cmath>
#include <set>

#include "engine/benchmark.h"
#include "engine/fixture.h"
#include "engine/layer_check.h"
#include "engine/perplexity.h"

namespace godwit {
namespace {

template <class Kind, class Change>
auto changing_each(Change change) {
  return [change](std::vector<Op>& ops) {
    for (Op& op : ops) {
      if (auto* found = std::get_if<Kind>(&op)) change(*found);
    }
  };
}

class EngineTest : public EngineFixture {
 protected:
  std::vector<CheckedStep> check() {
    return check_layers(*backend_, model_, plan({.context = 103}), pool_);
  }

  ThreadPool pool_{1};
};

GODWIT_ON_EACH_DEVICE(EngineTest);

TEST_P(EngineTest, SequencesInABatchEqualEachAlone) {
  const std::vector<Tokens> prompts = {deck_.take(70), deck_.take(1), deck_.take(62),
                                       deck_.take(13)};
  constexpr int kSteps = 5;
  for (const Precision precision : {Precision::kFast, Precision::kF32}) {
    // Every logit and token of each slot, when `slots` run together.
    const auto trace = [&](const std::vector<int>& slots) {
      Engine engine = make_engine({.precision = precision, .slots = 4});
      std::vector<std::vector<float>> seen(prompts.size());
      std::vector<Feed> feeds;
      for (const int slot : slots) {
        engine.set_sampler(slot, {.seed = 1u + slot, .temperature = 1, .presence_penalty = 1});
        feeds.push_back({slot, prompts[slot], true});
      }
      Tokens next(prompts.size());
      for (int step = 0; step < kSteps; ++step) {
        const auto sampled = engine.step(step == 0 ? Phase::kPrefill : Phase::kDecode, feeds);
        for (int i = 0, rows = 0; Feed& feed : feeds) {
          rows += static_cast<int>(feed.tokens.size());
          for (const float logit : logits_of(engine, rows - 1)) seen[feed.slot].push_back(logit);
          next[feed.slot] = sampled[i++];
          seen[feed.slot].push_back(static_cast<float>(next[feed.slot]));
          feed.tokens = {&next[feed.slot], 1};
        }
      }
      return seen;
    };
    const auto together = trace({2, 0, 3, 1});
    for (int slot = 0; slot < 4; ++slot) EXPECT_EQ(together[slot], trace({slot})[slot]) << slot;
  }
}

TEST_P(EngineTest, TheHostWorksOnceDuringAStep) {
  const Tokens prompt = deck_.take(20);
  const Feed feed{0, prompt, true};
  Engine plain = make_engine();
  Engine busy = make_engine();
  int calls = 0;
  EXPECT_EQ(busy.try_step(Phase::kPrefill, {&feed, 1}, [&] { ++calls; })[0],
            plain.step(Phase::kPrefill, {&feed, 1})[0]);
  EXPECT_EQ(calls, 1);
}

TEST_P(EngineTest, AReusedSlotEqualsAFreshOne) {
  const Tokens prompt = deck_.take(75);
  Engine fresh = make_engine();
  prefill(fresh, {0, prompt});

  Engine used = make_engine();
  for (const int length : {130, 3}) {
    prefill(used, {0, deck_.take(length)});
    used.rewind(0, 0);
  }
  prefill(used, {0, prompt});
  EXPECT_EQ(decode(used, 0, 5), decode(fresh, 0, 5));
}

TEST_P(EngineTest, TheChunkSizeDoesNotChangeTheResult) {
  const Tokens prompt = deck_.take(150);
  std::set<std::vector<float>> results;
  for (const int chunk : {64, 100, 128, 256}) {
    Engine engine = make_engine({.chunk = chunk});
    prefill(engine, {0, prompt});
    results.insert(decode(engine, 0, 5));
  }
  EXPECT_EQ(results.size(), 1);
}

TEST_P(EngineTest, SlotsSharePagesAndGiveThemBack) {
  Engine engine = make_engine({.slots = 2, .context = 128, .cache_tokens = 192});
  const Tokens prompt = deck_.take(70);
  prefill(engine, {0, prompt});
  const std::vector<float> expected = decode(engine, 0, 5);
  EXPECT_EQ(engine.sequences().free_pages(), 1);

  EXPECT_ERROR(prefill(engine, {1, prompt}), "the cache is full");
  EXPECT_TRUE(engine.sequences().tokens(1).empty());
  prefill(engine, {1, std::span(prompt).first(64)});
  engine.rewind(0, 0);
  EXPECT_EQ(engine.sequences().free_pages(), 2);
  prefill(engine, {1, std::span(prompt).subspan(64)});
  EXPECT_EQ(decode(engine, 1, 5), expected);
}

TEST_P(EngineTest, ASnapshotWindsRecurrentStateBack) {
  Engine engine = make_engine({.slots = 2});
  prefill(engine, {1, deck_.take(70)});
  const Snapshot saved = engine.snapshot(1);
  const auto continuation = [&] {
    decode(engine, 1, 5);
    return decode(engine, 1, 6);  // ends the block that was unfinished
  };
  const std::vector<float> expected = continuation();
  prefill(engine, {1, deck_.take(70)});
  engine.restore(1, saved);
  EXPECT_EQ(continuation(), expected);
}

TEST_P(EngineTest, StaysWithinItsPlanAndDecodesWithOneCopyEachWay) {
  const MemoryPlan planned = plan({});
  backend_->counts = {};
  Engine engine = make_engine();
  prefill(engine, {0, deck_.take(65), true});
  const Tokens token = {5};
  const Feed feed{0, token, true};
  engine.step(Phase::kDecode, {&feed, 1});
  EXPECT_LE(backend_->counts.allocated + planned.weights + planned.reserve,
            planned.total() + Arena::kAlignment);

  backend_->counts = {};
  engine.set_sampler(0, kSampler);
  for (int step = 0; step < 10; ++step) engine.step(Phase::kDecode, {&feed, 1});
  EXPECT_EQ(backend_->counts.allocated, 0);
  EXPECT_EQ(backend_->counts.compiles, 0);
  EXPECT_EQ(backend_->counts.uploads, 10);
  EXPECT_EQ(backend_->counts.downloaded, 10 * sizeof(int32_t));
}

TEST_P(EngineTest, KeepsOnlyTheStepsInRecentUse) {
  load(dense_config());
  Engine engine = make_engine();
  const auto compiles_for = [&](int rows) {
    backend_->counts = {};
    engine.rewind(0, 0);
    prefill(engine, {0, deck_.take(rows)});
    return backend_->counts.compiles;
  };
  EXPECT_EQ(compiles_for(1), 1);
  for (int rows = 2; rows < int{StepRunner::kMaxCompiledSteps} + 8; ++rows) {
    EXPECT_EQ(compiles_for(rows), 1);
    EXPECT_EQ(compiles_for(1), 0);
  }
  EXPECT_EQ(compiles_for(2), 1);
}

TEST_P(EngineTest, RefusesBadStepsAndCarriesOn) {
  Engine engine = make_engine({.slots = 2, .context = 8, .chunk = 6});
  const auto step = [&](const std::vector<Feed>& feeds) { engine.step(Phase::kPrefill, feeds); };
  const Tokens three = {1, 2, 3};
  const Tokens six = deck_.take(6);
  EXPECT_ERROR(step({{0, Tokens{512}}}), "the-model: token id 512 is outside the vocabulary");
  EXPECT_ERROR(step({{0, Tokens{-1}}}), "token id -1");
  EXPECT_ERROR(step({{2, three}}), "no slot 2");
  EXPECT_ERROR(step({{0, three}, {0, three}}), "one run");
  EXPECT_ERROR(step({{0, three}, {1, six}}), "outside the plan");
  EXPECT_ERROR(step({}), "outside the plan");
  step({{0, three}});
  EXPECT_ERROR(step({{0, six}}), "9 tokens does not fit in a context of 8");
  EXPECT_EQ(engine.sequences().tokens(0).size(), 3);
}

TEST_P(EngineTest, BadLogitsGiveNoTokenAndLeaveNoState) {
  const float nan = std::nanf("");
  backend_->upload(const_cast<float*>(model_.head_input.gain), &nan, sizeof(nan));
  Engine engine = make_engine();
  const Tokens prompt = deck_.take(5);
  EXPECT_ERROR(prefill(engine, {0, prompt, true}), "the-model: the model's logits are NaN");
  EXPECT_TRUE(engine.sequences().tokens(0).empty());
  EXPECT_ERROR(measure_perplexity(engine, prompt, pool_), "the-model: the model's logits are NaN");
}

TEST_P(EngineTest, TheSeedDecidesTheReply) {
  Engine engine = make_engine();
  const Tokens prompt = deck_.take(5);
  Request request{.prompt = prompt, .sampler = kSampler, .max_tokens = 12};
  const Tokens first = reply_to(engine, request).tokens;
  EXPECT_EQ(reply_to(engine, request).tokens, first);
  ++request.sampler.seed;
  EXPECT_NE(reply_to(engine, request).tokens, first);
}

TEST_P(EngineTest, PenaltiesCountThePromptAndOnlyThisReply) {
  Engine engine = make_engine({.context = 512});
  const Tokens prompt = deck_.take(200);
  const Request request{.prompt = prompt,
                        .sampler = {.repetition_penalty = 100, .presence_penalty = 100},
                        .max_tokens = 30};
  const Tokens reply = reply_to(engine, request).tokens;
  std::set<int32_t> distinct(prompt.begin(), prompt.end());
  distinct.insert(reply.begin(), reply.end());
  EXPECT_EQ(distinct.size(), 230);
  EXPECT_EQ(reply_to(engine, request).tokens, reply);
}

TEST_P(EngineTest, AReplyEndsForEachReason) {
  Engine engine = make_engine({.context = 16, .chunk = 4});
  const Tokens prompt = deck_.take(10);
  const Reply full = reply_to(engine, {.prompt = prompt, .sampler = kSampler});
  EXPECT_EQ(full.finish, Finish::kContextFull);
  ASSERT_EQ(full.tokens.size(), 7);
  const Tokens first_two(full.tokens.begin(), full.tokens.begin() + 2);

  const Reply limited = reply_to(engine, {.prompt = prompt, .sampler = kSampler, .max_tokens = 2});
  EXPECT_EQ(limited.finish, Finish::kMaxTokens);
  EXPECT_EQ(limited.tokens, first_two);

  const Reply stopped =
      reply_to(engine, {.prompt = prompt, .sampler = kSampler, .stop_tokens = {full.tokens[2]}});
  EXPECT_EQ(stopped.finish, Finish::kStopToken);
  EXPECT_EQ(stopped.tokens, first_two);

  Batcher batcher(engine, {});
  const auto on_token = [](const DrawnToken& /*drawn*/) { return false; };
  const Generation declined = generate(batcher, {.prompt = prompt, .on_token = on_token});
  EXPECT_EQ(declined.finish, Finish::kDeclined);
  EXPECT_EQ(declined.generated, 1);

  EXPECT_ERROR(reply_to(engine, {.prompt = deck_.take(17)}), "17 tokens, and the context holds 16");
}

TEST_P(EngineTest, PerplexityScoresEachWindowFromEmptyState) {
  Engine engine = make_engine({.context = 50, .chunk = 40});
  const Tokens tokens = deck_.take(101);
  std::vector<float> logits;
  const Perplexity result = measure_perplexity(engine, tokens, pool_, [&](auto rows) {
    logits.insert(logits.end(), rows.begin(), rows.end());
  });
  ASSERT_EQ(logits.size(), 101 * 512);
  EXPECT_EQ(result.windows, 3);
  EXPECT_EQ(result.scored, 98);

  double log_likelihood = 0;
  for (size_t i = 1; i < tokens.size(); ++i) {
    if (i % 50 == 0) continue;
    const auto row = std::span(logits).subspan((i - 1) * 512, 512);
    double total = 0;
    for (const double logit : row) total += std::exp(logit);
    log_likelihood += row[tokens[i]] - std::log(total);
  }
  // Both sides have the same logits, and differ only where the engine rounds to float32.
  EXPECT_NEAR(std::log(result.value), -log_likelihood / 98, 1e-5);

  engine.rewind(0, 0);
  prefill(engine, {0, std::span(tokens).last(1)});
  EXPECT_EQ(logits_of(engine, 0), std::vector(logits.end() - 512, logits.end()));
}

TEST_P(EngineTest, TheBenchmarkReachesEachDepthExactly) {
  const BenchmarkOptions options{
      .prefill_tokens = 20, .decode_tokens = 3, .depths = {70, 0, 65}, .batch = 2, .repeats = 2};
  const auto context = static_cast<int>(options.context());
  Engine engine = make_engine(
      {.slots = 2, .context = context, .cache_tokens = context + options.extra_cache_tokens()});
  std::vector<int> depths;
  run_benchmark(engine, options, [&](const Rates& rates) {
    depths.push_back(rates.depth);
    EXPECT_EQ(engine.sequences().tokens(0).size(), rates.depth);
    EXPECT_EQ(engine.sequences().tokens(1).size(), rates.depth);
    EXPECT_TRUE(rates.prefill && rates.decode);
  });
  EXPECT_EQ(depths, (std::vector{0, 65, 70}));
}

TEST_P(EngineTest, TheBenchmarkRefusesCollapsedRouting) {
  ModelConfig config = hybrid_config();
  config.moe = {.experts = 512, .experts_used = 10, .width = 32, .shared_width = 32};
  load(config);
  Engine engine = make_engine({.context = 64, .chunk = 40});
  const std::vector<ExpertsTouched> spread = measure_routing(engine);
  ASSERT_EQ(spread.size(), 2);
  EXPECT_LE(spread[0].experts, 40);
  require_spread_routing(config, spread);

  const std::vector<float> zeros(size_t{512} * config.hidden_size);
  const Weight router = std::get<MoeWeights>(model_.layers[1].mlp).router;
  backend_->pack(
      {{router.type, router.rows, router.cols}, reinterpret_cast<const std::byte*>(zeros.data())},
      const_cast<void*>(router.data));
  EXPECT_ERROR(require_spread_routing(config, measure_routing(engine)),
               "in layer 1, 4 rows touch 10.0 experts, fewer than 35");
}

TEST_P(EngineTest, TheCheckPassesAndExercisesSelection) {
  const std::vector<CheckedStep> steps = check();
  require_accurate(steps);
  std::vector<int> rows;
  for (const CheckedStep& step : steps) {
    rows.push_back(step.rows);
    EXPECT_EQ(step.experts.total, 2 * 3 * step.rows);
    if (step.phase == Phase::kDecode) {
      EXPECT_EQ(step.blocks.total, 16);
    }
  }
  EXPECT_EQ(rows, (std::vector{100, 496, 1, 4, 32}));
  EXPECT_EQ(steps[0].blocks.total, 16 * (100 - 67));
}

TEST_P(EngineTest, ACapOnOneAllocationChangesNoResult) {
  ModelConfig config = hybrid_config();
  config.moe->experts = 512;
  const Request request{
      .prompt = deck_.take(70), .sampler = kSampler, .max_tokens = 4, .logprobs = 2};
  const auto run = [&] {
    load(config);
    Engine engine = make_engine({.slots = 2, .context = 1 << 15, .chunk = 64});
    Batcher batcher(engine, {});
    const Reply reply = reply_to(batcher, request);
    return std::tuple(reply.tokens, reply.odds, check().back().error.value);
  };
  const auto whole = run();
  backend_->allocation_cap = 12 << 20;
  EXPECT_EQ(run(), whole);
  EXPECT_GT(model_.sizes.device_bytes, 2 * backend_->allocation_cap);
  EXPECT_GT(plan({.context = 1 << 15}).cache, backend_->allocation_cap);
}

TEST_P(EngineTest, TheCheckCatchesAFaultyFastPath) {
  backend_->tamper = changing_each<GatedDelta>([](GatedDelta& op) {
    if (op.precision == Precision::kFast && op.table.row_count == 4) std::swap(op.a, op.b);
  });
  EXPECT_ERROR(require_accurate(check()), "at 4 rows, layer 0 differs");

  const void* head = model_.head.data;
  backend_->tamper = changing_each<Linear>([&](Linear& op) {
    Weight& weight = op.projections[0].weight;
    if (op.arithmetic.precision == Precision::kFast && weight.data == head)
      weight = model_.embedding;
  });
  EXPECT_ERROR(require_accurate(check()), "the head differs");

  // Both ways follow the fast path's choices, so only their agreement can show a wrong one.
  const Weight router = std::get<MoeWeights>(model_.layers[0].mlp).router;
  const Weight other = std::get<MoeWeights>(model_.layers[1].mlp).router;
  backend_->tamper = changing_each<Linear>([&](Linear& op) {
    Weight& weight = op.projections[0].weight;
    if (op.arithmetic.precision == Precision::kFast && weight.data == router.data) weight = other;
  });
  EXPECT_ERROR(require_accurate(check()), "of the same experts");
}

TEST_P(EngineTest, TheCheckAtDepthCatchesFaultyAttention) {
  for (const KvType type : {KvType::kF16, KvType::kK4V4}) {
    backend_->tamper = {};
    Engine engine = make_engine({.kv = {type, 8}});
    prefill(engine, {0, deck_.take(150)});
    const auto check_last_row = [&] { return check_latest_step(engine, pool_); };
    const DepthCheck sound = check_last_row();
    EXPECT_EQ(sound.position, 149);
    EXPECT_GT(sound.blocks.total, 0);
    require_accurate(sound);

    backend_->tamper = changing_each<Attention>([](Attention& op) { op.selection = {}; });
    EXPECT_ERROR(require_accurate(check_last_row()), "at position 149, attention differs");
    backend_->tamper = changing_each<SelectBlocks>([](SelectBlocks& op) {
      op.block_keys.data =
          static_cast<std::byte*>(op.block_keys.data) + op.block_keys.entry_bytes();
    });
    EXPECT_ERROR(require_accurate(check_last_row()), "of the same blocks");
  }
}

}  // namespace
}  // namespace godwit
