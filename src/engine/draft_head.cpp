#include "engine/draft_head.h"

#include <algorithm>

#include "core/error.h"

namespace godwit {

DraftHead::DraftHead(StepRunner& runner, SequencePool& sequences, const Capacity& capacity)
    : runner_(runner), sequences_(sequences), expected_(capacity.slots) {}

void DraftHead::fall_behind(const StepShape& shape, const StepInputs& inputs) {
  behind_ = shape;
  rows_.assign(inputs.rows, inputs.rows + shape.rows);
  runs_.assign(inputs.runs, inputs.runs + shape.runs);
}

void DraftHead::catch_up() {
  if (behind_) runner_.run(describe_following({}));
}

bool DraftHead::can_draft(int slot) const {
  return can_draft() && std::ranges::count(runs_, slot, &Run::slot) > 0;
}

std::span<const int32_t> DraftHead::draft(std::span<const Lead> leads,
                                          std::span<const Sampler> samplers, int depth,
                                          std::span<float> logits) {
  require(can_draft(), "the draft head follows only a decode step");
  drafts_.resize(leads.size() * depth);
  const auto keep = [&](std::span<const int32_t> tokens, int first_known) {
    for (size_t i = 0; i < tokens.size(); ++i) {
      drafts_[i % leads.size() * depth + first_known + i / leads.size()] =
          tokens[i] == Sample::kBadLogits ? 0 : tokens[i];
    }
  };
  for (int known = 0; known < depth; ++known) {
    const StepShape shape =
        known == 0 ? describe_following(leads) : describe_drafting(leads, depth, known);
    // With the noise that the trunk will have, a head that is right about the odds draws alike.
    std::ranges::transform(leads, runner_.inputs(shape).samplers,
                           [&](const Lead& lead) { return samplers[lead.slot].one_ahead(); });
    const Tensor scores =
        known > 0 && runner_.can_follow() ? runner_.follow(shape, true) : runner_.run(shape);
    if (known + 1 == depth || !runner_.can_follow()) keep(runner_.wait(shape.outputs), known);
    if (known + 1 == depth && !logits.empty()) {
      runner_.backend().download(logits.data(), scores.data,
                                 std::min(logits.size_bytes(), scores.bytes()));
    }
  }
  keep(runner_.wait_for_followed(), 0);
  for (const Lead& lead : leads) {
    sequences_.truncate(lead.slot, sequences_.length(lead.slot) - (depth - 1));
  }
  return drafts_;
}

/// The trunk's rows, each with the token after its own. Rows of rejected drafts run too, so that
/// the residual stays where it is, and what they store is overwritten later.
StepShape DraftHead::describe_following(std::span<const Lead> leads) {
  StepShape shape = behind_.value();
  shape.pass = Pass::kFollow;
  shape.outputs = static_cast<int>(leads.size());
  const StepInputs inputs = runner_.inputs(shape);
  for (int output = 0; const Lead& lead : leads) {
    inputs.output_rows[output++] = row_before(lead);
    expect(lead.slot, lead.token);
  }
  std::ranges::copy(runs_, inputs.runs);
  std::ranges::transform(rows_, inputs.rows, [&](Row row) {
    const std::span<const int32_t> tokens = sequences_.tokens(row.slot);
    row.token =
        row.position + 1 < std::ssize(tokens) ? tokens[row.position + 1] : expected_[row.slot];
    return row;
  });
  behind_.reset();
  return shape;
}

/// One row for each lead's latest guess, which the device may yet have to fill in. It joins the
/// sequence for a while, to be given a page.
StepShape DraftHead::describe_drafting(std::span<const Lead> leads, int depth, int known) {
  const auto count = static_cast<int>(leads.size());
  const StepShape shape{Phase::kDecode, count, count, count, Pass::kDraft};
  const StepInputs inputs = runner_.inputs(shape);
  feeds_.resize(count);
  for (int i = 0; i < count; ++i) {
    feeds_[i] = {leads[i].slot, {&drafts_[i * depth + known - 1], 1}};
    inputs.output_rows[i] = i;
  }
  sequences_.append(feeds_, inputs.rows, inputs.runs);
  sequences_.upload_changes(runner_.backend(), runner_.memory().page_table());
  return shape;
}

int DraftHead::row_before(const Lead& lead) const {
  const auto run = std::ranges::find(runs_, lead.slot, &Run::slot);
  const int row = run == runs_.end() ? -1 : sequences_.length(lead.slot) - 1 - run->position;
  require(row >= 0 && row < run->rows, "slot {} did not end in the latest step", lead.slot);
  return run->first_row + row;
}

}  // namespace godwit
