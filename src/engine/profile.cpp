#include "engine/profile.h"

#include <algorithm>

#include "engine/stopwatch.h"

namespace godwit {
namespace {

/// Replays go on for about this long, so that starting and waiting count for little.
constexpr double kTimedSeconds = 0.02;
constexpr int kMaxReplays = 20;

template <class... Kinds>
bool is_at(std::span<const Op> ops, size_t index) {
  return index < ops.size() && (std::holds_alternative<Kinds>(ops[index]) || ...);
}

/// Ops that a back end fuses share a stage. A product is named after its neighbours.
std::string_view stage_of(std::span<const Op> ops, size_t i) {
  if (is_at<Embed>(ops, i)) return "embedding";
  if (is_at<NgramEmbed, NgramGate>(ops, i) || is_at<NgramEmbed, NgramGate>(ops, i - 1)) {
    return "n-gram embedding";
  }
  if (is_at<GatherRows>(ops, i) || is_at<GatherRows>(ops, i - 1) || is_at<GatherRows>(ops, i - 2)) {
    return "head";
  }
  if (is_at<Accumulate, Norm, MixStreams>(ops, i)) return "residual streams";
  if (is_at<Conv, GatedDelta, GatedNorm>(ops, i)) return "delta rule";
  if (is_at<PrepareAttention, PrepareIndex>(ops, i)) return "rope and cache";
  if (is_at<EnterCodec, LeaveCodec>(ops, i)) return "cache codec";
  if (is_at<SelectBlocks>(ops, i)) return "block selection";
  if (is_at<Attention>(ops, i)) return "attention";
  if (is_at<Route, Experts>(ops, i)) return "experts";
  if (is_at<FeedForward>(ops, i)) return "feed-forward";
  if (is_at<Sample>(ops, i)) return "sampling";
  if (is_at<Route>(ops, i + 1)) return "router";
  if (is_at<Conv>(ops, i + 1)) return "delta inputs";
  if (is_at<GatedNorm>(ops, i - 1)) return "delta output";
  if (is_at<PrepareAttention>(ops, i + 1)) return "attention inputs";
  if (is_at<Attention, LeaveCodec>(ops, i - 1)) return "attention output";
  return "other";
}

struct StageOps {
  std::string_view name;
  std::vector<Op> ops;
  size_t last_start = 0;  ///< where in the step its last stretch of ops begins
};

/// In the order of their last stretches.
std::vector<StageOps> split_into_stages(std::span<const Op> ops) {
  std::vector<StageOps> stages;
  for (size_t i = 0; i < ops.size(); ++i) {
    const std::string_view name = stage_of(ops, i);
    auto stage = std::ranges::find(stages, name, &StageOps::name);
    if (stage == stages.end()) stage = stages.insert(stage, {name});
    if (i == 0 || stage_of(ops, i - 1) != name) stage->last_start = i;
    stage->ops.push_back(ops[i]);
  }
  std::ranges::sort(stages, {}, &StageOps::last_start);
  return stages;
}

double time_replays(StepRunner& runner, Executable& executable, int replays) {
  const Stopwatch watch;
  for (int i = 0; i < replays; ++i) executable.run();
  runner.wait();
  return watch.seconds() / replays;
}

double time_ops(StepRunner& runner, const Program& program, std::span<const Op> ops) {
  const auto executable = runner.compile(program, ops);
  const double first = time_replays(runner, *executable, 1);
  if (first >= kTimedSeconds) return first;
  time_replays(runner, *executable, 1);  // a GPU records a program when it runs a second time
  const int replays = first * kMaxReplays < kTimedSeconds
                          ? kMaxReplays
                          : static_cast<int>(kTimedSeconds / first) + 1;
  return time_replays(runner, *executable, replays);
}

Ceilings best_rates(std::span<const Stage> stages) {
  Ceilings best;
  for (const Stage& stage : stages) {
    best.bytes = std::max(best.bytes, stage.cost.bytes / stage.seconds);
    best.flops = std::max(best.flops, stage.cost.flops / stage.seconds);
  }
  return best;
}

}  // namespace

std::optional<Ceilings> known_ceilings(std::string_view device) {
  // A long read, and a large bf16 product.
  if (device.starts_with("NVIDIA H100 80GB HBM3")) return Ceilings{3.0e12, 798e12};
  return std::nullopt;
}

Profile profile_latest_step(Engine& engine, int depth, const std::optional<Ceilings>& ceilings) {
  StepRunner& runner = engine.runner();
  const Program program = runner.record(engine.latest_step());
  const std::span<const Op> ops = program.ops();
  Profile profile{.rows = std::get<Embed>(ops.front()).out.rows,
                  .seconds = time_ops(runner, program, ops)};

  // Layers share their scratch tensors. With the step run up to a stage's last stretch, every layer
  // of the stage finds real activations, experts and blocks there.
  for (size_t done = 0; const StageOps& stage : split_into_stages(ops)) {
    if (stage.last_start > done) {
      time_replays(runner, *runner.compile(program, ops.subspan(done, stage.last_start - done)), 1);
    }
    done = stage.last_start;
    Cost cost;
    for (const Op& op : stage.ops) cost += cost_of(op, depth);
    profile.stages.push_back({stage.name, cost, time_ops(runner, program, stage.ops)});
  }

  profile.ceilings = ceilings.value_or(best_rates(profile.stages));
  for (Stage& stage : profile.stages) {
    const double moving = stage.cost.bytes / profile.ceilings.bytes;
    const double multiplying = stage.cost.flops / profile.ceilings.flops;
    stage.floor_seconds = std::max(moving, multiplying);
    stage.bound_by_flops = multiplying > moving;
  }
  std::ranges::sort(profile.stages, std::greater(), &Stage::loss);
  return profile;
}

}  // namespace godwit
