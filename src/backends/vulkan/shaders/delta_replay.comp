#version 460
// A thread takes one element of the delta rule's state through the journal's entries. It is bound
// by reading and writing the state once.

#include "lib/shader.glsl"

layout(constant_id = 1) const int kJournalRows = 1;

#include "lib/journal.glsl"

ARGUMENTS(ReplayDeltaArgs);

void main() {
  const int size = args.key_dim * args.value_dim;
  const int index = group_index() * kThreads + int(gl_LocalInvocationIndex);
  if (index >= args.value_heads * size) return;
  const int head = index / size, row = index % size / args.value_dim, col = index % args.value_dim;
  const Run run = Runs(args.run).at[0];
  const ivec2 positions = state_positions(args.positions, run, 0);

  Floats stored =
      Floats(advance(args.state, int64_t(run.slot) * args.value_heads * size + index, 4));
  precise float state = positions.x > 0 ? stored.at[0] : 0;
  for (int position = positions.x; position < positions.y; ++position) {
    Floats entry =
        Floats(entry_at(args.journal, run.slot, position, head, args.value_heads, args.value_dim));
    state = fma(entry.at[row], entry.at[kJournalGrain + col],
                entry.at[decay_column(args.value_dim)] * state);
  }
  stored.at[0] = state;
}
