#version 460
// The blocks of random_block() in formats/random_weights.h. A thread makes 16 bits of one, or a
// word of regrouped ones. Hashes bound it.

#include "lib/shader.glsl"

#include "args/random_weights.h"
#include "lib/hash.glsl"
#include "lib/regrouping.glsl"

ARGUMENTS(RandomWeightsArgs);

uint drawn(uint64_t key, int place) {
  if (args.float_type >= 0) {
    precise const float value = float(int(key >> 32)) * (1.0 / 2147483648.0) * args.spread;
    if (args.float_type == kF32) return floatBitsToUint(value) >> 16 * place;
    return args.float_type == kF16 ? to_f16(value) : to_bf16(value);
  }
  const uint sign = uint(key & 1) << 15;
  if (place == args.unit_place) return args.unit ^ sign;
  if (place == args.minimum_place) return args.minimum ^ sign;
  return uint(hash64(key, place / 4) >> place % 4 * 16);
}

uint stored_short(uint block, uint place) {
  return drawn(hash64(args.seed, block), int(place)) & 0xffff;
}

void main() {
  const uint i = uint(group_index()) * kThreads + thread_index();
  if (i >= args.size) return;
  if (args.regrouping.words > 0) {
    Words(advance(args.to, i, 4)).at[0] = regrouped_word(args.regrouping, i);
  } else {
    const uint bits = stored_short(i / args.block_size, i % args.block_size);
    Shorts(advance(args.to, i, 2)).at[0] = uint16_t(bits);
  }
}
