// Sampling without a sort. The first kernel applies penalties and notes the largest logit of every
// 256. The second, one block per row, raises a floor step by step and visits only the spans that
// reach it: with top-k, about k of them, and if k is small it ranks their tokens in one pass. A
// third, only for logprobs, reads the row as it was given.
#include <cfloat>

#include "backends/cuda/kernels.h"
#include "backends/cuda/radix_select.cuh"

namespace godwit::cuda {
namespace {

constexpr int kSpan = 256;
constexpr int kPenaltyWarps = 4;

struct Candidates {
  Tensor logits;  ///< penalised; -inf where masked, and as padding to whole spans
  Tensor maxima;  ///< of each span; +inf if it holds a logit that is not finite
};

__device__ float from_ordered_bits(uint32_t key) {
  return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key);
}

/// Orders tokens by score, and then the lower id first. It is never 0.
__device__ unsigned long long rank_of(float score, int token) {
  return 1ull * ordered_bits(score) << 32 | ~uint32_t(token);
}

template <bool kMasked>
__global__ void penalize(Sample op, Candidates out) {
  await_inputs();
  const int output = blockIdx.y;
  const int span = blockIdx.x * kPenaltyWarps + warp_id();
  if (span >= out.maxima.cols) return;
  const Sampler sampler = op.samplers[output];
  const auto place_of = [&](int i) { return span * kSpan + i * kWarp + lane_id(); };
  const auto token_of = [&](int i) { return min(place_of(i), op.logits.cols - 1); };
  uint32_t counts[kSpan / kWarp] = {};
  if (sampler.has_penalties()) {
    const uint32_t* counted = op.counts + int64_t{op.row(output).slot} * op.logits.cols;
    const int first_draft = op.first_draft(output);
#pragma unroll
    for (int i = 0; i < kSpan / kWarp; ++i) {
      counts[i] = counted[token_of(i)];
    }
#pragma unroll
    for (int i = 0; i < kSpan / kWarp; ++i)
      counts[i] += op.copies(token_of(i), first_draft, output);
  }
  float logits[kSpan / kWarp];
#pragma unroll
  for (int i = 0; i < kSpan / kWarp; ++i) {
    logits[i] = op.logits.row<float>(output)[token_of(i)];
  }
  float largest = -INFINITY;
#pragma unroll
  for (int i = 0; i < kSpan / kWarp; ++i) {
    // Adding zero turns -0 into +0, so that the two tie.
    const float penalized = sampler.penalize(logits[i], counts[i]) + 0.0f;
    const float logit = !kMasked || op.allows(output, token_of(i)) ? penalized : -INFINITY;
    largest = isfinite(penalized) ? fmaxf(largest, logit) : INFINITY;
    out.logits.row<float>(output)[place_of(i)] = place_of(i) < op.logits.cols ? logit : -INFINITY;
  }
  largest = warp_reduce(largest, Larger{});
  if (lane_id() == 0) out.maxima.row<float>(output)[span] = largest;
}

/// The tokens of one row whose logits reach a floor.
struct Survivors {
  const float* logits;
  const float* maxima;
  int spans;
  float floor;

  /// Calls visit(token, logit) once for each, across the block.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
    constexpr int kWarps = kSelectThreads / kWarp;
    for (int first = warp_id(); first < spans; first += kSelectThreads) {
      const int own = first + lane_id() * kWarps;
      uint32_t live = __ballot_sync(kAllLanes, own < spans && maxima[own] >= floor);
      for (; live != 0; live &= live - 1) {
        const int base = (first + (__ffs(live) - 1) * kWarps) * kSpan + lane_id() * 8;
        const Quad quads[2] = {load_quad(logits + base), load_quad(logits + base + 4)};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          if (quads[i / 4][i % 4] >= floor) visit(base + i, quads[i / 4][i % 4]);
        }
      }
    }
  }

  __device__ void keep_top_k(int k) {
    if (k <= spans) {  // the k-th largest maximum is no higher than the k-th largest logit
      floor = from_ordered_bits(find_cutoff(k, [&](auto visit) {
                                  for (int i = threadIdx.x; i < spans; i += kSelectThreads)
                                    visit(ordered_bits(maxima[i]), 1);
                                }).key);
      floor = fmaxf(floor, -FLT_MAX);  // a mask may leave fewer than k spans
    }
    keep_weight(k, [](float) { return 1u; });
  }

  /// Chances are summed as integers, in which order does not matter.
  __device__ void keep_top_p(float p, float largest, float temperature) {
    const auto chance = [=](float logit) { return expf((logit - largest) / temperature); };
    float total = 0;
    for_each([&](int, float logit) { total += chance(logit); });
    const float unit = 0x1p31f / block_sum(total);
    keep_weight(max(1u, __float2uint_ru(p * 0x1p31f)),
                [=](float logit) { return __float2uint_rn(chance(logit) * unit); });
  }

  template <class Weigh>
  __device__ void keep_weight(uint32_t target, Weigh weigh) {
    floor = from_ordered_bits(
        find_cutoff(target, [&](auto visit) {
          for_each([&](int, float logit) { visit(ordered_bits(logit), weigh(logit)); });
        }).key);
  }
};

