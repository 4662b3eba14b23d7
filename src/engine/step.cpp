#include "engine/step.h"

#include <algorithm>

namespace godwit {

StepShape StepShape::of(Phase phase, std::span<const Feed> feeds) {
  StepShape shape{.phase = phase, .runs = static_cast<int>(feeds.size())};
  for (const Feed& feed : feeds) {
    shape.rows += static_cast<int>(feed.tokens.size());
    shape.outputs += feed.sample ? 1 : 0;
  }
  return shape;
}

StepInputs::StepInputs(const StepShape& shape, Arena block)
    : rows(block.take<Row>(shape.head_only ? 0 : shape.rows)),
      runs(block.take<Run>(shape.runs)),
      output_rows(block.take<int32_t>(shape.outputs)),
      samplers(block.take<Sampler>(shape.outputs)),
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
  const int rows = phase == Phase::kPrefill ? chunk : slots;
  const int runs = std::min(rows, slots);
  return {.phase = phase, .rows = rows, .runs = runs, .outputs = runs};
}

StepMemory::StepMemory(const Model& model, const Capacity& capacity, Arena& arena)
    : model_(model),
      capacity_(capacity),
      state_(place_state(model.config, {capacity.slots, capacity.pages, capacity.numerics.cache},
                         arena)),
      page_table_(arena.take<int32_t>(size_t{1} * capacity.slots * pages_for(capacity.context))),
      token_counts_(arena.take<uint32_t>(size_t{1} * capacity.slots * model.config.vocab_size)),
      sampled_(arena.take<int32_t>(capacity.slots)),
      input_bytes_(StepInputs({.rows = std::max(capacity.chunk, capacity.slots),
                               .runs = capacity.slots,
                               .outputs = std::max(capacity.slots, Capacity::kLogitRows)},
                              Arena())
                       .bytes),
      inputs_(arena.take(input_bytes_)) {}

StepProgram StepMemory::record(const StepShape& shape, Arena scratch) const {
  StepProgram step{Program(capacity_.numerics, scratch)};
  const StepInputs inputs(shape, Arena(inputs_));
  const RowTable table = row_table(shape, inputs, page_table_, capacity_.context);

  // Steps of as many rows have their residual in the same place, where a head alone finds it.
  Forward forward(step.program, model_, table);
  if (!shape.head_only) forward.trunk(state_);
  if (shape.outputs == 0) return step;
  step.logits = forward.logits(inputs.output_rows, shape.outputs);
  if (shape.head_only) return step;
  step.program.add(Sample{.table = table,
                          .rows = inputs.output_rows,
                          .samplers = inputs.samplers,
                          .logits = step.logits,
                          .counts = token_counts_,
                          .tokens = sampled_});
  return step;
}

std::vector<std::span<std::byte>> StepMemory::recurrent_state(int slot) const {
  std::vector<std::span<std::byte>> parts;
  const auto add = [&](float* pool, size_t per_slot) {
    if (pool) parts.push_back(std::as_writable_bytes(std::span(pool + slot * per_slot, per_slot)));
  };
  const GatedDeltaConfig delta = model_.config.gated_delta.value_or(GatedDeltaConfig{});
  for (const LayerState& layer : state_) {
    for (const History& history : {layer.pending_index_keys, layer.conv, layer.ple_conv}) {
      add(history.data, size_t{1} * history.length * history.width);
    }
    add(layer.delta, size_t{1} * delta.value_heads * delta.key_dim * delta.value_dim);
  }
  return parts;
}

uint32_t* StepMemory::token_counts(int slot) const {
  return token_counts_ + int64_t{slot} * model_.config.vocab_size;
}

}  // namespace godwit
