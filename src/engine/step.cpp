#include "engine/step.h"

#include <algorithm>

namespace godwit {
namespace {

size_t largest_inputs(const Capacity& capacity) {
  size_t bytes = 0;
  for (const StepShape& shape : capacity.largest_steps()) {
    bytes = std::max(bytes, StepInputs(shape, Arena()).bytes);
  }
  return bytes;
}

size_t routed_ids(const ModelConfig& config, const Capacity& capacity) {
  if (capacity.offloaded_layers == 0) return 0;
  const size_t rows = capacity.largest_step(Phase::kDecode).rows;
  return capacity.offloaded_layers * StepMemory::padded_ids(rows * config.moe.value().experts_used);
}

}  // namespace

StepShape StepShape::of(Phase phase, std::span<const Feed> feeds) {
  StepShape shape{.phase = phase, .runs = static_cast<int>(feeds.size())};
  for (const Feed& feed : feeds) {
    shape.rows += static_cast<int>(feed.tokens.size());
    shape.outputs += feed.outputs();
    shape.masked |= !feed.masks.empty();
    shape.logprobs |= feed.logprobs;
  }
  return shape;
}

StepInputs::StepInputs(const StepShape& shape, Arena block)
    : rows(block.take<Row>(shape.pass == Pass::kLogits ? 0 : shape.rows)),
      runs(block.take<Run>(shape.runs)),
      output_rows(block.take<int32_t>(shape.outputs)),
      samplers(block.take<Sampler>(shape.outputs)),
      state_positions(block.take<StatePositions>(shape.runs)),
      bytes(block.used()) {}

RowTable row_table(const StepShape& shape, const StepInputs& inputs, const int32_t* page_table,
                   int context) {
  return {.rows = inputs.rows,
          .runs = inputs.runs,
          .pages = page_table,
          .row_count = shape.rows,
          .run_count = shape.runs,
          .pages_per_slot = pages_for(context),
          .max_context = context,
          .phase = shape.phase};
}

StepShape Capacity::largest_step(Phase phase) const {
  if (phase == Phase::kDecode) return {phase, slots * (1 + drafts), slots, slots * (1 + drafts)};
  return {phase, chunk, std::min(chunk, slots), std::min(chunk, slots)};
}

std::vector<StepShape> Capacity::largest_steps() const {
  std::vector<StepShape> steps = {kReplayStep};
  for (const Phase phase : {Phase::kDecode, Phase::kPrefill}) {
    const StepShape trunk = largest_step(phase);
    steps.push_back(trunk);
    steps.push_back({phase, trunk.rows, 0, std::min(trunk.rows, kLogitRows), Pass::kLogits});
    if (!draft_head) continue;
    steps.push_back(
        {phase, trunk.rows, trunk.runs, phase == Phase::kDecode ? slots : 0, Pass::kFollow});
  }
  if (draft_head) steps.push_back({Phase::kDecode, slots, slots, slots, Pass::kDraft});
  return steps;
}

StepMemory::StepMemory(const Model& model, const Capacity& capacity, Pieces& memory)
    : model_(model),
      capacity_(capacity),
      state_(place_state(model.config, capacity.state_shape(), memory)),
      page_table_(memory.take<int32_t>(size_t{1} * capacity.slots * pages_for(capacity.context))),
      token_counts_(memory.take<uint32_t>(size_t{1} * capacity.slots * model.config.vocab_size)),
      routed_offset_(padded_ids(capacity.largest_step(Phase::kDecode).outputs)),
      sampled_(memory.take<int32_t>(routed_offset_ + routed_ids(model.config, capacity))),
      masks_(memory.take<uint32_t>(size_t{1} * capacity.largest_step(Phase::kDecode).outputs *
                                   Sample::mask_words(model.config.vocab_size))),
      logprobs_(memory.take<Logprobs>(capacity.largest_step(Phase::kDecode).outputs)),
      kept_(memory.take<float>(capacity.draft_head
                                   ? size_t{1} * capacity.slots * model.config.streams() *
                                         model.config.hidden_size
                                   : 0)),
      input_bytes_(largest_inputs(capacity)),
      inputs_(memory.take(input_bytes_)) {}

StepProgram StepMemory::record(const StepShape& shape, Arena scratch) const {
  StepProgram step{Program(capacity_.numerics, scratch)};
  const StepInputs inputs(shape, Arena(inputs_));
  const RowTable table = row_table(shape, inputs, page_table_, capacity_.context);

  if (shape.pass == Pass::kReplay) {
    replay_journals(step.program, model_.config, state_, inputs.runs, inputs.state_positions);
    return step;
  }

  // Steps of as many rows have their residual in the same place, where a later pass finds it.
  Forward forward(step.program, model_, table, inputs.state_positions);
  Tensor kept;
  if (shape.pass == Pass::kTrunk) {
    forward.trunk(state_);
  } else if (shape.pass != Pass::kLogits) {
    kept = {kept_, DType::kF32, shape.outputs, forward.residual().cols};
    forward.enter_draft_head(shape.pass == Pass::kDraft ? kept : Tensor{});
    const auto run_layer = shape.outputs > 0 ? &Forward::layer : &Forward::cache_only;
    (forward.*run_layer)(model_.draft_head.value().layer, state_.back());
  }
  if (shape.outputs == 0) return step;
  step.logits = forward.logits(inputs.output_rows, shape.outputs, kept);
  if (shape.pass == Pass::kLogits) return step;
  step.program.add(Sample{.table = table,
                          .rows = inputs.output_rows,
                          .samplers = inputs.samplers,
                          .logits = step.logits,
                          .counts = token_counts_,
                          .tokens = sampled_,
                          .masks = shape.masked ? masks_ : nullptr,
                          .logprobs = shape.logprobs ? logprobs_ : nullptr});
  return step;
}

uint32_t* StepMemory::token_counts(int slot) const {
  return token_counts_ + int64_t{slot} * model_.config.vocab_size;
}

}  // namespace godwit
