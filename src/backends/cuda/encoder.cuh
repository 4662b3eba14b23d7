// EnterCodec for our own codecs, with a head in a warp's registers. It writes the bytes that
// kv::HeadCoder does, provided that the file is built without fused multiply-adds.
#pragma once

#include "backends/cuda/basis.cuh"
#include "ops/cache_entry.h"

namespace godwit::cuda {

/// kv::TrellisSearch with four lanes to each search. They measure eight steps each, and then all
/// run the whole search. Each state carries its path, which leaves nothing to trace back.
template <int kDim>
class WarpTrellis {
  using Search = kv::TrellisSearch;
  using Fit = Search::Fit;
  static constexpr int kChunks = kDim / kv::kChunk, kOwnSteps = 8;

 public:
  struct Workbench {
    alignas(16) float centred[kDim];
    Quad errors[kv::kChunk][Search::kSearches];  ///< for each subset
  };

  __device__ WarpTrellis(Workbench& bench, int bits)
      : bench_(bench), bits_(bits), levels_(kv::trellis_levels(bits)) {}

  __device__ Fit encode(Head<kDim> centred, float rms, uint32_t* codes) {
    centred.store(bench_.centred);
    __syncwarp();
    const float factor = Search::factor_of(levels_, rms, search_ / kChunks, kScales);
    measure(factor);
    __syncwarp();
    const uint32_t path = best_path();
    uint32_t planes;
    const Fit own = follow(path, planes);

    Fit fit;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      fit = fit.plus(from_lane(own, 4 * (search_ / kChunks * kChunks + chunk)));
    }
    fit.with_input /= factor;
    int best = 0;
    Fit best_fit = from_lane(fit, 0);
#pragma unroll
    for (int scale = 1; scale < kScales; ++scale) {
      const Fit other = from_lane(fit, 4 * kChunks * scale);
      if (other.beats(best_fit)) best = scale, best_fit = other;
    }
    auto* bytes = reinterpret_cast<uint8_t*>(codes + search_ % kChunks * bits_) + quarter_;
#pragma unroll
    for (int plane = 0; plane < Search::kMaxBits; ++plane) {
      if (plane < bits_ && search_ / kChunks == best) bytes[4 * plane] = planes >> 8 * plane;
    }
    return best_fit;
  }

 private:
  static constexpr int kScales = Search::kSearches / kChunks;

  __device__ static Fit from_lane(const Fit& fit, int lane) {
    return {__shfl_sync(kAllLanes, fit.with_input, lane), __shfl_sync(kAllLanes, fit.squares, lane),
            __shfl_sync(kAllLanes, fit.total, lane)};
  }

  __device__ void measure(float factor) {
    const float* own = bench_.centred + kv::element_at(kChunks, search_ % kChunks, quarter_ * 8);
#pragma unroll
    for (int i = 0; i < kOwnSteps; ++i) {
      inputs_[i] = own[i] * factor;
      below_[i] = Search::level_below(levels_, inputs_[i]);
      Quad errors;
#pragma unroll
      for (int subset = 0; subset < Search::kSubsets; ++subset) {
        errors[subset] = Search::error_of(levels_, inputs_[i], below_[i], subset);
      }
      bench_.errors[quarter_ * kOwnSteps + i][search_] = errors;
    }
  }

  __device__ uint32_t best_path() const {
    constexpr int kStates = Search::kStates;
    struct Survivor {
      float cost;
      uint32_t path;  ///< up to the three bits that the state itself holds
    } states[kStates];
#pragma unroll
    for (int i = 0; i < kStates; ++i) states[i] = {i == 0 ? 0 : INFINITY, 0};
#pragma unroll 4
    for (int step = 0; step < kv::kChunk; ++step) {
      const Quad errors = bench_.errors[step][search_];
      const uint32_t leaving = 1u << step >> 3;
      Survivor next[kStates];
#pragma unroll
      for (int i = 0; i < kStates; ++i) {
        const Survivor &low = states[i / 2], &high = states[(i + kStates) / 2];
        const float by_low = low.cost + errors[Search::subset_of(i)];
        const float by_high = high.cost + errors[Search::subset_of(i + kStates)];
        next[i] =
            by_high < by_low ? Survivor{by_high, high.path + leaving} : Survivor{by_low, low.path};
      }
#pragma unroll
      for (int i = 0; i < kStates; ++i) states[i] = next[i];
    }
    Survivor best = states[0];
#pragma unroll
    for (int i = 1; i < kStates; ++i) {
      if (states[i].cost < best.cost) best = {states[i].cost, states[i].path | __brev(i)};
    }
    return best.path;
  }

