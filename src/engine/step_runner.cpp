#include "engine/step_runner.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "engine/calibration.h"

namespace godwit {
namespace {

Pieces allocate_lasting(Backend& backend, const Model& model, const Capacity& capacity) {
  Pieces counter(backend.largest_allocation());
  const StepMemory outline(model, capacity, counter);
  return counter.allocate(backend);
}

}  // namespace

// Calibration comes first, so that its memory is free again before the plan's is taken.
StepRunner::StepRunner(Backend& backend, const Model& model, const MemoryPlan& plan)
    : StepRunner(backend, model, plan, calibrate(backend, model, plan.capacity)) {}

StepRunner::StepRunner(Backend& backend, const Model& model, const MemoryPlan& plan,
                       const std::vector<std::vector<float>>& codec_tables)
    : backend_(backend),
      lasting_(allocate_lasting(backend, model, plan.capacity)),
      scratch_(backend.allocate(plan.scratch)),
      workspace_(backend.allocate(std::max(plan.workspace, Arena::kAlignment))),
      memory_(model, plan.capacity, lasting_),
      host_inputs_(memory_.input_bytes()) {
  const bool is_mapped =
      !model.experts.empty() && !model.experts.front().stacks.front().mapped.empty();
  require(!is_mapped || plan.capacity.maps_experts,
          "the plan needs experts that the model left in their files");
  if (plan.capacity.has_expert_cache()) {
    const ByteRanges shared = {
        std::span(scratch_.get(), plan.scratch).last(plan.shared_scratch),
        std::span(workspace_.get(), plan.workspace).last(plan.shared_workspace)};
    offload_ = std::make_unique<Offload>(backend, model, plan.capacity, memory_.routed(), shared);
  }
  if (backend.relays_tokens() && !offload_) {  // a cache of experts learns from every step
    relayed_ = backend.allocate_pinned(sizeof(int32_t) *
                                       plan.capacity.largest_step(Phase::kDecode).outputs);
  }
  for (size_t layer = 0; layer < codec_tables.size(); ++layer) {
    const std::span<const float> tables = codec_tables[layer];
    if (tables.empty()) continue;
    backend.upload(memory_.layers()[layer].codec_tables, tables.data(), tables.size_bytes());
  }
}

void StepRunner::impose_skew() {
  require(offload_ != nullptr, "skewed routing needs a cache of offloaded experts");
  wait();
  compiled_.clear();
  offload_->impose_skew();
}

void StepRunner::refill_experts() {
  if (offload_) offload_->refill();
}

void StepRunner::upload_inputs(const StepShape& shape) {
  backend_.upload(memory_.inputs(), host_inputs_.data(), inputs(shape).bytes);
}

StepRunner::CompiledStep& StepRunner::ready(const StepShape& shape) {
  CompiledStep& step = compiled(shape);
  if (++step.runs <= 2) ++cold_runs_;
  upload_inputs(shape);
  return step;
}

Tensor StepRunner::run(const StepShape& shape) {
  relayed_count_ = 0;  // which a failure may have left
  const CompiledStep& step = ready(shape);
  if (offload_) offload_->prepare(shape);
  step.executable->run();
  return step.logits;
}

std::span<const int32_t> StepRunner::wait(int tokens) {
  const size_t routed = offload_ ? offload_->ids_to_learn() : 0;
  // With no tokens it still waits, or work could be neither timed nor cancelled.
  fetched_.resize(routed > 0 ? memory_.routed() - memory_.sampled() + routed : std::max(tokens, 1));
  backend_.download(fetched_.data(), memory_.sampled(), fetched_.size() * sizeof(int32_t));
  if (routed > 0) offload_->learn(std::span(fetched_).last(routed));
  return std::span(fetched_).first(tokens);
}

Tensor StepRunner::follow(const StepShape& shape, bool takes_drawn) {
  const CompiledStep& step = ready(shape);
  backend_.relay_tokens(memory_.sampled(), shape.rows,
                        reinterpret_cast<int32_t*>(relayed_.get()) + relayed_count_,
                        takes_drawn ? StepInputs(shape, Arena(memory_.inputs())).rows : nullptr);
  relayed_count_ += shape.rows;
  step.executable->run();
  return step.logits;
}

std::span<const int32_t> StepRunner::wait_for_followed() {
  const auto count = static_cast<size_t>(std::exchange(relayed_count_, 0));
  if (count > 0) backend_.await_relay();
  return {reinterpret_cast<const int32_t*>(relayed_.get()), count};
}

StepProgram StepRunner::record_step(const StepShape& shape) const {
  StepProgram step = memory_.record(shape, Arena(scratch_.get()));
  if (offload_) offload_->adapt(shape, step.program.ops());
  return step;
}

std::unique_ptr<Executable> StepRunner::compile(const Program& program,
                                                std::span<const Op> ops) const {
  return offload_ ? offload_->compile(ops, scratch_of(program), workspace_.get())
                  : backend_.compile(ops, workspace_.get());
}

std::span<std::byte> StepRunner::scratch_of(const Program& program) const {
  return {scratch_.get(), program.scratch_bytes()};
}

StepRunner::CompiledStep& StepRunner::compiled(const StepShape& shape) {
  auto found = std::ranges::find(compiled_, shape, &CompiledStep::shape);
  if (found == compiled_.end()) {
    if (compiled_.size() == kMaxCompiledSteps) compiled_.pop_back();
    const StepProgram step = record_step(shape);
    const std::span<const Op> ops = step.program.ops();
    compiled_.push_back(
        {shape,
         offload_ ? offload_->compile(shape, ops, scratch_of(step.program), workspace_.get())
                  : compile(step.program, ops),
         step.logits});
    found = compiled_.end() - 1;
  }
  std::rotate(compiled_.begin(), found, found + 1);
  return compiled_.front();
}

}  // namespace godwit