/// Top-k and top-p at once for a small k, where the radix select would take nine passes. If the
/// spans are dealt to groups, the k-th largest of the groups' maxima is a bound that at least k
/// logits reach, and seldom many more. Each of those is compared with all the others.
class Shortlist {
 public:
  static constexpr int kGroups = 128;
  static constexpr int kMostK = kGroups / 2;

  /// The block calls this with the largest logit of each thread's spans. If too many logits reach
  /// the bound, it raises the floor only to that, and returns false.
  __device__ bool narrow(Survivors& survivors, const Sampler& sampler, float own, float largest) {
    survivors.floor = bound(own, sampler.top_k);
    survivors.for_each([&](int, float logit) {
      const int place = atomicAdd(&count_, 1);
      const float chance = expf((logit - largest) / sampler.temperature);
      if (place < kRoom) entries_[place] = {logit, __float2uint_rn(chance * kCertain)};
    });
    __syncthreads();
    if (count_ > kRoom) return false;

    const bool has_entry = threadIdx.x < count_;
    const Entry entry = entries_[has_entry ? threadIdx.x : 0];
    int larger = 0;
    uint32_t above = 0;
    for (int i = 0; has_entry && i < count_; ++i) {
      const Entry other = entries_[i];
      larger += other.logit > entry.logit;
      above += other.logit > entry.logit ? other.chance : 0;
    }
    const bool is_top = has_entry && larger < sampler.top_k;
    if (is_top) atomicAdd(&total_, entry.chance);
    __syncthreads();
    const bool is_needed = sampler.top_p >= 1 || larger == 0 || above < sampler.top_p * total_;
    if (is_top && is_needed) atomicMin(&floor_, ordered_bits(entry.logit));
    __syncthreads();
    survivors.floor = from_ordered_bits(floor_);
    return true;
  }

 private:
  static constexpr int kRoom = 256;
  static constexpr float kCertain = 0x1p31f / kRoom;

  struct alignas(8) Entry {
    float logit;
    uint32_t chance;  ///< as an integer, so that the order of the entries does not matter
  };

  __device__ float bound(float own, int k) {
    constexpr int kMembers = kSelectThreads / kGroups;
#pragma unroll
    for (int step = 1; step < kMembers; step *= 2) {
      own = fmaxf(own, __shfl_xor_sync(kAllLanes, own, step));
    }
    if (threadIdx.x % kMembers == 0) maxima_[threadIdx.x / kMembers] = own;
    if (threadIdx.x == 0) count_ = 0, total_ = 0, bound_ = floor_ = ~0u;
    __syncthreads();
    int larger = 0;
#pragma unroll
    for (int i = 0; i < kGroups; i += kMembers) larger += maxima_[i + threadIdx.x % kMembers] > own;
#pragma unroll
    for (int step = 1; step < kMembers; step *= 2) {
      larger += __shfl_xor_sync(kAllLanes, larger, step);
    }
    const uint32_t least = __reduce_min_sync(kAllLanes, larger < k ? ordered_bits(own) : ~0u);
    if (lane_id() == 0) atomicMin(&bound_, least);
    __syncthreads();
    return fmaxf(from_ordered_bits(bound_), -FLT_MAX);  // a mask may leave fewer than k groups
  }

  float maxima_[kGroups];
  Entry entries_[kRoom];
  int count_;
  uint32_t total_, bound_, floor_;
};