  /// Byte j of `planes` gets this lane's steps of word j. A search's first lane gets its fit, which
  /// is summed from the last step to the first.
  __device__ Fit follow(uint32_t path, uint32_t& planes) const {
    const uint32_t lowest = kv::lowest_plane(path) >> 8 * quarter_;
    const uint32_t second = kv::second_plane(path) >> 8 * quarter_;
    planes = path >> 8 * quarter_ & 0xff;
    float chosen[kOwnSteps];
#pragma unroll
    for (int i = 0; i < kOwnSteps; ++i) {
      const int index =
          Search::nearest(levels_, below_[i], (lowest >> i & 1) | (second >> i & 1) << 1);
      chosen[i] = levels_.of_index(index);
      planes |= ((index >> 2) * 0x00408100 & 0x01010100) << i;  // a bit to each of three bytes
    }
    Fit fit;
#pragma unroll 1
    for (int round = 0; round < 4; ++round) {
      fit = from_lane(fit, lane_id() + 1);
#pragma unroll
      for (int i = kOwnSteps - 1; i >= 0; --i) {
        fit = fit.plus({chosen[i] * inputs_[i], chosen[i] * chosen[i], chosen[i]});
      }
    }
    return fit;
  }

  Workbench& bench_;
  int bits_;
  kv::Levels levels_;
  uint32_t search_ = lane_id() / 4u, quarter_ = lane_id() % 4u;
  float inputs_[kOwnSteps];
  int below_[kOwnSteps];
};

template <int kDim>
__device__ kv::TrellisSearch::Fit round_to_bytes(Head<kDim> centred, uint32_t* codes) {
  constexpr int kChunks = kDim / kv::kChunk;
  float largest = 0;
  centred.for_each([&](float x, int) { largest = fmaxf(largest, fabsf(x)); });
  const float factor = (kv::kByteCentre - 1) / warp_reduce(largest, Larger{});
  Head<kDim> levels = centred;
  levels.for_each([&](float& x, int col) {
    x = kv::byte_level(x * factor);
    const int step = col / 8 / kChunks * 8 + col % 8;
    reinterpret_cast<uint8_t*>(codes)[col / 8 % kChunks * kv::kChunk + step] =
        static_cast<uint8_t>(x + kv::kByteCentre);
  });
  return {.with_input = levels.times(centred).sum(), .total = levels.sum()};
}

/// Writes the codes of a head that is in the basis, and returns its tag.
template <int kDim>
__device__ uint32_t encode(Head<kDim> head, RecordFormat format, uint32_t* codes,
                           typename WarpTrellis<kDim>::Workbench& bench) {
  const float mean = format.is_key ? head.sum() / kDim : 0;
  head.for_each([&](float& x, int) { x -= mean; });
  const float squares = head.times(head).sum();
  const kv::TrellisSearch::Fit fit =
      format.coding == KvCoding::kBytes
          ? round_to_bytes(head, codes)
          : WarpTrellis<kDim>(bench, format.bits).encode(head, sqrtf(squares / kDim), codes);
  return kv::tag_of(format, kDim, mean, squares, fit);
}

inline bool suits_entrance(const EnterCodec& op) {
  return op.keys.features() == op.keys.dim && op.keys.dim >= 64 && op.q.type == DType::kBF16 &&
         op.k.type == DType::kF16;
}

enum class Role { kQuery, kKey, kValue };

/// One head of one row. Making it reads only weights and the row table.
template <int kDim>
class Entrance {
 public:
  using Workbench = typename WarpTrellis<kDim>::Workbench;

  __device__ Entrance(const EnterCodec& op, int r, Role role, int head)
      : role_(role),
        format_(role == Role::kValue ? op.values.format : op.keys.format),
        factors_(0),
        mirror_(0),
        place_(op.keys, 0) {
    const int cache_head = role == Role::kQuery ? head * op.k.cols / op.q.cols : head;
    const kv::Basis<const float> basis(op.codec.basis, cache_head, kDim);
    factors_ = Head<kDim>(role == Role::kValue ? basis.value_factors : basis.key_factors);
    mirror_ = Head<kDim>(basis.mirror);
    const Tensor& out = role == Role::kQuery ? op.q_out : role == Role::kKey ? op.k : op.v;
    out_ = out.row<uint16_t>(r) + head * kDim;
    if (role == Role::kQuery) return;
    const CachePlane& plane = role == Role::kKey ? op.keys : op.values;
    const Row& row = op.table.rows[r];
    place_ = {plane, plane.entry(op.table, row.slot, head, row.position)};
  }

  /// `from` is bf16 for a query, and otherwise f16.
  __device__ void take(const void* from, Workbench& bench) const {
    if (role_ == Role::kQuery) {
      Head<kDim> x =
          Head<kDim>(static_cast<const BFloat16*>(from)).with(factors_, [](float a, float b) {
            return a / b;
          });
      x.reflect(mirror_);
      x.hadamard();
      return x.store(static_cast<BFloat16*>(out_));
    }
    Head<kDim> x = Head<kDim>(static_cast<const Half*>(from)).times(factors_);
    x.for_each([](float& each, int) { each = kv::clamped(each, Half::kMax); });
    if (role_ == Role::kKey) x.reflect(mirror_);
    x.hadamard();
    x.for_each([](float& each, int) { each = kv::clamped(each, kv::kLimit); });
    x.store(static_cast<Half*>(out_));
    const uint32_t tag = encode(x, format_, place_.codes, bench);
    if (lane_id() < place_.tag_halves) place_.tag[lane_id()] = uint16_t(tag >> 16 * lane_id());
  }

 private:
  Role role_;
  RecordFormat format_;
  Head<kDim> factors_, mirror_;
  RecordPlace place_;
  void* out_;
};

}  // namespace godwit::cuda
