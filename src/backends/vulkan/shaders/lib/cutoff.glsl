// A workgroup's search for the rank at and above which items weigh a target, by histograms of ever
// narrower windows. It takes at most four passes, however the ranks crowd:
//
//   Cutoff cutoff = open_cutoff(target, low, high);
//   do {
//     tally(cutoff, rank, weight);  // once for each item, by any thread
//   } while (narrow(cutoff));
//
// Weights are integers, so the order of the atomics does not matter. Include lib/ranks.glsl first.

const int kDigitBits = 10;
const int kBins = 1 << kDigitBits;
const int kBinsEach = kBins / kThreads;

// In the end the window holds one rank, or else all that it holds is wanted.
struct Cutoff {
  uint low, span;  // the window, from `low` through `low + span`
  uint wanted;     // how much of the weight in it is needed to reach the target
  uint found;      // how much there is
};

const int kSpareBins = 32;

shared uint bins[kBins + kSpareBins];
shared Cutoff narrowed;

// The target is at least 1. Items below `low` are ignored, and there are none above `high`. If the
// rest weigh less than the target, all of them are wanted.
Cutoff open_cutoff(uint target, uint low, uint high) {
  [[unroll]] for (int i = 0; i < kBinsEach; ++i)
    bins[i * kThreads + thread_index()] = 0;
  barrier();
  return Cutoff(low, high - low, target, 0);
}

bool is_within(Cutoff cutoff, uint rank) { return rank - cutoff.low <= cutoff.span; }

int bin_shift(Cutoff cutoff) { return max(findMSB(cutoff.span) + 1 - kDigitBits, 0); }

void tally(Cutoff cutoff, uint rank, uint weight) {
  if (is_within(cutoff, rank)) atomicAdd(bins[(rank - cutoff.low) >> bin_shift(cutoff)], weight);
}

// The same for a weight of 1, without a branch, for items that are often within the window.
void tally_one(Cutoff cutoff, uint rank) {
  const uint spare = kBins + uint(thread_index()) % kSpareBins;
  atomicAdd(bins[is_within(cutoff, rank) ? (rank - cutoff.low) >> bin_shift(cutoff) : spare], 1);
}

// Whether another pass is needed.
bool narrow(inout Cutoff cutoff) {
  barrier();
  const int highest = kBins - 1 - kBinsEach * thread_by_subgroup();
  uint weights[kBinsEach];
  uint own = 0;
  [[unroll]] for (int i = 0; i < kBinsEach; ++i) {
    weights[i] = bins[highest - i];
    bins[highest - i] = 0;
    own += weights[i];
  }
  uint total;
  uint above = group_prefix_sum(own, total);
  const uint wanted = min(cutoff.wanted, total);
  const int shift = bin_shift(cutoff);
  [[unroll]] for (int i = 0; i < kBinsEach; above += weights[i++]) {
    if (above >= wanted || above + weights[i] < wanted) continue;
    const uint start = uint(highest - i) << shift;
    narrowed = Cutoff(cutoff.low + start, min((1u << shift) - 1, cutoff.span - start),
                      wanted - above, weights[i]);
  }
  barrier();
  cutoff = total > 0 ? narrowed : Cutoff(cutoff.low, 0, 0, 0);
  return cutoff.span > 0 && cutoff.wanted < cutoff.found;
}
