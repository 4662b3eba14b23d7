#ifndef GODWIT_ARGS_RECURRENT_H
#define GODWIT_ARGS_RECURRENT_H

#include "history.h"

#ifdef __cplusplus
namespace godwit::vulkan {
#endif

const int kConvStripRows = 16;

struct ConvArgs {
  Table table;
  Matrix x;
  Matrix y;
  Ring history;
  Address weights;
  int dilation;
  int run_count;
};

/// A workgroup of the delta rule has this many teams. It stages as many tokens at once, and owns
/// twice as many columns.
const int kDeltaTeams = 16;

/// As DeltaJournal::kGrain. No key is wider, so u starts there in a head's part of an entry.
const int kJournalGrain = 128;

/// What both of the delta rule's kernels take of a GatedDelta.
struct DeltaRule {
  Address runs;
  Address a;
  Address b;
  Address decay_rate;
  Address a_bias;
  Address state;
  Address journal;
  Address positions;
};

struct GatedDeltaArgs {
  Matrix qkv;
  Matrix y;
  DeltaRule rule;
  Address snapshot_slots;
  Address source_slots;
};

struct ReplayDeltaArgs {
  Address run;
  Address state;
  Address journal;
  Address positions;
  int value_heads;
  int key_dim;
  int value_dim;
};

/// The tensors are taken as `heads` vectors of `head_dim`, whatever their rows.
struct GatedNormArgs {
  Address x;
  Address gate;
  Address gain;
  Address y;
  int heads;
  int head_dim;
  float epsilon;
  int sigmoid_gate;
};

/// The shape for which the three ops have one kernel.
const int kDeltaNetDim = 128;
const int kDeltaNetTaps = 4;

struct DeltaNetArgs {
  Address x;
  Address taps;
  Address history;
  DeltaRule rule;
  Address gate;
  Address gain;
  Address y;
  float epsilon;
};

#ifdef __cplusplus
}  // namespace godwit::vulkan
#endif
#endif
