#include "engine/engine.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"

namespace godwit {
namespace {

constexpr size_t kMaxCompiledSteps = 32;

StepMemory place_memory(const Model& model, const Capacity& capacity, std::byte* block) {
  Arena arena(block);
  return {model, capacity, arena};
}

}  // namespace

Engine::Engine(Backend& backend, const Model& model, const MemoryPlan& plan, std::string name)
    : backend_(backend),
      model_(model),
      name_(std::move(name)),
      capacity_(plan.capacity),
      lasting_(backend.allocate(plan.cache + plan.state)),
      scratch_(backend.allocate(plan.scratch)),
      workspace_(backend.allocate(std::max(plan.workspace, Arena::kAlignment))),
      memory_(place_memory(model, capacity_, lasting_.get())),
      sequences_(capacity_.slots, capacity_.context, capacity_.pages),
      samplers_(capacity_.slots),
      host_inputs_(memory_.input_bytes()),
      sampled_(capacity_.slots) {}

void Engine::set_sampler(int slot, const Sampler& sampler, std::span<const int32_t> prompt) {
  require_in_vocabulary(prompt);
  samplers_.at(slot) = sampler;
  if (!sampler.has_penalties()) return;
  std::vector<uint32_t> counts(config().vocab_size);
  for (const int32_t token : prompt) counts[token] = kInPrompt;
  backend_.upload(memory_.token_counts(slot), counts.data(), counts.size() * sizeof(uint32_t));
}

std::span<const int32_t> Engine::step(Phase phase, std::span<const Feed> feeds) {
  const StepShape shape = checked_shape(phase, feeds);
  Executable& executable = *compiled(shape).executable;
  upload_inputs(shape, feeds);
  executable.run();
  wait_for_tokens(shape.outputs);

  bool all_finite = true;
  for (int output = 0; const Feed& feed : feeds) {
    if (!feed.sample || sampled_[output++] != Sample::kBadLogits) continue;
    sequences_.truncate(feed.slot, 0);
    all_finite = false;
  }
  if (!all_finite) fail_on_bad_logits();
  return std::span(sampled_).first(shape.outputs);
}

void Engine::logits(int first_row, std::span<float> out) {
  const int vocabulary = config().vocab_size;
  const auto count = static_cast<int>(out.size() / vocabulary);
  require(first_row >= 0 && first_row + count <= latest_.rows && out.size() % vocabulary == 0,
          "the latest step has {} rows of {} logits, not {} logits from row {}", latest_.rows,
          vocabulary, out.size(), first_row);

  for (int done = 0; done < count; done += Capacity::kLogitRows) {
    const int outputs = std::min(count - done, Capacity::kLogitRows);
    const StepShape shape{latest_.phase, latest_.rows, 0, outputs, true};
    const StepInputs inputs(shape, Arena(host_inputs_.data()));
    std::iota(inputs.output_rows, inputs.output_rows + outputs, first_row + done);
    backend_.upload(memory_.inputs(), host_inputs_.data(), inputs.bytes);
    const CompiledStep& head = compiled(shape);
    head.executable->run();
    backend_.download(&out[size_t{1} * done * vocabulary], head.logits.data, head.logits.bytes());
  }
  if (!std::ranges::all_of(out, [](float x) { return std::isfinite(x); })) fail_on_bad_logits();
}

std::vector<int32_t> Engine::trace_experts(Phase phase, std::span<const Feed> feeds) {
  StepShape shape = checked_shape(phase, feeds);
  shape.outputs = 0;
  const size_t layer_ids = size_t{1} * shape.rows * config().moe.value().experts_used;
  const size_t layers = config().layers.size();
  const Buffer trace = backend_.allocate(layers * round_up(layer_ids * 4, Arena::kAlignment));

  // Layers share one tensor of ids. Here each gets its own.
  Program program = memory_.record(shape, Arena(scratch_.get())).program;
  std::vector<int32_t*> chosen;
  Arena arena(trace.get());
  for (Op& op : program.ops()) {
    if (auto* route = std::get_if<Route>(&op)) {
      route->ids.data = chosen.emplace_back(arena.take<int32_t>(layer_ids));
    } else if (auto* experts = std::get_if<Experts>(&op)) {
      experts->ids.data = chosen.back();
    }
  }
  const auto executable = backend_.compile(program.ops(), workspace_.get());
  upload_inputs(shape, feeds);
  executable->run();

  std::vector<int32_t> ids(layers * layer_ids);
  for (size_t layer = 0; layer < layers; ++layer) {
    backend_.download(&ids[layer * layer_ids], chosen[layer], layer_ids * sizeof(int32_t));
  }
  return ids;
}

int Engine::rewind(int slot, int length) {
  const auto held = static_cast<int>(sequences_.tokens(slot).size());
  if (length >= held) return held;
  const int kept = memory_.recurrent_state(slot).empty() ? length : 0;
  sequences_.truncate(slot, kept);
  return kept;
}

Snapshot Engine::snapshot(int slot) {
  Snapshot saved{.length = static_cast<int>(sequences_.tokens(slot).size())};
  if (saved.length == 0) return saved;
  for (const std::span<std::byte> part : memory_.recurrent_state(slot)) {
    const size_t offset = saved.state.size();
    saved.state.resize(offset + part.size());
    backend_.download(&saved.state[offset], part.data(), part.size());
  }
  return saved;
}

void Engine::restore(int slot, const Snapshot& snapshot) {
  sequences_.truncate(slot, snapshot.length);
  if (snapshot.length == 0) return;
  for (size_t offset = 0; const std::span<std::byte> part : memory_.recurrent_state(slot)) {
    backend_.upload(part.data(), &snapshot.state.at(offset), part.size());
    offset += part.size();
  }
  wait_for_tokens(0);
}

void Engine::require_in_vocabulary(std::span<const int32_t> tokens) const {
  for (const int32_t token : tokens) {
    require(token >= 0 && token < config().vocab_size,
            "{}: token id {} is outside the vocabulary of {}", name_, token, config().vocab_size);
  }
}

StepShape Engine::checked_shape(Phase phase, std::span<const Feed> feeds) const {
  for (const Feed& feed : feeds) require_in_vocabulary(feed.tokens);
  const StepShape shape = StepShape::of(phase, feeds);
  const StepShape largest = capacity_.largest_step(phase);
  require(shape.rows >= 1 && shape.rows <= largest.rows && shape.runs <= largest.runs,
          "a step of {} rows in {} runs is outside the plan, which has up to {} in {}", shape.rows,
          shape.runs, largest.rows, largest.runs);
  return shape;
}

void Engine::upload_inputs(const StepShape& shape, std::span<const Feed> feeds) {
  const StepInputs inputs(shape, Arena(host_inputs_.data()));
  sequences_.append(feeds, inputs.rows, inputs.runs);
  for (int run = 0, output = 0; output < shape.outputs; ++run) {
    if (!feeds[run].sample) continue;
    inputs.output_rows[output] = inputs.runs[run].first_row + inputs.runs[run].rows - 1;
    inputs.samplers[output++] = samplers_[feeds[run].slot];
  }
  sequences_.upload_changes(backend_, memory_.page_table());
  backend_.upload(memory_.inputs(), host_inputs_.data(), inputs.bytes);
  latest_ = shape;
}

const Engine::CompiledStep& Engine::compiled(const StepShape& shape) {
  auto found = std::ranges::find(compiled_, shape, &CompiledStep::shape);
  if (found == compiled_.end()) {
    if (compiled_.size() == kMaxCompiledSteps) compiled_.pop_back();
    const StepProgram step = memory_.record(shape, Arena(scratch_.get()));
    compiled_.push_back(
        {shape, backend_.compile(step.program.ops(), workspace_.get()), step.logits});
    found = compiled_.end() - 1;
  }
  std::rotate(compiled_.begin(), found, found + 1);
  return compiled_.front();
}

void Engine::wait_for_tokens(int count) {
  // With no tokens it still waits, or work could be neither timed nor cancelled.
  backend_.download(sampled_.data(), memory_.sampled(), std::max(count, 1) * sizeof(int32_t));
}

void Engine::fail_on_bad_logits() const {
  fail("{}: the model's logits are NaN or infinite; its weights may be damaged", name_);
}

}  // namespace godwit
