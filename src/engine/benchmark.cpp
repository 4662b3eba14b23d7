#include "engine/benchmark.h"

#include <algorithm>
#include <set>

#include "engine/prefill.h"
#include "engine/random_tokens.h"
#include "engine/stopwatch.h"

namespace godwit {
namespace {

constexpr int kWarmUpSteps = 4;
/// For a cache of experts to learn a skew.
constexpr int kLearningSteps = 1024;
/// The first decode step would find the delta rule's journal empty, which few do.
constexpr int kProfiledStep = 4;

class Benchmark {
 public:
  Benchmark(Engine& engine, const BenchmarkOptions& options)
      : engine_(engine),
        options_(options),
        sequences_(options.decode_tokens > 0 ? options.batch : 1),
        tokens_(engine.config().vocab_size) {
    for (int slot = 0; slot < sequences_; ++slot) {
      Sampler sampler = options.sampler;
      sampler.seed += slot;
      engine.set_sampler(slot, sampler);
    }
  }

  /// Compiles the steps that will be timed, and touches their memory.
  void warm_up() {
    const int total = options_.prefill_tokens;
    const int chunk = engine_.capacity().chunk;
    clear();
    if (total > 0) time_prefill(std::min(total, chunk + (total - 1) % chunk + 1));
    clear();
    if (options_.decode_tokens > 0) time_decode(std::min(options_.decode_tokens, kWarmUpSteps));
    clear();
    if (times_drafts()) time_draft_cycles(std::min(options_.decode_tokens, kWarmUpSteps));
    clear();
  }

  void learn_skew() {
    engine_.runner().impose_skew();
    const int steps = options_.decode_tokens;
    for (int done = 0; steps > 0 && done < kLearningSteps; done += steps) {
      time_decode(steps);
      clear();
    }
  }

  void extend_to(int depth, const Progress& progress) {
    const size_t missing = depth - engine_.sequences().tokens(0).size();
    for (int slot = 0; slot < sequences_; ++slot) {
      prefill(engine_, {slot, tokens_.take(missing)}, [&](size_t done) {
        if (progress) progress(slot * missing + done, sequences_ * missing);
        return true;
      });
    }
  }

  /// Leaves the sequences as they were, so that the next depth builds on this one's prefill.
  Rates measure(int depth) {
    std::vector<Snapshot> start(sequences_);
    for (int slot = 0; slot < sequences_; ++slot) start[slot] = engine_.snapshot(slot);

    const auto restore = [&](int sequences) {
      for (int slot = 0; slot < sequences; ++slot) engine_.restore(slot, start[slot]);
    };
    const auto median_rate = [&](double (Benchmark::*time)(int), int count, int sequences) {
      std::vector<double> seconds(options_.repeats);
      for (double& each : seconds) {
        each = (this->*time)(count);
        restore(sequences);
      }
      std::ranges::sort(seconds);
      return static_cast<double>(count) * sequences / seconds[seconds.size() / 2];
    };
    const auto profile = [&](double (Benchmark::*time)(int), int count, int sequences) {
      (this->*time)(count);
      const Profile last_step = profile_latest_step(engine_, depth, options_.ceilings);
      restore(sequences);
      return last_step;
    };
    const int profiled_step = std::min(kProfiledStep, options_.decode_tokens);
    Rates rates{.depth = depth};
    const auto check = [&](double (Benchmark::*time)(int), int count, int sequences) {
      if (!options_.checkers) return;
      (this->*time)(count);
      rates.checks.push_back(check_latest_step(engine_, *options_.checkers));
      restore(sequences);
    };
    if (options_.prefill_tokens > 0) {
      rates.prefill = median_rate(&Benchmark::time_prompt, options_.prefill_tokens, 1);
      const int rows = next_chunk(engine_.capacity(), depth, options_.prefill_tokens).rows;
      if (options_.profile) rates.prefill_profile = profile(&Benchmark::time_prefill, rows, 1);
      check(&Benchmark::time_prefill, options_.prefill_tokens, 1);
    }
    if (options_.decode_tokens > 0) {
      refill_experts();
      ExpertTraffic* traffic = engine_.runner().expert_traffic();
      if (traffic) *traffic = {};
      rates.decode = median_rate(&Benchmark::time_decode, options_.decode_tokens, sequences_);
      if (traffic) {
        rates.expert_hit_rate = traffic->hit_rate();
        rates.link_bytes_per_token = static_cast<double>(traffic->link_bytes()) / options_.repeats /
                                     options_.decode_tokens / sequences_;
      }
      if (options_.profile) {
        rates.decode_profile = profile(&Benchmark::time_decode, profiled_step, sequences_);
      }
      check(&Benchmark::time_decode, 1, sequences_);
    }
    if (times_drafts()) {
      const auto time = &Benchmark::time_draft_cycles;
      rates.draft_cycle_ms =
          1e3 * sequences_ / median_rate(time, options_.decode_tokens, sequences_);
      if (options_.profile) rates.verify_profile = profile(time, profiled_step, sequences_);
    }
    return rates;
  }

