// The search for a vector's trellis codes. See kv_encoder.h for what a team is.
//
// The levels fall into four subsets by their index mod 4. A path through the trellis names a subset
// for each element, which then takes its nearest level there, and Viterbi's algorithm finds the
// path of least squared error. There are always eight searches, side by side: one for each chunk,
// and with fewer than eight chunks, for each of several scales.
#pragma once

#include <cmath>

#include "formats/kv_records.h"

#if defined(__CUDA_ARCH__) || defined(__clang__)
#define GODWIT_UNROLL_FULLY _Pragma("unroll")
#define GODWIT_VECTOR_LOOP
#elif defined(__CUDACC__)
#define GODWIT_UNROLL_FULLY
#define GODWIT_VECTOR_LOOP
#else
#define GODWIT_UNROLL_FULLY _Pragma("GCC unroll 64")
// Unrolled first, a short loop would no longer be made into vectors.
#define GODWIT_VECTOR_LOOP _Pragma("GCC unroll 1")
#endif

namespace godwit::kv {

class TrellisSearch {
 public:
  static constexpr int kSearches = RecordFormat::kMaxDim / kChunk;
  static constexpr int kStates = 8, kSubsets = 4, kMaxBits = 4;

  /// Sums over the levels that were chosen.
  struct Fit {
    float with_input = 0, squares = 0, total = 0;

    GODWIT_HOST_DEVICE Fit plus(const Fit& other) const {
      return {with_input + other.with_input, squares + other.squares, total + other.total};
    }
    GODWIT_HOST_DEVICE bool beats(const Fit& other) const {
      return with_input * with_input * other.squares >
             other.with_input * other.with_input * squares;
    }
  };

  /// What the inputs are multiplied by, in the searches at one of several scales.
  GODWIT_HOST_DEVICE static float factor_of(const Levels& levels, float rms, int scale,
                                            int scales) {
    constexpr float kScaleSpacing = 0.085f;
    const float shift = kScaleSpacing / 2 * static_cast<float>(2 * scale + 1 - scales);
    return rms > 0 ? (1 + shift) / (rms * levels.unit) : 0;
  }

  /// `recent` holds the path's last four bits, the newest lowest.
  GODWIT_HOST_DEVICE static constexpr uint32_t subset_of(uint32_t recent) {
    return ((recent ^ recent >> 1 ^ recent >> 3) & 1) << 1 | (recent >> 2 & 1);
  }

  /// The index of a subset's nearest level, for an input between levels `below` and `below` + 1.
  GODWIT_HOST_DEVICE static int nearest(const Levels& levels, int below, int subset) {
    const int highest = static_cast<int>(2 * levels.centre) - 3;
    const int first = (below + 2 - subset) & ~3;
    return (first < 0 ? 0 : (first > highest ? highest : first)) + subset;
  }

  /// By bisection, the index of the last level below the input.
  GODWIT_HOST_DEVICE static int level_below(const Levels& levels, float input) {
    float offset = input < levels.at(0.5f) ? 0.5f - (1 << kMaxBits) : 0.5f;
    GODWIT_UNROLL_FULLY
    for (int power = kMaxBits - 1; power >= 0; --power) {
      const float next = offset + static_cast<float>(1 << power);
      offset = levels.at(next) <= input ? next : offset;
    }
    return static_cast<int>(offset + levels.centre);
  }

  GODWIT_HOST_DEVICE static float error_of(const Levels& levels, float input, int below,
                                           int subset) {
    const float error = input - levels.of_index(nearest(levels, below, subset));
    return error * error;
  }

  /// Codes `x`, whose root mean square is `rms`.
  template <class Team>
  GODWIT_HOST_DEVICE Fit encode(const Team& team, const float* x, int dim, float rms, int bits,
                                uint32_t* codes) {
    const Levels levels = trellis_levels(bits);
    const int chunks = dim / kChunk;
    const int scales = kSearches / chunks;
    team.each(kSearches, [&](int search) {
      factors_[search] = factor_of(levels, rms, search / chunks, scales);
    });
    team.each(kItems, [&](int i) {
      inputs_[i] = x[element_at(chunks, i & (chunks - 1), i / kSearches)] * factors_[i % kSearches];
    });
    team.each(kItems, [&](int i) { measure(levels, i); });
    team.each(kSearches / Team::kWidth,
              [&](int group) { search<Team::kWidth>(levels, group * Team::kWidth); });

    int best = 0;
    Fit best_fit;
    for (int first = 0; first < kSearches; first += chunks) {
      Fit fit;
      for (int search = first; search < first + chunks; ++search) {
        fit = fit.plus({with_input_[search], squares_[search], totals_[search]});
      }
      fit.with_input /= factors_[first];
      if (first == 0 || fit.beats(best_fit)) {
        best = first;
        best_fit = fit;
      }
    }
    team.each(chunks * bits, [&](int i) { codes[i] = planes_[i % bits][best + i / bits]; });
    return best_fit;
  }

