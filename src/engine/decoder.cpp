#include "engine/decoder.h"

#include <algorithm>
#include <optional>

#include "engine/stopwatch.h"

namespace godwit {
namespace {

constexpr int kLongMatch = 8;

/// The seconds that `work` takes, unless it had to compile a step.
std::optional<double> warm_seconds(const StepRunner& runner, const auto& work) {
  const int64_t cold_runs = runner.cold_runs();
  const Stopwatch watch;
  work();
  return runner.cold_runs() == cold_runs ? std::optional(watch.seconds()) : std::nullopt;
}

}  // namespace

void Decoder::add(const Lead& lead) {
  Sequence& sequence = sequences_.emplace_back(Sequence{lead});
  if (engine_.capacity().drafts == 0) return;
  for (const int32_t token : engine_.sequences().tokens(lead.slot)) sequence.lookup.append(token);
  sequence.lookup.append(lead.token);
}

void Decoder::remove(int slot) {
  std::erase_if(sequences_, [&](const Sequence& sequence) { return sequence.lead.slot == slot; });
}

std::span<Feed> Decoder::propose(int most) {
  const bool goes_on = most > 1;
  most = std::min(most, 1 + engine_.capacity().drafts);
  sources_.clear();
  for (Sequence& sequence : sequences_) {
    const int sharers = static_cast<int>(sequences_.size());
    most = std::min(most, engine_.sequences().room(sequence.lead.slot, sharers));
    sources_.push_back(choose_source(sequence));
  }
  depth_ = policy_.choose_depth(sources_, std::max(most - 1, 0));
  if (depth_ > 0) write_drafts();

  feeds_.clear();
  for (Sequence& sequence : sequences_) {
    sequence.fed[0] = sequence.lead.token;
    sequence.length = engine_.sequences().length(sequence.lead.slot);
    feeds_.push_back({sequence.lead.slot, std::span(sequence.fed).first(1 + depth_), true, true});
    if (goes_on) feeds_.back().next = Feed::kDrawn;
  }
  return feeds_;
}

std::span<const Decoder::Drawn> Decoder::verify() {
  // A step after a prefill also pays for the head's catching up with that.
  const bool is_typical = engine_.latest_step().phase == Phase::kDecode;
  std::span<const int32_t> tokens;
  const auto seconds =
      warm_seconds(engine_.runner(), [&] { tokens = engine_.try_step(Phase::kDecode, feeds_); });
  if (is_typical && seconds) policy_.note_step_time(depth_, *seconds);

  drawn_.clear();
  for (size_t i = 0, first = 0; Sequence& sequence : sequences_) {
    const bool failed = tokens[first] == Sample::kBadLogits;
    const size_t count =
        failed ? 1 : engine_.sequences().length(sequence.lead.slot) - sequence.length;
    Drawn& drawn = drawn_.emplace_back(Drawn{tokens.subspan(first, count)});
    if (!engine_.logprobs().empty()) drawn.logprobs = engine_.logprobs().subspan(first, count);
    if (!failed) learn(sequence, sources_[i], drawn.tokens);
    first += count;
    ++i;
  }
  return drawn_;
}

DraftSource Decoder::choose_source(Sequence& sequence) const {
  const PromptLookup::Match match = sequence.lookup.find();
  sequence.match = DraftSource::kNone;
  if (match.length > 0) {
    sequence.match = match.length < kLongMatch ? DraftSource::kShortMatch : DraftSource::kLongMatch;
    sequence.lookup.continue_match(match, sequence.copied);
  }
  const bool head_is_better =
      policy_.acceptance(DraftSource::kHead) > policy_.acceptance(sequence.match);
  return engine_.can_draft(sequence.lead.slot) && head_is_better ? DraftSource::kHead
                                                                 : sequence.match;
}

/// Every sequence gets as many rows, even one with nothing to guess from: the fewer shapes a step
/// has, the fewer are compiled.
void Decoder::write_drafts() {
  head_leads_.clear();
  for (size_t i = 0; const Sequence& sequence : sequences_) {
    if (sources_[i++] == DraftSource::kHead) head_leads_.push_back(sequence.lead);
  }
  std::span<const int32_t> guesses;
  if (!head_leads_.empty()) {
    const auto seconds =
        warm_seconds(engine_.runner(), [&] { guesses = engine_.draft(head_leads_, depth_); });
    if (seconds) policy_.note_head_time(depth_, *seconds);
  }
  for (size_t i = 0, next = 0; Sequence& sequence : sequences_) {
    const bool from_head = sources_[i++] == DraftSource::kHead;
    std::copy_n(from_head ? &guesses[next++ * depth_] : sequence.copied.data(), depth_,
                &sequence.fed[1]);
  }
}

void Decoder::learn(Sequence& sequence, DraftSource source, std::span<const int32_t> drawn) {
  sequence.lead.token = drawn.back();
  if (engine_.capacity().drafts == 0) return;
  for (const int32_t token : drawn) sequence.lookup.append(token);
  if (source == DraftSource::kHead) {
    policy_.note_guesses(source, std::span(sequence.fed).subspan(1, depth_), drawn);
  }
  if (sequence.match != DraftSource::kNone) {
    policy_.note_guesses(sequence.match, sequence.copied, drawn);
  }
}

}  // namespace godwit
