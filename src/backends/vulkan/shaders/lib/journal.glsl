// The DeltaJournal of ops/recurrent_ops.h. The shader first declares kJournalRows: the length of
// its ring, or 0 without one.

#include "args/recurrent.h"
#include "lib/rows.glsl"

ARRAY_OF(PositionPairs, ivec2, 4);

// A run's StatePositions: where its state stands in the pool at the start, and at the end.
ivec2 state_positions(Address positions, Run run, int run_index) {
  if (kJournalRows == 0) return ivec2(run.position, run.position + run.rows);
  return PositionPairs(positions).at[run_index];
}

int decay_column(int value_dim) {
  return kJournalGrain + ceil_div(value_dim, kJournalGrain) * kJournalGrain;
}

// A head's part of an entry.
Address entry_at(Address journal, int slot, int position, int head, int heads, int value_dim) {
  const int entry = slot * kJournalRows + position % max(kJournalRows, 1);
  return advance(journal, entry * heads + head, 4 * (decay_column(value_dim) + 4));
}
