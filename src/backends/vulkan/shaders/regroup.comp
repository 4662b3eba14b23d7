#version 460
// Pack, for the formats of args/regrouping.h. A thread makes one word; memory bounds it.

#include "lib/shader.glsl"

#include "args/regrouping.h"
#include "lib/regrouping.glsl"

ARGUMENTS(RegroupArgs);

uint stored_short(uint block, uint place) {
  const int block_bytes = 2 + 4 * int(args.regrouping.code_words);
  return uint(ConstShorts(advance(args.from, block, block_bytes)).at[place]);
}

void main() {
  const uint i = uint(group_index()) * kThreads + thread_index();
  if (i >= args.regrouping.words) return;
  Words(advance(args.to, i, 4)).at[0] = regrouped_word(args.regrouping, i);
}
