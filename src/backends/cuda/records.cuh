// Where a row finds a compressed cache's entries, and how prefill rows that share their keys bring
// them into shared memory as f16.
#pragma once

#include "backends/cuda/attention.cuh"
#include "backends/cuda/codes.cuh"
#include "ops/cache_entry.h"

namespace godwit::cuda {

/// Records are found faster in pages of a known size, which is the engine's.
inline constexpr int kRecordPageShift = 6;

/// Where the row at `position` of a run finds a cache head's entries.
struct Viewer {
  Run run;
  int position, cache_head;
  int first_coded, last_coded;  ///< Window::is_exact holds for the tokens outside these

  __device__ Viewer(const Window& window, const Run& run, int position, int cache_head)
      : run(run),
        position(position),
        cache_head(cache_head),
        first_coded(window.first),
        last_coded((position | (window.grain - 1)) - window.span) {}

  __device__ bool is_exact(int token) const { return token<first_coded | token> last_coded; }

  /// Whether any of the 16 tokens from `first` on is exact.
  __device__ bool sees_exact(int first) const {
    return is_exact(first) || is_exact(first + kTileKeys - 1);
  }

  __device__ uint32_t page(const RowTable& table, int token) const {
    return table.pages[int64_t{run.slot} * table.pages_per_slot + (token >> kRecordPageShift)];
  }

  template <int kDim>
  __device__ const Half* exact_entry(const Attention& op, bool is_key, int token) const {
    const bool is_fresh = token >= run.position;
    const int64_t row =
        is_fresh ? run.first_row + token - run.position : op.exact.window.kept_row(run.slot, token);
    const void* fresh = is_key ? op.exact.keys.fresh.data : op.exact.values.fresh.data;
    const void* kept = is_key ? op.exact.keys.kept : op.exact.values.kept;
    return static_cast<const Half*>(is_fresh ? fresh : kept) +
           (row * op.keys.heads + cache_head) * kDim;
  }
};

/// A chunk's 32 codes as pairs of f16, in the order of their steps.
struct ChunkPairs {
  uint32_t pairs[kv::kChunk / 2];

  /// Each code is 512 + its level's index.
  __device__ static ChunkPairs of_trellis(uint4 words) {
    const Nibbles nibbles(kv::second_plane(words.x), words.y, words.z, words.w);
    const uint32_t lowest = kv::lowest_plane(words.x);
    // Byte i has twice the index of step 8 i + j.
    const auto quad = [&](int j) {
      return (j < 4 ? nibbles.words[j % 4] << 2 : nibbles.words[j % 4] >> 2) & 0x3c3c3c3c |
             (j == 0 ? lowest << 1 : lowest >> (j - 1)) & 0x02020202;
    };
    ChunkPairs made;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const uint32_t first = quad(2 * k), second = quad(2 * k + 1);
      widen(__byte_perm(first, second, 0x5140), 0x60, made.pairs[k], made.pairs[4 + k]);
      widen(__byte_perm(first, second, 0x7362), 0x60, made.pairs[8 + k], made.pairs[12 + k]);
    }
    return made;
  }

  /// Each code is 1024 + its byte.
  __device__ static ChunkPairs of_bytes(uint4 low, uint4 high) {
    const uint32_t words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    ChunkPairs made;
#pragma unroll
    for (int i = 0; i < 8; ++i) widen(words[i], 0x64, made.pairs[2 * i], made.pairs[2 * i + 1]);
    return made;
  }

 private:
  __device__ static void widen(uint32_t bytes, uint32_t top, uint32_t& first, uint32_t& second) {
    first = __byte_perm(bytes, top, 0x4140);
    second = __byte_perm(bytes, top, 0x4342);
  }
};

/// A warp's way with the 16 keys or values from `first` on, which is a multiple of 16. In each pass
/// a lane takes one chunk of one record. Tokens past the viewer's position become zeros.
template <int kDim, int kPasses = kDim / 64>
class RecordReader {
 public:
  /// With fewer passes than a tile takes, several warps share it.
  __device__ RecordReader(bool is_key, int bits, int first_pass = 0)
      : is_key_(is_key), bits_(bits) {
    // Eight neighbouring lanes store to different banks of a swizzled tile.
    const uint32_t eight = lane_id() / 8u;
    first_row_ = eight / kChunks * 8 + eight % kChunks + (lane_id() & (8 - kChunks)) +
                 first_pass * kPassRows;
  }

