// Steps that are queued before the host has the tokens that they are fed.
#include "engine/fixture.h"

namespace godwit {
namespace {

class Relay : public EngineFixture {
 protected:
  Engine engine_that(bool relays, const PlanOptions& options) {
    backend_->relays = relays;
    return make_engine(options);
  }

  static int32_t step(Engine& engine, int slot, int32_t token, std::optional<int32_t> next = {}) {
    const Feed feed{.slot = slot, .tokens = {&token, 1}, .sample = true, .next = next};
    return engine.step(Phase::kDecode, {&feed, 1})[0];
  }
};

GODWIT_ON_EACH_DEVICE(Relay);

TEST_P(Relay, LookingAheadKeepsTheReplyAndRunsEachStepOnce) {
  const Request request{.prompt = deck_.take(50), .sampler = kSampler, .max_tokens = 100};
  for (const ModelConfig& config : {hybrid_config(), dense_config()}) {
    load(config);
    Engine plain = engine_that(false, {.drafts = 0});
    backend_->counts = {};
    const Tokens expected = reply_to(plain, request).tokens;
    const size_t runs = backend_->counts.runs;

    Engine engine = engine_that(true, {.drafts = 0});
    backend_->counts = {};
    EXPECT_EQ(reply_to(engine, request).tokens, expected);
    EXPECT_EQ(backend_->counts.runs, runs);
    // All of 99 steps but the first, and the two that begin a page.
    EXPECT_EQ(backend_->counts.relayed, 96);
  }
}

TEST_P(Relay, AStepThatIsNotTakenLeavesNoTraceInAnyState) {
  const Tokens prompt = deck_.take(50);
  const Tokens rest = deck_.take(90);
  for (const KvOptions& kv : {KvOptions{}, KvOptions{KvType::kK4V4, 8}}) {
    Engine plain = engine_that(false, {.slots = 2, .drafts = 0, .kv = kv});
    Engine engine = engine_that(true, {.slots = 2, .drafts = 0, .kv = kv});
    for (const int slot : {0, 1}) {
      for (Engine* each : {&plain, &engine}) prefill(*each, {slot, prompt});
    }
    // Guesses are wrong in every third step, and the sequences take turns.
    for (size_t i = 0; i + 1 < rest.size(); ++i) {
      const int slot = i / 8 % 3 == 2 ? 1 : 0;
      EXPECT_EQ(step(engine, slot, rest[i], rest[i + 1] ^ (i % 3 == 0 ? 1 : 0)),
                step(plain, slot, rest[i]));
    }
    for (const int slot : {0, 1}) {
      for (Engine* each : {&plain, &engine}) prefill(*each, {slot, prompt});
      EXPECT_EQ(decode(engine, slot, 5), decode(plain, slot, 5));
    }
  }
}

TEST_P(Relay, TheNextTurnStartsFromWhereAStopTokenLeftIt) {
  Request request{.prompt = deck_.take(50), .sampler = kSampler, .max_tokens = 30};
  Engine probe = engine_that(false, {.drafts = 0});
  const Tokens unstopped = reply_to(probe, request).tokens;
  const Tokens question = deck_.take(9);
  // One of the dropped steps has stored the state, and the others have left it behind.
  for (int stop = 14; stop < 22; ++stop) {
    request.stop_tokens = {unstopped[stop]};
    const auto second_turn = [&](bool relays) {
      Engine engine = engine_that(relays, {.drafts = 0});
      Batcher batcher(engine, {.cache = {.host_bytes = size_t{64} << 20}});
      const Tokens history = request.prompt + reply_to(batcher, request).tokens;
      const Reply reply =
          reply_to(batcher, {.prompt = history + question, .max_tokens = 5, .logprobs = 2});
      EXPECT_GT(reply.reused, request.prompt.size());
      return std::pair(reply.reused, reply.odds);
    };
    EXPECT_EQ(second_turn(true), second_turn(false));
  }
}

TEST_P(Relay, ANewSamplerOrPenaltiesAreNotRunAheadOf) {
  const Tokens prompt = deck_.take(20);
  const auto draws = [&](bool relays) {
    Engine engine = engine_that(relays, {.drafts = 0});
    Tokens drawn = {prefill(engine, {0, prompt, true}).value()};
    for (const Sampler& sampler : {kSampler, Sampler{}, kPenalised}) {
      engine.set_sampler(0, sampler, prompt, drawn);
      for (int i = 0; i < 12; ++i) drawn.push_back(step(engine, 0, drawn.back(), Feed::kDrawn));
    }
    return drawn;
  };
  EXPECT_EQ(draws(true), draws(false));
}

TEST_P(Relay, TheDraftHeadFollowsItsOwnGuessesOnTheDevice) {
  load(with_head(hybrid_config()));
  const Tokens prompt = deck_.take(61);
  const auto guesses = [&](bool relays) {
    Engine engine = engine_that(relays, {.slots = 2, .drafts = 5});
    for (const int slot : {0, 1}) prefill(engine, {slot, prompt});
    const std::array<Feed, 2> feeds = {{{0, {&prompt[0], 1}, true}, {1, {&prompt[1], 1}, true}}};
    engine.step(Phase::kDecode, feeds);
    const auto drafts = engine.draft(std::array<Lead, 2>{{{0, 7}, {1, 8}}}, 5);
    return Tokens(drafts.begin(), drafts.end());
  };
  EXPECT_EQ(guesses(true), guesses(false));
  EXPECT_EQ(backend_->counts.relayed, 2 * 4);
}

}  // namespace
}  // namespace godwit
