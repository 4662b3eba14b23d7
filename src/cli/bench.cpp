#include <algorithm>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/console.h"
#include "cli/profile_report.h"
#include "core/error.h"
#include "engine/benchmark.h"
#include "engine/layer_check.h"
#include "frontend/planned_model.h"
#include "frontend/sampling.h"

namespace godwit::cli {
namespace {

constexpr int kHostPrefill = 512;
constexpr int kDevicePrefill = 4096;

Sampler default_sampler(const ModelOptions& options, const PlannedModel& planned) {
  if (options.model.empty()) return make_sampler(kTimingSampling);
  try {
    return make_sampler(load_text_assets(planned.path()).sampling);
  } catch (const Error&) {
    return make_sampler(kTimingSampling);  // a model is timed even without a usable tokenizer
  }
}

/// Plans for just what the timings, the routing count and the check need.
PlanOptions plan_options(const BenchOptions& options, const BenchmarkOptions& timings,
                         const ModelConfig& config) {
  PlanOptions plan = options.model.plan;
  const int limit = plan.context.value_or(kMaxContext);
  require(timings.context() <= limit,
          "the depth and the timed tokens make a sequence of {}, and the context holds {}; lower "
          "-d, -p or -n{}",
          timings.context(), limit, plan.context ? ", or raise --ctx" : "");

  const int wanted =
      std::max(options.check ? kCheckedContext : 0, has_routing_bounds(config) ? kRoutingRows : 0);
  const auto context =
      std::max(timings.context(), std::min<int64_t>(wanted, config.trained_context));
  plan.context = plan.context.value_or(static_cast<int>(context));
  plan.slots = timings.batch;

  const int64_t cache = round_up(*plan.context, kPageTokens) + timings.extra_cache_tokens();
  const int cache_limit = round_up(plan.cache_tokens.value_or(kMaxCacheTokens), kPageTokens);
  require(cache <= cache_limit, "the sequences need a cache of {} tokens, and {} is {}", cache,
          plan.cache_tokens ? "--cache-tokens" : "the limit", cache_limit);
  plan.cache_tokens = plan.cache_tokens.value_or(static_cast<int>(cache));
  return plan;
}

std::string percent(const Agreement& agreement) {
  return agreement.total > 0 ? fmt::format("{:.1f}%", 100 * agreement.share()) : "-";
}

/// Returns the largest error of a layer.
double check(Backend& backend, const Model& model, const MemoryPlan& plan, ThreadPool& pool) {
  const Stopwatch watch;
  ProgressBar bar("checking", ProgressBar::Unit::kNone);
  const std::vector<CheckedStep> steps = check_layers(backend, model, plan, pool, bar.callback());

  constexpr std::string_view kRow = "{:8}{:>6}{:>11}{:>17}{:>17}{:>8}{:>14}{:>13}\n";
  show(fmt::format(kRow, "phase", "rows", "sequences", "error (layer)", "worst row", "logits",
                   "same experts", "same blocks"));
  const auto describe = [](const LayerError& error) {
    return fmt::format("{:.3f}% ({:2})", 100 * error.value, error.layer);
  };
  double largest = 0;
  for (const CheckedStep& step : steps) {
    show(fmt::format(kRow, step.phase == Phase::kPrefill ? "prefill" : "decode", step.rows,
                     step.sequences, describe(step.error), describe(step.row_error),
                     fmt::format("{:.3f}%", 100 * step.logits_error), percent(step.experts),
                     percent(step.blocks)));
    largest = std::max(largest, step.error.value);
  }
  require_accurate(steps);
  show(fmt::format("check passed in {:.1f} s\n", watch.seconds()));
  return largest;
}

/// Shows the checks at a depth, and returns their largest error.
double judge(std::span<const DepthCheck> checks) {
  double largest = 0;
  for (const DepthCheck& check : checks) {
    show(
        fmt::format("against the references, {} at {}: attention's error {:.3f}%, same blocks {}\n",
                    check.phase == Phase::kPrefill ? "prefill" : "decoding", check.position,
                    100 * check.error, percent(check.blocks)));
    require_accurate(check);
    largest = std::max(largest, check.error);
  }
  return largest;
}

/// Shows the routing, and returns it as JSON keyed by the number of rows. Only random weights are
/// held to the bounds: a file routes as it does.
nlohmann::json check_routing(Engine& engine, bool is_random) {
  const std::vector<ExpertsTouched> touched = measure_routing(engine);
  nlohmann::json by_rows = nlohmann::json::object();
  std::string line;
  for (const auto& [rows, experts, layer] : touched) {
    by_rows[std::to_string(rows)] = experts;
    line += fmt::format("{} {:.1f} at {} rows", line.empty() ? "" : ",", experts, rows);
  }
  if (!line.empty()) show(fmt::format("fewest experts touched in a layer:{}\n", line));
  if (is_random) require_spread_routing(engine.config(), touched);
  return by_rows;
}

std::string table_row(const Rates& rates, size_t bytes_per_token, size_t peak_bytes) {
  const auto rate = [](const std::optional<double>& value) {
    return value ? fmt::format("{:.1f}", *value) : "-";
  };
  std::string traffic;
  if (rates.expert_hit_rate) {
    traffic = fmt::format("{:>13.1f}%{:>19}", 100 * *rates.expert_hit_rate,
                          format_bytes(static_cast<size_t>(rates.link_bytes_per_token.value())));
  }
  return fmt::format("{:>8}{:>16}{:>16}{:>14}{:>14}{}{}\n", rates.depth, rate(rates.prefill),
                     rate(rates.decode), format_bytes(bytes_per_token), format_bytes(peak_bytes),
                     rates.draft_cycle_ms ? fmt::format("{:>17.3f}", *rates.draft_cycle_ms) : "",
                     traffic);
}

nlohmann::json or_null(const std::optional<double>& value) {
  return value ? nlohmann::json(*value) : nlohmann::json();
}

}  // namespace

void bench(const BenchOptions& options) {
  const PlannedModel planned(options.model, console_reporter());
  Backend& backend = planned.backend();
  const auto checkers =
      options.check ? std::make_unique<ThreadPool>(options.model.device.threads) : nullptr;
  const BenchmarkOptions timings{
      .prefill_tokens =
          options.prefill_tokens.value_or(backend.is_host() ? kHostPrefill : kDevicePrefill),
      .decode_tokens = options.decode_tokens,
      .depths = options.depths,
      .batch = options.batch,
      .drafts = options.model.plan.drafts.value_or(0),
      .warm_ups = backend.is_host() ? 1 : 2,  // a GPU records a step when it runs a second time
      .repeats = options.repeats,
      .sampler = default_sampler(options.model, planned),
      .skew = options.skew,
      .profile = options.profile,
      .checkers = checkers.get(),
      .ceilings = known_ceilings(backend.name())};
  const MemoryPlan plan = planned.plan(plan_options(options, timings, planned.config()));
  const bool caches_experts = plan.capacity.cached_experts > 0;
  require(caches_experts || !options.skew,
          "--skew measures a cache of offloaded experts, and the plan has none; see --gpu-memory");
  require(!options.check || !plan.capacity.maps_experts,
          "--check needs enough host memory to pin the experts");

  const double link_rate =
      plan.offloaded > 0 ? measure_link(backend, plan.total() - plan.reserve) : 0;
  const size_t free_at_start = backend.free_bytes() + backend.overhead_bytes();
  const Stopwatch loading;
  const Model model = planned.load(plan);
  const double load_seconds = loading.seconds();
  show(planned.summary(plan) + fmt::format("loaded in {:.1f} s\n", load_seconds));

  nlohmann::json common = {{"device", backend.name()},
                           {"load_s", load_seconds},
                           {"batch", timings.batch},
                           {"prefill_tokens", timings.prefill_tokens},
                           {"decode_tokens", timings.decode_tokens}};
  if (plan.offloaded > 0) {
    show(fmt::format("the link from the host gives {:.1f} GB/s\n", link_rate / 1e9));
    common["link_bytes_per_s"] = link_rate;
  }
  if (options.check) {
    common["check_error"] = check(backend, model, plan, *checkers);
  }
  Engine engine(backend, model, plan, planned.path().string());
  common["experts_touched"] = check_routing(engine, options.model.model.empty());

  // The table is written either way, so that a run which is cut short leaves its finished depths.
  const auto write = options.json ? show : print;
  write(fmt::format("   depth   prefill tok/s    decode tok/s   bytes/token   peak memory{}{}\n",
                    timings.drafts > 0 ? "   draft cycle ms" : "",
                    caches_experts ? "   expert hits   link bytes/token" : ""));
  nlohmann::json report = nlohmann::json::array();
  std::string profiles;
  const auto add_profile = [&](const std::string& phase, int depth, const auto& profile) {
    if (!profile) return;
    profiles += profile_table(*profile, phase, depth);
    report.back()[phase + "_profile"] = profile_json(*profile);
  };
  const auto add_depth = [&](const Rates& rates) {
    const size_t bytes_per_token =
        model.sizes.bytes_per_token +
        state_bytes_per_token(model.config, plan.capacity.state_shape(), rates.depth);
    // Free memory moves with every other process: too much on the host, and a GPU's may even rise.
    const size_t known = plan.total() - plan.reserve + backend.overhead_bytes();
    const size_t fall = free_at_start - std::min(free_at_start, backend.free_bytes());
    const size_t peak_bytes = backend.is_host() ? known : std::max(known, fall);
    write(table_row(rates, bytes_per_token, peak_bytes));
    report.push_back(common);
    report.back().update({{"depth", rates.depth},
                          {"prefill_tok_s", or_null(rates.prefill)},
                          {"decode_tok_s", or_null(rates.decode)},
                          {"bytes_per_token", bytes_per_token},
                          {"peak_bytes", peak_bytes}});
    if (options.check) report.back()["attention_error"] = judge(rates.checks);
    if (rates.draft_cycle_ms) report.back()["draft_cycle_ms"] = *rates.draft_cycle_ms;
    if (rates.expert_hit_rate) {
      report.back().update({{"expert_hit_rate", *rates.expert_hit_rate},
                            {"link_bytes_per_token", rates.link_bytes_per_token.value()},
                            {"skew", timings.skew}});
    }
    add_profile("prefill", rates.depth, rates.prefill_profile);
    add_profile("decode", rates.depth, rates.decode_profile);
    add_profile("verify", rates.depth, rates.verify_profile);
  };
  ProgressBar bar("reaching the depth", ProgressBar::Unit::kTokens);
  run_benchmark(engine, timings, add_depth, bar.callback());
  write(profiles);
  if (options.json) print(report.dump(2) + "\n");
}

}  // namespace godwit::cli
