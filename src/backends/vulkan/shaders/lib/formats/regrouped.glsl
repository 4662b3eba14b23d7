// The formats of args/regrouping.h.

#include "args/regrouping.h"

const uint kGroupWeights = 32 * kGroupBlocks;

// For the eight columns that lie `groups` whole groups after `col`: their codes, of which 4 bits
// need only the first word; the word that holds their scale; and its first bit there. A load of 16
// bits would have to be widened, for which the thread would wait.
uvec4 fetch_regrouped(Address row, uint col, uint groups, uint bits) {
  const uint group_bytes = 4 * kScaleWords + kGroupWeights * bits / 8;
  const uint group = col / kGroupWeights * group_bytes, block = col / 32 % kGroupBlocks;
  const Address codes = row + (group + 4 * kScaleWords + col % kGroupWeights * bits / 8);
  const Address scales = row + (group + block / 2 * 4);
  const uint ahead = groups * group_bytes;
  return uvec4(bits == 8 ? aligned_bytes_at(codes, ahead) : uvec2(word_at(codes, ahead), 0),
               word_at(scales, ahead), block % 2 * 16);
}

float regrouped_scale(uvec4 fetched) { return from_f16(fetched.z >> fetched.w); }

uvec2 nibble_bytes(uint word) { return uvec2(word, word >> 4) & 15 * kEachByte; }
