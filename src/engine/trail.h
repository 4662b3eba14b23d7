#pragma once

#include <algorithm>

#include "models/state.h"

namespace godwit {

/// How far the delta rule's state trails its sequence. The rule cannot be run backwards, so a
/// decode step leaves its rows in a DeltaJournal, and only later steps apply those that stayed.
class Trail {
 public:
  /// The latest tokens that are in the journal alone.
  int lag() const { return lag_; }
  /// How many of them can be taken back.
  int drafts() const { return drafts_; }

  /// Follows a run of a decode step, which stores the state only if it would lag too far.
  StatePositions advance(const Run& run, bool drafted, const StateShape& shape) {
    const int from = run.position - lag_;
    const int end = run.position + run.rows;
    int to = end - from > shape.longest_lag() ? run.position : from;
    if (run.rows > shape.longest_run()) to = end;
    lag_ = end - to;
    drafts_ = drafted ? run.rows - 1 : 0;
    return {from, to};
  }

  void take_back(int tokens) {
    lag_ -= tokens;
    drafts_ = std::max(drafts_ - tokens, 0);
  }

 private:
  int lag_ = 0, drafts_ = 0;
};

}  // namespace godwit