 private:
  bool times_drafts() const { return options_.drafts > 0 && options_.decode_tokens > 0; }

  void clear() {
    for (int slot = 0; slot < sequences_; ++slot) engine_.rewind(slot, 0);
  }

  double time_prefill(int count) {
    const std::vector<int32_t> prompt = tokens_.take(count);
    const Stopwatch watch;
    prefill(engine_, {0, prompt, true});
    return watch.seconds();
  }

  void refill_experts() {
    if (!engine_.capacity().has_expert_cache()) return;
    engine_.settle();
    engine_.runner().refill_experts();
  }

  /// A prompt also pays for returning what it borrowed from a cache of experts.
  double time_prompt(int count) {
    const double reading = time_prefill(count);
    const Stopwatch watch;
    refill_experts();
    return reading + watch.seconds();
  }

  /// Each step samples and downloads its tokens, but is fed fresh ones: a model that fell into
  /// repeating itself would read the same experts every time.
  double time_decode(int steps) {
    const std::vector<int32_t> tokens = tokens_.take(size_t{1} * steps * sequences_);
    std::vector<Feed> feeds(sequences_);
    const Stopwatch watch;
    for (size_t next = 0; next < tokens.size();) {
      for (int slot = 0; slot < sequences_; ++slot, ++next) {
        feeds[slot] = {slot, {&tokens[next], 1}, true};
        if (next + sequences_ < tokens.size()) feeds[slot].next = tokens[next + sequences_];
      }
      engine_.step(Phase::kDecode, feeds);
    }
    return watch.seconds();
  }

  /// The head, if there is one, drafts in earnest, but fresh tokens are verified for the same
  /// reason. None stays, though a cycle costs nearly the same however many do.
  double time_draft_cycles(int cycles) {
    const size_t rows = 1 + options_.drafts;
    const std::vector<int32_t> tokens = tokens_.take(rows * cycles * sequences_);
    std::vector<Lead> leads(sequences_);
    std::vector<Feed> feeds(sequences_);
    time_decode(1);  // for the head to start from
    const Stopwatch watch;
    for (size_t next = 0; next < tokens.size();) {
      const int length = engine_.sequences().length(0);
      for (int slot = 0; slot < sequences_; ++slot, next += rows) {
        leads[slot] = {slot, tokens[next]};
        feeds[slot] = {slot, {&tokens[next], rows}, true, true};
      }
      if (engine_.can_draft()) engine_.draft(leads, options_.drafts);
      engine_.step(Phase::kDecode, feeds);
      for (int slot = 0; slot < sequences_; ++slot) engine_.rewind(slot, length + 1);
    }
    return watch.seconds();
  }

  Engine& engine_;
  const BenchmarkOptions& options_;
  int sequences_;
  RandomTokens tokens_;
};

}  // namespace

int64_t BenchmarkOptions::context() const {
  return int64_t{std::ranges::max(depths)} + std::max({prefill_tokens, decode_reach(), 1});
}

int64_t BenchmarkOptions::extra_cache_tokens() const {
  const int64_t length = int64_t{std::ranges::max(depths)} + decode_reach();
  return (batch - 1) * round_up(length, kPageTokens);
}

double measure_link(Backend& backend, size_t room) {
  constexpr size_t kBlockBytes = size_t{64} << 20;
  constexpr int kCopies = 8;
  const size_t bytes = std::min(room, kBlockBytes);
  const Buffer from = backend.allocate_pinned(bytes);
  const Buffer to = backend.allocate(bytes);
  const Transfer block{to.get(), from.get(), bytes};
  const auto time_copies = [&] {
    const Stopwatch watch;
    for (int i = 0; i < kCopies; ++i) backend.copy_aside({&block, 1});
    backend.join_copies();
    backend.copy_all({});
    return watch.seconds();
  };
  time_copies();  // an idle link runs slower
  return static_cast<double>(kCopies * bytes) / time_copies();
}

void run_benchmark(Engine& engine, const BenchmarkOptions& options,
                   const std::function<void(const Rates&)>& report, const Progress& progress) {
  Benchmark benchmark(engine, options);
  if (options.skew) benchmark.learn_skew();
  for (int i = 0; i < options.warm_ups; ++i) benchmark.warm_up();
  for (const int depth : std::set(options.depths.begin(), options.depths.end())) {
    benchmark.extend_to(depth, progress);
    report(benchmark.measure(depth));
  }
}

}  // namespace godwit