  /// Starts loads into registers. Nothing here uses them, and so nothing waits.
  __device__ void load(const Attention& op, const Viewer& viewer, uint32_t page, int first) {
    const CachePlane plane{.data = is_key_ ? op.keys.data : op.values.data,
                           .dim = kDim,
                           .page_shift = kRecordPageShift,
                           .format = {KvCoding::kTrellis, uint8_t(bits_), is_key_}};
    const RecordPlace place(plane,
                            int64_t{page * op.keys.heads + viewer.cache_head} << kRecordPageShift);
    const uint32_t row = first % (1u << kRecordPageShift) + first_row_;
    codes_ = place.codes + (row * kChunks + lane_id() % kChunks) * bits_;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint32_t* at = codes_of(pass);
      const uint16_t* tag =
          place.tag + row * place.tag_halves + pass * kPassRows * place.tag_halves;
      if (bits_ == 2) {
        const auto [path, upper] = *reinterpret_cast<const uint2*>(at);
        words_[pass] = make_uint4(path, upper, 0, 0);
      } else {
        words_[pass] =
            bits_ == 3 ? uint4{at[0], at[1], at[2], 0} : *reinterpret_cast<const uint4*>(at);
      }
      tags_[pass] = is_key_ ? *reinterpret_cast<const uint32_t*>(tag) : *tag;
    }
  }

  /// Starts asynchronous copies of the exact entries, and returns whether there may be any.
  template <class Tile>
  __device__ bool copy(const Attention& op, const Viewer& viewer, int first, Tile&& tile) const {
    if (!viewer.sees_exact(first)) return false;
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = first + row_of(pass);
      if (!viewer.is_exact(token)) continue;
      const Half* from = viewer.exact_entry<kDim>(op, is_key_, min(token, viewer.position));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        copy_async(tile.piece(row_of(pass), piece_of(i)), from + 8 * piece_of(i),
                   token <= viewer.position);
      }
    }
    return true;
  }

  /// A lane's elements, in pieces of eight.
  struct Pieces {
    uint4 of_pass[kPasses][4];
  };

  /// What was loaded.
  __device__ Pieces decode(const Viewer& viewer, int first) const {
    if (bits_ == 8) {
      return levels(viewer, first, 1024 + kv::kByteCentre, 0, [&](int pass) {
        // The chunk's other half came into L1 with the first.
        return ChunkPairs::of_bytes(words_[pass],
                                    reinterpret_cast<const uint4*>(codes_of(pass))[1]);
      });
    }
    const kv::Levels trellis = kv::trellis_levels(bits_);
    return levels(viewer, first, 512 + trellis.centre, trellis.bend,
                  [&](int pass) { return ChunkPairs::of_trellis(words_[pass]); });
  }

  /// Calls visit(row, index in the row, piece).
  template <class Visit>
  __device__ void for_each(const Pieces& pieces, Visit visit) const {
#pragma unroll
    for (int i = 0; i < 4 * kPasses; ++i) {
      visit(row_of(i / 4), piece_of(i % 4), pieces.of_pass[i / 4][i % 4]);
    }
  }

  /// Writes what was loaded, for all but the exact entries.
  template <class Tile>
  __device__ void unpack(const Viewer& viewer, int first, Tile&& tile) const {
    for_each(decode(viewer, first), [&](uint32_t row, uint32_t index, uint4 piece) {
      store_shared_if(!viewer.is_exact(first + row), tile.piece(row, index), piece);
    });
  }

 private:
  static constexpr uint32_t kChunks = kDim / kv::kChunk, kPassRows = kWarp / kChunks;

  __device__ static uint32_t piece_of(int i) { return lane_id() % kChunks + kChunks * i; }
  __device__ uint32_t row_of(int pass) const { return first_row_ + pass * kPassRows; }
  __device__ const uint32_t* codes_of(int pass) const { return codes_ + pass * kWarp * bits_; }

  template <class Pairs>
  __device__ Pieces levels(const Viewer& viewer, int first, float centre, float bend,
                           Pairs pairs_of) const {
    const __half2 centres = __float2half2_rn(centre), bends = __float2half2_rn(bend);
    Pieces made;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const auto tag =
          bits_as<__half2>(first + int(row_of(pass)) <= viewer.position ? tags_[pass] : 0);
      const __half2 scale = __low2half2(tag), offset = __high2half2(tag);
      const __half2 cubic = __hmul2(scale, bends);
      const ChunkPairs chunk = pairs_of(pass);
      const auto level = [&](int i) {
        const __half2 x = __hsub2(bits_as<__half2>(chunk.pairs[i]), centres);
        return bits_as<uint32_t>(__hfma2(x, __hfma2(__hmul2(x, x), cubic, scale), offset));
      };
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        made.of_pass[pass][i] = {level(4 * i), level(4 * i + 1), level(4 * i + 2),
                                 level(4 * i + 3)};
      }
    }
    return made;
  }

  bool is_key_;
  int bits_;
  uint32_t first_row_;
  const uint32_t* codes_;
  uint4 words_[kPasses];
  uint32_t tags_[kPasses];
};

/// Calls visit.operator()<dim, whether the cache is compressed>().
template <class Visit>
void with_cache(const Attention& op, Visit visit) {
  with_head_size(op.keys.dim, [&]<int kDim> {
    if (op.keys.format) return visit.template operator()<kDim, true>();
    visit.template operator()<kDim, false>();
  });
}

/// Cuts a run's queries into tiles of at most kQueries, within each of which the exact window has
/// one edge. Some tiles are empty.
template <int kQueries>
struct WindowTiles {
  int group, rows, per_stretch;  ///< a stretch is `rows` rows, from a multiple of that

  __host__ __device__ WindowTiles(const Window& window, int group)
      : group(group),
        rows(window.span > 0 ? window.grain : kQueries),
        per_stretch(ceil_div(rows * group, kQueries)) {}

  /// Enough for any `runs` runs of `all_rows` in all, and for each of them.
  __host__ __device__ int count(int all_rows, int runs) const {
    return (all_rows / rows + 2 * runs) * per_stretch;
  }

  /// A tile's first query, and where it ends unless the run does so sooner.
  __device__ int2 queries(const Run& run, int tile) const {
    const int first_row = tile / per_stretch * rows - run.position % rows;
    const int first = max(first_row, 0) * group + tile % per_stretch * kQueries;
    return {first, min(first + kQueries, (first_row + rows) * group)};
  }
};

}  // namespace godwit::cuda
