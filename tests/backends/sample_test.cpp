#include <cmath>
#include <cstring>
#include <numeric>

#include "backends/suite.h"

namespace godwit::test {
namespace {

constexpr int kRealVocabulary = 248320;

const std::vector<Sampler> kSamplers = {
    {.temperature = 0},
    {.temperature = 1},
    {.temperature = 0.05f},
    {.temperature = 2, .top_k = 1},
    {.temperature = 4, .top_k = 20},
    {.temperature = 4, .top_k = 64, .top_p = 0.9f},
    {.temperature = 4, .top_k = 5000},
    {.temperature = 1, .top_k = 1 << 30},
    {.temperature = 1, .top_p = 0.3f},
    {.temperature = 3, .top_p = 0.5f},
    {.temperature = 1, .top_p = 1e-6f},
    {.temperature = 2, .min_p = 0.2f},
    {.temperature = 1, .min_p = 1},
    {.temperature = 0.7f, .top_k = 20, .top_p = 0.8f, .min_p = 0.05f, .presence_penalty = 1.5f},
    {.temperature = 0, .repetition_penalty = 2},
    {.temperature = 0, .presence_penalty = -3},
    {.temperature = 1, .top_k = 40, .frequency_penalty = 2},
};

float spread(float x) { return 3 * x; }

/// Each row allows about one token in `sparseness`, and other ones at each position.
std::vector<uint32_t> masks_for(Rig& rig, int vocabulary, int sparseness) {
  const int words = Sample::mask_words(vocabulary);
  Row first{};
  rig.backend().download(&first, rig.table().rows, sizeof(first));
  std::vector<uint32_t> masks(size_t{1} * rig.table().row_count * words);
  for (size_t bit = 0; bit < 32 * masks.size(); ++bit) {
    if (hash64(first.position, bit) % sparseness == 0) masks[bit / 32] |= 1u << bit % 32;
  }
  return masks;
}

struct Extras {
  int sparseness = 0;  ///< of the masks, if there are any
  bool logprobs = false;
};

/// Sequence i draws with sampler i, and takes its position from another row of the table.
Case sample(int vocabulary, Distribution logits, Extras extras = {}) {
  return [=](Rig& rig) {
    std::vector<int32_t> rows(rig.table().row_count);
    std::iota(rows.rbegin(), rows.rend(), 0);
    std::vector<Sampler> samplers = kSamplers;
    for (uint64_t seed = 0; Sampler& sampler : samplers) sampler.seed = ++seed;
    std::vector<uint32_t> counts(size_t{1} * rig.slots() * vocabulary);
    for (size_t i = 0; i < counts.size(); i += 2) counts[i] = (i % 3 ? kInPrompt : 0) | i % 5 / 2;

    Sample op{rig.table(),
              rig.step_array(rows),
              rig.array(samplers),
              rig.input(DType::kF32, vocabulary, logits),
              rig.array(counts),
              rig.watch("tokens", rig.scratch(DType::kI32, 1), kExact).row<int32_t>(0)};
    if (extras.sparseness > 0) {
      op.masks = rig.step_array(masks_for(rig, vocabulary, extras.sparseness));
    }
    if (extras.logprobs) {
      // Read as floats, any two ids would be alike, so a test of their own checks them.
      const Tensor out = rig.f32_output("logprobs", sizeof(Logprobs) / sizeof(float), kFloat);
      op.logprobs = static_cast<Logprobs*>(out.data);
    }
    return std::vector<Op>{op};
  };
}

Schedule draws(Phase phase, int steps) {
  Schedule schedule(steps, {phase});
  for (int at = 0; at < steps; ++at) {
    for (int i = 0; i < std::ssize(kSamplers); ++i) schedule[at].spans.push_back({i, i + at, 1});
  }
  return schedule;
}

}  // namespace

TEST_P(Ops, Sample) {
  GODWIT_EMULATE_ONE_PRECISION();
  const Phase phase = GetParam().phase;
  check("1,001 tokens", draws(phase, 40), sample(1001, spread));
  check("7 tokens", draws(phase, 40), sample(7, spread));
  check("ties", draws(phase, 20), sample(1001, [](float x) { return std::floor(x) + 0.0f; }));
  check("few ties among many", draws(phase, 3),
        sample(140001, [](float x) { return std::floor(8 * x) + 0.0f; }));
  check("all equal", draws(phase, 3), sample(5003, zero));
  check("negative", draws(phase, 3), sample(1001, [](float x) { return x - 1000; }));
}

// Rows hold tokens below Rig::kVocabulary, so a run's drafts repeat and are likely draws.
TEST_P(Ops, SamplePenalizesDrafts) {
  GODWIT_EMULATE_ONE_PRECISION();
  Schedule schedule(30, {GetParam().phase});
  for (int at = 0; at < std::ssize(schedule); ++at) {
    schedule[at].spans = {{0, 9 * at, 9}, {1, at, 1}, {2, 6 * at, 6}};
  }
  check("runs of 9, 1 and 6", schedule, [](Rig& rig) {
    std::vector<int32_t> rows(rig.table().row_count);
    std::iota(rows.begin(), rows.end(), 0);
    const Sampler sampler{
        .repetition_penalty = 1.5f, .presence_penalty = -1, .frequency_penalty = -0.7f};
    std::vector<uint32_t> counts(size_t{1} * rig.slots() * Rig::kVocabulary);
    for (size_t i = 0; i < counts.size(); i += 5) counts[i] = kInPrompt | i % 2;
    return std::vector<Op>{
        Sample{rig.table(), rig.step_array(rows), rig.array(std::vector(rows.size(), sampler)),
               rig.input(DType::kF32, Rig::kVocabulary), rig.array(counts),
               rig.watch("tokens", rig.scratch(DType::kI32, 1), kExact).row<int32_t>(0)}};
  });
}

TEST_P(Ops, SampleFromTheRealVocabulary) {
  GODWIT_EMULATE_ONE_PRECISION();
  check("248,320 tokens", draws(GetParam().phase, 1), sample(kRealVocabulary, spread));
}

TEST_P(Ops, SampleFromBadLogits) {
  const Schedule schedule = draws(GetParam().phase, 4);
  check("NaN", schedule, sample(1001, [](float x) { return x > 3.2f ? NAN : x; }));
  check("infinite", schedule, sample(1001, [](float x) { return x > 3.2f ? INFINITY : x; }));
  check("minus infinite", schedule, sample(1001, [](float x) { return x > 3.2f ? -INFINITY : x; }));
}

TEST_P(Ops, SampleUnderMasks) {
  GODWIT_EMULATE_ONE_PRECISION();
  const Phase phase = GetParam().phase;
  check("half", draws(phase, 10), sample(1001, spread, {.sparseness = 2}));
  check("fewer than top-k", draws(phase, 10), sample(6007, spread, {.sparseness = 700}));
  check("often none", draws(phase, 10), sample(7, spread, {.sparseness = 5}));
  check("few ties among many", draws(phase, 3),
        sample(140001, [](float x) { return std::floor(8 * x) + 0.0f; }, {.sparseness = 3}));
  check("all equal", draws(phase, 3), sample(1001, zero, {.sparseness = 9}));
  check("masked NaN", draws(phase, 4),
        sample(1001, [](float x) { return x > 3.2f ? NAN : x; }, {.sparseness = 9}));
}

TEST_P(Ops, SampleWithLogprobs) {
  GODWIT_EMULATE_ONE_PRECISION();
  const Phase phase = GetParam().phase;
  const Extras logprobs{.logprobs = true};
  check("5,003 tokens", draws(phase, 2), sample(5003, spread, logprobs));
  check("7 tokens", draws(phase, 3), sample(7, spread, logprobs));
  check("negative", draws(phase, 3), sample(1001, [](float x) { return x - 1000; }, logprobs));
  check("masked", draws(phase, 3), sample(1001, spread, {.sparseness = 9, .logprobs = true}));
}

// Ties go to the lower id. The six likeliest tokens here are all one thread's on a GPU.
TEST_P(Ops, SampleRanksTheLikeliestTokens) {
  std::vector<float> logits(kRealVocabulary);
  for (int token = 0; float& logit : logits) logit = static_cast<float>(token++ % 1000) / 100 - 10;
  std::vector<int32_t> expected;
  for (int i = 0; i < 6; ++i) logits[expected.emplace_back(245765 - 1024 * i)] = 6.0f - i;
  for (int i = 0; i < kMaxLikeliest - 6; ++i) expected.push_back(999 + 1000 * i);
  double total = 0;
  for (const double logit : logits) total += std::exp(logit);

  const Observations seen = observe({{GetParam().phase, {{0, 0, 1}}}}, [&](Rig& rig) {
    const Tensor out = rig.f32_output("logprobs", sizeof(Logprobs) / sizeof(float), kFloat);
    return std::vector<Op>{Sample{.table = rig.table(),
                                  .rows = rig.array(std::vector<int32_t>{0}),
                                  .samplers = rig.array(std::vector<Sampler>(1)),
                                  .logits = {rig.array(logits), DType::kF32, 1, kRealVocabulary},
                                  .tokens = rig.scratch(DType::kI32, 1).row<int32_t>(0),
                                  .logprobs = static_cast<Logprobs*>(out.data)}};
  });
  Logprobs found{};
  std::memcpy(&found, seen.at("logprobs").rows.at({0, 0}).data(), sizeof(found));
  EXPECT_EQ(found.drawn, found.likeliest[0].logprob);
  for (int rank = 0; rank < kMaxLikeliest; ++rank) {
    EXPECT_EQ(found.likeliest[rank].token, expected[rank]);
    // About 20 units in the last place of a float near 10, which allows for rounding the total.
    EXPECT_NEAR(found.likeliest[rank].logprob, logits[expected[rank]] - std::log(total), 2e-5);
  }
}

}  // namespace godwit::test
