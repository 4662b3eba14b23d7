// Brings a compressed cache's entries into shared memory as rows of f16, for prefill rows that
// share their keys.
//
// Codes unpack most cheaply into pairs of a column from each half of the head, so the rows hold
// their columns in that order: (c, c + 1) trades its second with the first of the pair half a head
// on. In an MMA's operands and sums one lane has both, so queries and outputs follow for nothing.
#pragma once

#include "backends/cuda/records.cuh"

namespace godwit::cuda {

/// Takes a query's pairs, half a head apart, into the rows' order.
__device__ inline void cross_pairs(uint32_t& low, uint32_t& high) {
  const uint32_t firsts = __byte_perm(low, high, 0x5410);
  high = __byte_perm(low, high, 0x7632);
  low = firsts;
}

/// Takes an output's sums, half a head apart, out of it.
__device__ inline void cross_sums(Sums& low, Sums& high) {
#pragma unroll
  for (int j = 0; j < 4; j += 2) {
    const float second = low[j + 1];
    low[j + 1] = high[j];
    high[j] = second;
  }
}

/// How a warp divides 16 rows. In each pass, a lane takes one chunk of one of them.
template <int kDim>
struct RowShare {
  static constexpr uint32_t kChunks = kDim / kv::kChunk;
  static constexpr int kPasses = kDim / 64, kPassRows = kWarp / kChunks;

  __device__ static uint32_t chunk() { return threadIdx.x % kChunks; }

  /// In the first pass. Eight neighbouring lanes store to different banks of a swizzled tile.
  __device__ static uint32_t row() {
    const uint32_t eight = lane_id() / 8u;
    return eight / kChunks * 8 + eight % kChunks + (lane_id() & (8 - kChunks));
  }

  /// Where in its row the chunk's piece `i` of eight columns lies.
  __device__ static uint32_t piece(int i) { return chunk() + kChunks * i; }
};

/// A chunk's 32 elements.
struct ChunkPieces {
  uint4 pieces[4] = {};

  ChunkPieces() = default;

  template <class Stretch, class Finish>
  __device__ ChunkPieces(const Stretch& codes, Finish finish) {
    uint32_t pairs[kv::kChunk / 2];
    Stretch::pairs(codes, 0, codes, kv::kChunk / 2, 0, pairs);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t* first = pairs + i % 2 * 8 + i / 2;
      pieces[i] = {finish(first[0]), finish(first[2]), finish(first[4]), finish(first[6])};
    }
  }
};

/// Reads a lane's chunk of one key or value after another.
template <int kDim>
class ChunkReader {
  using Share = RowShare<kDim>;
  template <int kBits>
  using Stretch = Codes<kBits, kDim, kv::kChunk>;

 public:
  /// As it is stored. Of eight bits' words it has half, and the rest comes into L1 with those.
  struct Chunk {
    uint4 words;
    uint32_t tag;
    const uint32_t* codes;
  };

  __device__ ChunkReader(const Attention& op, bool is_key)
      : op_(op), is_key_(is_key), bits_(is_key ? op.keys.format.bits : op.values.format.bits) {}

  /// Starts loads into registers. Nothing here uses them, and so nothing waits.
  __device__ Chunk load(const Viewer& viewer, uint32_t page, uint32_t token) const {
    constexpr uint32_t kEntries = 1 << kRecordPageShift;
    const uint32_t code_bytes = kDim / 8 * bits_, tag_bytes = is_key_ ? 4 : 2,
                   row = token % kEntries;
    const auto* head =
        static_cast<const std::byte*>(is_key_ ? op_.keys.data : op_.values.data) +
        uint64_t{page * op_.keys.heads + viewer.cache_head} * (kEntries * (code_bytes + tag_bytes));
    const auto* at =
        reinterpret_cast<const uint32_t*>(head) + (row * Share::kChunks + Share::chunk()) * bits_;
    const std::byte* tag = head + (kEntries * code_bytes + row * tag_bytes);
    Chunk chunk{.codes = at};
    if (bits_ >= 4) {
      chunk.words = *reinterpret_cast<const uint4*>(at);
    } else {
      chunk.words.x = at[0], chunk.words.y = at[1], chunk.words.z = at[bits_ - 1];
    }
    chunk.tag =
        is_key_ ? *reinterpret_cast<const uint32_t*>(tag) : *reinterpret_cast<const uint16_t*>(tag);
    return chunk;
  }

  /// What the viewer sees of `token`, whose chunk this is. Later tokens than its own become zeros,
  /// since they may hold NaN, which a weight of zero would not hide.
  __device__ ChunkPieces unpack(const Viewer& viewer, const Chunk& chunk, int token) const {
    if (token >= viewer.first_coded & token <= viewer.last_coded) return decoded(chunk);
    if (token > viewer.position) return {};
    Stretch<16> exact;
    exact.load(reinterpret_cast<const std::byte*>(viewer.exact_entry<kDim>(op_, is_key_, token)) +
               exact.offset(Share::chunk(), 0));
    return {exact, [](uint32_t pair) { return pair; }};
  }

 private:
  __device__ ChunkPieces decoded(const Chunk& chunk) const {
    const auto [x, y, z, w] = chunk.words;
    if (bits_ < 4) {
      return bits_ < 3 ? scaled(Stretch<2>{x, y}, chunk.tag)
                       : scaled(Stretch<3>{x, y, z}, chunk.tag);
    }
    if (bits_ < 8) return scaled(Stretch<4>{x, y, z, w}, chunk.tag);
    __builtin_assume(__isGlobal(chunk.codes));
    const uint4 rest = reinterpret_cast<const uint4*>(chunk.codes)[1];
    return scaled(Stretch<8>{x, y, z, w, rest.x, rest.y, rest.z, rest.w}, chunk.tag);
  }

  template <class Coded>
  __device__ static ChunkPieces scaled(const Coded& codes, uint32_t tag) {
    const auto scalars = bits_as<__half2>(tag);
    const __half2 scale = __hmul2(__low2half2(scalars), __float2half2_rn(Coded::kUnit));
    return {
        codes, [&](uint32_t pair) {
          return bits_as<uint32_t>(__hfma2(bits_as<__half2>(pair), scale, __high2half2(scalars)));
        }};
  }

  const Attention& op_;
  bool is_key_;
  uint32_t bits_;
};

}  // namespace godwit::cuda