__global__ void __launch_bounds__(kSelectThreads) draw(Sample op, Candidates candidates) {
  await_inputs();
  const int output = blockIdx.x;
  const Sampler sampler = op.samplers[output];
  const int position = op.row(output).position;
  Survivors survivors{candidates.logits.row<float>(output), candidates.maxima.row<float>(output),
                      candidates.maxima.cols, -FLT_MAX};

  float own = -INFINITY;
  for (int i = threadIdx.x; i < survivors.spans; i += kSelectThreads) {
    own = fmaxf(own, survivors.maxima[i]);
  }
  const float largest = block_reduce(own, Larger{});
  if (!isfinite(largest)) {
    if (threadIdx.x == 0) op.tokens[output] = Sample::kBadLogits;
    return;
  }

  const bool greedy = !(sampler.temperature > 0);
  if (greedy) {
    survivors.floor = largest;
  } else {
    __shared__ Shortlist shortlist;
    const bool has_k = sampler.top_k > 0 && sampler.top_k < op.logits.cols;
    const bool is_short = has_k && sampler.top_k <= Shortlist::kMostK;
    if (!is_short || !shortlist.narrow(survivors, sampler, own, largest)) {
      if (has_k) survivors.keep_top_k(sampler.top_k);
      if (sampler.top_p < 1) survivors.keep_top_p(sampler.top_p, largest, sampler.temperature);
    }
    const float by_min_p = largest + sampler.temperature * logf(fminf(sampler.min_p, 1));
    survivors.floor = fmaxf(survivors.floor, by_min_p);
  }

  unsigned long long best = 0;
  survivors.for_each([&](int token, float logit) {
    const float score =
        greedy ? 0 : (logit - largest) / sampler.temperature + sampler.noise(position, token);
    best = max(best, rank_of(score, token));
  });
  const auto token = int32_t(~uint32_t(block_reduce(best, Larger{})));
  if (threadIdx.x == 0) op.tokens[output] = token;
}

/// A thread owns every 1,024th token and holds the best of them. When that one is taken, the whole
/// block looks for the thread's next.
__global__ void __launch_bounds__(kSelectThreads) note_logprobs(Sample op) {
  await_inputs();
  const int output = blockIdx.x;
  const int32_t drawn = op.tokens[output];
  if (drawn == Sample::kBadLogits) return;
  const float* logits = op.logits.row<float>(output);
  const auto best_below = [&](unsigned long long limit, int first, int stride) {
    unsigned long long best = 0;
    for (int token = first; token < op.logits.cols; token += stride) {
      const unsigned long long rank = rank_of(logits[token] + 0.0f, token);
      best = max(best, rank < limit ? rank : 0ull);
    }
    return best;
  };
  unsigned long long own = best_below(~0ull, threadIdx.x, kSelectThreads);

  const float largest = from_ordered_bits(uint32_t(block_reduce(own, Larger{}) >> 32));
  float total = 0;
  for (int token = threadIdx.x; token < op.logits.cols; token += kSelectThreads) {
    total += expf(logits[token] - largest);
  }
  const float spread = logf(block_sum(total));
  const auto logprob = [&](int token) {
    return token < 0 ? -INFINITY : logits[token] - largest - spread;
  };

  Logprobs& out = op.logprobs[output];
  if (threadIdx.x == 0) out.drawn = logprob(drawn);
#pragma unroll 1
  for (int place = 0; place < kMaxLikeliest; ++place) {
    const unsigned long long best = block_reduce(own, Larger{});
    const auto token = int32_t(~uint32_t(best));  // -1 once all are taken
    if (threadIdx.x == 0) out.likeliest[place] = {token, logprob(token)};
    const uint32_t owner = uint32_t(token) % kSelectThreads;
    const unsigned long long next = block_reduce(
        best_below(best, owner + threadIdx.x * kSelectThreads, kSelectThreads * kSelectThreads),
        Larger{});
    if (threadIdx.x == owner) own = next;
  }
}

}  // namespace

void run(const Sample& op, Launcher& launcher) {
  const int outputs = op.logits.rows;
  const int spans = ceil_div(op.logits.cols, kSpan);
  const Candidates candidates{workspace_tensor(launcher, DType::kF32, outputs, spans * kSpan),
                              workspace_tensor(launcher, DType::kF32, outputs, spans)};
  launcher.launch(op.masks ? penalize<true> : penalize<false>,
                  {blocks(ceil_div(spans, kPenaltyWarps), outputs), kPenaltyWarps * kWarp}, op,
                  candidates);
  launcher.launch(draw, {blocks(outputs), kSelectThreads}, op, candidates);
  if (op.logprobs) launcher.launch(note_logprobs, {blocks(outputs), kSelectThreads}, op);
}

}  // namespace godwit::cuda
