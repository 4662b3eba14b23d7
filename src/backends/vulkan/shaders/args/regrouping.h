// The blocks of Q8_0, Q4_0 and IQ4_NL are aligned to only two bytes, so packing regroups them. Each
// four of a row become their four scales and then their codes, which one aligned load fetches by
// eights. A row's last group has room for four scales, and only the codes that there are.
//
// A byte of Q8_0 holds its code plus 128. Of eight 4-bit codes, a word's low nibbles hold the first
// four and its high nibbles the rest.
#ifndef GODWIT_ARGS_REGROUPING_H
#define GODWIT_ARGS_REGROUPING_H

#include "common.h"

#ifdef __cplusplus
namespace godwit::vulkan {
#endif

const int kGroupBlocks = 4;
const int kScaleWords = kGroupBlocks / 2;

/// Added to a WeightType, it names the regrouped format.
const int kRegrouped = 64;

struct Regrouping {
  uint words;  ///< in the whole matrix; none if its format stays as it is stored
  uint row_words;
  uint row_blocks;
  uint code_words;  ///< of a block
};

struct RegroupArgs {
  Address from;
  Address to;
  Regrouping regrouping;
};

#ifdef __cplusplus
}  // namespace godwit::vulkan
#endif
#endif
