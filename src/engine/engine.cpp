#include "engine/engine.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.h"

namespace godwit {
namespace {

constexpr StepShape kPlainStep{Phase::kDecode, 1, 1, 1};

}  // namespace

Engine::Engine(Backend& backend, const Model& model, const MemoryPlan& plan, std::string name)
    : model_(model),
      name_(std::move(name)),
      capacity_(plan.capacity),
      runner_(backend, model, plan),
      sequences_(capacity_.slots, capacity_.context, capacity_.pages),
      draft_policy_(capacity_.adapts_drafts),
      samplers_(capacity_.slots),
      token_counts_(capacity_.slots),
      trails_(capacity_.slots) {
  if (capacity_.draft_head) head_.emplace(runner_, sequences_, capacity_);
}

void Engine::set_sampler(int slot, const Sampler& sampler, std::span<const int32_t> prompt,
                         std::span<const int32_t> reply) {
  require_in_vocabulary(prompt);
  require_in_vocabulary(reply);
  samplers_.at(slot) = sampler;
  ahead_.reset();
  if (!sampler.has_penalties()) return;
  std::vector<uint32_t>& counts = token_counts_[slot];
  counts.assign(config().vocab_size, 0);
  for (const int32_t token : prompt) counts[token] = kInPrompt;
  for (const int32_t token : reply) ++counts[token];
  runner_.backend().upload(runner_.memory().token_counts(slot), counts.data(),
                           counts.size() * sizeof(uint32_t));
}

std::span<const int32_t> Engine::step(Phase phase, std::span<const Feed> feeds) {
  const std::span<const int32_t> drawn = try_step(phase, feeds);
  if (std::ranges::count(drawn, Sample::kBadLogits) > 0) fail("{}", bad_logits_message());
  return drawn;
}

std::span<const int32_t> Engine::try_step(Phase phase, std::span<const Feed> feeds,
                                          const std::function<void()>& meanwhile) {
  const StepShape shape = checked_shape(phase, feeds);
  start(shape, feeds);
  if (meanwhile) meanwhile();
  const std::span<const int32_t> drawn =
      can_look_ahead(shape, feeds[0]) ? look_ahead(feeds[0]) : runner_.wait(shape.outputs);
  logprobs_.resize(shape.logprobs ? shape.outputs : 0);
  if (!logprobs_.empty()) {
    runner_.backend().download(logprobs_.data(), runner_.memory().logprobs(),
                               logprobs_.size() * sizeof(Logprobs));
  }

  kept_.clear();
  for (size_t output = 0; const Feed& feed : feeds) {
    const auto first = std::ssize(kept_);
    keep_right_drafts(feed, drawn.subspan(output, feed.outputs()));
    output += feed.outputs();
    if (!shape.logprobs) continue;
    logprobs_.erase(logprobs_.begin() + std::ssize(kept_),
                    logprobs_.begin() + first + feed.outputs());
  }
  return kept_;
}

std::string Engine::bad_logits_message() const {
  return name_ + ": the model's logits are NaN or infinite; its weights may be damaged";
}

void Engine::expect(const Lead& lead) {
  require_in_vocabulary({&lead.token, 1});
  if (head_) head_->expect(lead.slot, lead.token);
}

std::span<const int32_t> Engine::draft(std::span<const Lead> leads, int depth,
                                       std::span<float> logits) {
  require(head_.has_value(), "{}: no draft head is loaded", name_);
  require(!leads.empty() && depth >= 1 && depth <= capacity_.drafts,
          "drafting takes at least one sequence and a depth from 1 to {}", capacity_.drafts);
  for (const Lead& lead : leads) {
    require_in_vocabulary({&lead.token, 1});
    require(std::ranges::count(leads, lead.slot, &Lead::slot) == 1 &&
                sequences_.room(lead.slot, static_cast<int>(leads.size())) >= depth - 1,
            "slot {} must be drafted for once, and have room for {} drafts", lead.slot, depth);
  }
  latest_ = {};
  return head_->draft(leads, samplers_, depth, logits);
}

void Engine::logits(int first_row, std::span<float> out) {
  const int vocabulary = config().vocab_size;
  const auto count = static_cast<int>(out.size() / vocabulary);
  require(first_row >= 0 && first_row + count <= latest_.rows && out.size() % vocabulary == 0,
          "the latest step has {} rows of {} logits, not {} logits from row {}", latest_.rows,
          vocabulary, out.size(), first_row);

  for (int done = 0; done < count; done += Capacity::kLogitRows) {
    const int outputs = std::min(count - done, Capacity::kLogitRows);
    const StepShape shape{latest_.phase, latest_.rows, 0, outputs, Pass::kLogits};
    std::ranges::generate_n(runner_.inputs(shape).output_rows, outputs,
                            [row = first_row + done]() mutable { return row++; });
    const Tensor rows = runner_.run(shape);
    runner_.backend().download(&out[size_t{1} * done * vocabulary], rows.data, rows.bytes());
  }
  if (!std::ranges::all_of(out, [](float x) { return std::isfinite(x); })) {
    fail("{}", bad_logits_message());
  }
}

std::vector<int32_t> Engine::trace_experts(Phase phase, std::span<const Feed> feeds) {
  Backend& backend = runner_.backend();
  StepShape shape = checked_shape(phase, feeds);
  shape.outputs = 0;
  const size_t layer_ids = size_t{1} * shape.rows * config().moe.value().experts_used;
  const size_t layers = config().layers.size();

  // Layers share one tensor of ids. Here each gets its own.
  Program program = runner_.record(shape);
  std::vector<Buffer> chosen;
  for (Op& op : program.ops()) {
    if (auto* route = std::get_if<Route>(&op)) {
      route->ids.data = chosen.emplace_back(backend.allocate(route->ids.bytes())).get();
    } else if (auto* experts = std::get_if<Experts>(&op)) {
      experts->ids.data = chosen.back().get();
    }
  }
  const auto executable = runner_.compile(program, program.ops());
  describe(shape, feeds);
  runner_.upload_inputs(shape);
  executable->run();

  std::vector<int32_t> ids(layers * layer_ids);
  for (size_t layer = 0; layer < layers; ++layer) {
    backend.download(&ids[layer * layer_ids], chosen[layer].get(), layer_ids * sizeof(int32_t));
  }
  return ids;
}

int Engine::rewind(int slot, int length) {
  if (length >= sequences_.length(slot)) return sequences_.length(slot);
  ahead_.reset();
  Trail& trail = trails_[slot];
  if (const int dropped = sequences_.length(slot) - length; dropped <= trail.drafts()) {
    trail.take_back(dropped);
  } else {
    if (runner_.memory().has_recurrent_state()) length = 0;
    trail = {};
  }
  if (head_) head_->expect(slot, sequences_.tokens(slot)[length]);
  sequences_.truncate(slot, length);
  return length;
}

void Engine::settle() {
  ahead_.reset();
  if (!head_) return;
  head_->catch_up();
  latest_ = {};
}

ByteRanges Engine::state(int slot) {
  replay_journal(slot);
  return runner_.memory().recurrent_state(slot);
}

Snapshot Engine::snapshot(int slot) {
  Snapshot saved{.length = sequences_.length(slot)};
  if (saved.length == 0) return saved;
  settle();
  for (const auto part : state(slot)) {
    const size_t offset = saved.state.size();
    saved.state.resize(offset + part.size());
    runner_.backend().download(&saved.state[offset], part.data(), part.size());
  }
  return saved;
}

void Engine::restore(int slot, const Snapshot& snapshot) {
  settle();
  sequences_.truncate(slot, snapshot.length);
  trails_[slot] = {};
  if (snapshot.length == 0) return;
  for (size_t offset = 0; const auto part : state(slot)) {
    runner_.backend().upload(part.data(), &snapshot.state.at(offset), part.size());
    offset += part.size();
  }
  runner_.wait();
}

void Engine::require_in_vocabulary(std::span<const int32_t> tokens) const {
  for (const int32_t token : tokens) {
    require(token >= 0 && token < config().vocab_size,
            "{}: token id {} is outside the vocabulary of {}", name_, token, config().vocab_size);
  }
}

/// Queues the step, unless that has been done.
void Engine::start(const StepShape& shape, std::span<const Feed> feeds) {
  const std::optional<StepAhead> ahead = ahead_;
  const Feed& first = feeds.front();
  const bool is_queued = ahead && shape == kPlainStep && first.slot == ahead->lead.slot &&
                         first.tokens[0] == ahead->lead.token &&
                         sequences_.length(first.slot) == ahead->length;
  describe(shape, feeds);
  if (is_queued) return;
  if (shape.masked) upload_masks(feeds);
  runner_.run(shape);
}

/// Only a lone sequence gains: any that ended in a batch would waste a step for all. The next must
/// need nothing more from the host, such as a count for penalties or a page.
bool Engine::can_look_ahead(const StepShape& shape, const Feed& feed) const {
  if (capacity_.drafts > 0 || !runner_.can_follow()) return false;
  if (shape != kPlainStep || !feed.next) return false;
  const int length = sequences_.length(feed.slot);
  return !samplers_[feed.slot].has_penalties() && length % kPageTokens != 0 &&
         length < capacity_.context;
}

/// Queues the step after the one under way, and returns the token that this one draws.
std::span<const int32_t> Engine::look_ahead(const Feed& feed) {
  const int slot = feed.slot;
  const bool takes_drawn = feed.next == Feed::kDrawn;
  StepAhead ahead{{slot, takes_drawn ? 0 : feed.next.value_or(0)}, sequences_.length(slot)};
  const Feed next{slot, {&ahead.lead.token, 1}, true};
  describe(kPlainStep, {&next, 1});
  sequences_.truncate(slot, ahead.length);
  trails_[slot].take_back(1);
  latest_ = {};

  runner_.follow(kPlainStep, takes_drawn);
  const std::span<const int32_t> drawn = runner_.wait_for_followed();
  if (takes_drawn) ahead.lead.token = drawn[0];
  ahead_ = ahead;
  return drawn;
}

StepShape Engine::checked_shape(Phase phase, std::span<const Feed> feeds) const {
  const int drafts = phase == Phase::kDecode ? capacity_.drafts : 0;
  for (const Feed& feed : feeds) {
    require_in_vocabulary(feed.tokens);
    if (feed.next && feed.next != Feed::kDrawn) require_in_vocabulary({&*feed.next, 1});
    require(feed.outputs() <= 1 + drafts, "{} drafts are outside the plan, which has up to {} here",
            feed.outputs() - 1, drafts);
    const int64_t words = int64_t{feed.outputs()} * Sample::mask_words(config().vocab_size);
    require(feed.masks.empty() || std::ssize(feed.masks) == words,
            "slot {} must have a mask for each output, or none", feed.slot);
  }
  const StepShape shape = StepShape::of(phase, feeds);
  const StepShape largest = capacity_.largest_step(phase);
  require(shape.rows >= 1 && shape.rows <= largest.rows && shape.runs <= largest.runs,
          "a step of {} rows in {} runs is outside the plan, which has up to {} in {}", shape.rows,
          shape.runs, largest.rows, largest.runs);
  sequences_.require_room(feeds);
  return shape;
}

void Engine::describe(const StepShape& shape, std::span<const Feed> feeds) {
  ahead_.reset();
  if (head_) {
    for (const Feed& feed : feeds) head_->expect(feed.slot, feed.tokens.front());
    settle();
  }
  if (shape.phase == Phase::kPrefill) {
    for (const Feed& feed : feeds) replay_journal(feed.slot);
  }
  const StepInputs inputs = runner_.inputs(shape);
  sequences_.append(feeds, inputs.rows, inputs.runs);
  sequences_.upload_changes(runner_.backend(), runner_.memory().page_table());
  if (shape.phase == Phase::kDecode) advance_trails(feeds, inputs);

  for (int index = 0, output = 0; const Feed& feed : feeds) {
    const Run& run = inputs.runs[index++];
    for (int row = run.rows - feed.outputs(); row < run.rows && output < shape.outputs; ++row) {
      inputs.output_rows[output] = run.first_row + row;
      inputs.samplers[output++] = samplers_[feed.slot];
    }
  }
  if (head_) head_->fall_behind(shape, inputs);
  latest_ = shape;
}

void Engine::advance_trails(std::span<const Feed> feeds, const StepInputs& inputs) {
  for (size_t i = 0; i < feeds.size(); ++i) {
    inputs.state_positions[i] =
        trails_[feeds[i].slot].advance(inputs.runs[i], feeds[i].drafted, capacity_.state_shape());
  }
}

void Engine::replay_journal(int slot) {
  const int lag = std::exchange(trails_.at(slot), {}).lag();
  if (lag == 0 || !config().gated_delta) return;
  ahead_.reset();
  const int length = sequences_.length(slot);
  const StepInputs inputs = runner_.inputs(kReplayStep);
  inputs.runs[0] = {.position = length, .slot = slot};
  inputs.state_positions[0] = {length - lag, length};
  runner_.run(kReplayStep);
}

void Engine::upload_masks(std::span<const Feed> feeds) {
  const size_t words = Sample::mask_words(config().vocab_size);
  masks_.clear();
  for (const Feed& feed : feeds) {
    if (feed.masks.empty()) masks_.insert(masks_.end(), feed.outputs() * words, ~0u);
    masks_.insert(masks_.end(), feed.masks.begin(), feed.masks.end());
  }
  runner_.backend().upload(runner_.memory().masks(), masks_.data(),
                           masks_.size() * sizeof(uint32_t));
}

/// Empties the sequence if a token that counts came from bad logits.
void Engine::keep_right_drafts(const Feed& feed, std::span<const int32_t> drawn) {
  if (drawn.empty()) return;
  const std::span<const int32_t> drafts = feed.tokens.last(drawn.size() - 1);
  const auto wrong = static_cast<int>(drafts.end() - std::ranges::mismatch(drafts, drawn).in1);
  drawn = drawn.first(drawn.size() - wrong);
  if (drawn.back() == Sample::kBadLogits) {
    rewind(feed.slot, 0);
    kept_.push_back(Sample::kBadLogits);
    return;
  }
  rewind(feed.slot, sequences_.length(feed.slot) - wrong);
  if (head_) head_->expect(feed.slot, drawn.back());
  for (const int32_t token : drawn) {
    kept_.push_back(token);
    if (samplers_[feed.slot].has_penalties()) count_for_penalties(feed.slot, token);
  }
}

void Engine::count_for_penalties(int slot, int32_t token) {
  const uint32_t count = ++token_counts_[slot][token];
  runner_.backend().upload(runner_.memory().token_counts(slot) + token, &count, sizeof(count));
}

}  // namespace godwit