 private:
  static constexpr int kItems = kChunk * kSearches;  ///< ordered [step][search]

  GODWIT_HOST_DEVICE void measure(const Levels& levels, int item) {
    const float input = inputs_[item];
    const int below = level_below(levels, input);
    below_[item] = below;
    GODWIT_UNROLL_FULLY
    for (int subset = 0; subset < kSubsets; ++subset) {
      errors_[subset][item] = error_of(levels, input, below, subset);
    }
  }

  /// Runs searches [first, first + kWidth). The loops over them are innermost, to become vectors.
  template <int kWidth>
  GODWIT_HOST_DEVICE void search(const Levels& levels, int first) {
    float costs[kStates][kWidth];
    GODWIT_UNROLL_FULLY
    for (int i = 0; i < kStates * kWidth; ++i)
      costs[i / kWidth][i % kWidth] = i < kWidth ? 0 : INFINITY;
    for (int step = 0; step < kChunk; ++step) {
      GODWIT_VECTOR_LOOP
      for (int lane = 0; lane < kWidth; ++lane) {
        const int item = step * kSearches + first + lane;
        float next[kStates];
        uint32_t turns = 0;
        GODWIT_UNROLL_FULLY
        for (int state = 0; state < kStates; ++state) {
          const int other = state + kStates;
          const float low = costs[state / 2][lane] + errors_[subset_of(state)][item];
          const float high = costs[other / 2][lane] + errors_[subset_of(other)][item];
          next[state] = high < low ? high : low;
          turns |= high < low ? 1u << state : 0;
        }
        GODWIT_UNROLL_FULLY
        for (int state = 0; state < kStates; ++state) costs[state][lane] = next[state];
        turns_[item] = turns;
      }
    }

    uint32_t states[kWidth] = {};
    for (int lane = 0; lane < kWidth; ++lane) {
      float least = costs[0][lane];
      GODWIT_UNROLL_FULLY
      for (int state = 1; state < kStates; ++state) {
        states[lane] = costs[state][lane] < least ? state : states[lane];
        least = costs[state][lane] < least ? costs[state][lane] : least;
      }
    }
    trace_back(levels, first, states);
  }

  template <int kWidth>
  GODWIT_HOST_DEVICE void trace_back(const Levels& levels, int first, uint32_t (&states)[kWidth]) {
    uint32_t planes[kMaxBits][kWidth] = {};
    float with_input[kWidth] = {}, squares[kWidth] = {}, totals[kWidth] = {};
    for (int step = kChunk - 1; step >= 0; --step) {
      GODWIT_VECTOR_LOOP
      for (int lane = 0; lane < kWidth; ++lane) {
        const int item = step * kSearches + first + lane;
        const uint32_t recent = states[lane] | (turns_[item] >> states[lane] & 1) << 3;
        const int index = nearest(levels, below_[item], static_cast<int>(subset_of(recent)));
        const float chosen = levels.of_index(index);
        states[lane] = recent >> 1;
        GODWIT_UNROLL_FULLY
        for (int plane = 0; plane < kMaxBits; ++plane) {
          planes[plane][lane] =
              planes[plane][lane] << 1 | ((plane == 0 ? recent : index >> (plane + 1)) & 1);
        }
        with_input[lane] += chosen * inputs_[item];
        squares[lane] += chosen * chosen;
        totals[lane] += chosen;
      }
    }
    for (int lane = 0; lane < kWidth; ++lane) {
      GODWIT_UNROLL_FULLY
      for (int plane = 0; plane < kMaxBits; ++plane)
        planes_[plane][first + lane] = planes[plane][lane];
      with_input_[first + lane] = with_input[lane];
      squares_[first + lane] = squares[lane];
      totals_[first + lane] = totals[lane];
    }
  }

  float factors_[kSearches];
  float inputs_[kItems];
  int32_t below_[kItems];
  float errors_[kSubsets][kItems];
  uint32_t turns_[kItems];  ///< bit s: the best way into state s came from the upper four
  uint32_t planes_[kMaxBits][kSearches];
  float with_input_[kSearches], squares_[kSearches], totals_[kSearches];
};

}  // namespace godwit::kv
