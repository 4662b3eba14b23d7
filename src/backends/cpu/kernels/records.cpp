// The ops of a compressed cache, and the unpacking of its records.
#include "backends/cpu/kernels/records.h"

#include <array>

#include "backends/cpu/kernels/bundle.h"
#include "backends/cpu/kernels/kernels.h"
#include "ops/codec_tasks.h"

GODWIT_BEGIN_KERNELS
namespace {

/// Records hold runs of eight neighbouring elements.
constexpr int kRun = std::min(kLanes, 8);

GODWIT_INLINE Words broadcast(uint32_t word) { return word + Words{}; }

/// A tag's two f16 scalars.
struct Scalars {
  explicit Scalars(uint32_t tag) {
    const Words halves = broadcast(tag);
    const Floats both = load(reinterpret_cast<const Half*>(&halves));
    first = splat(both[0]);
    second = splat(both[1]);
  }

  Floats first, second;
};

/// Records that are neighbours in a page.
struct Stretch {
  RecordPlace place;
  RecordPlace ahead;  ///< the same stretch of the next tile, whose fetching the unpacking hides
  int first, count;   ///< rows of the tile

  /// Calls unpack(i, the record's tag, its row).
  template <class Unpack>
  GODWIT_INLINE void for_each(int code_words, const EntryTile& tile, const Unpack& unpack) const {
    __builtin_prefetch(ahead.tag);
    __builtin_prefetch(ahead.tag + 32);
    RecordPlace own = place;
    for (int i = 0; i < count; ++i, own.tag += own.tag_halves) {
      for (int word = 0; word < code_words; word += 16) {
        __builtin_prefetch(ahead.codes + i * code_words + word);
      }
      unpack(i, own.read_tag(), tile.data + (first + i) * tile.stride);
    }
  }
};

/// Unpacks in two passes, since one long chain of dependent instructions leaves most units idle.
template <int kBits, int kDim>
struct Trellis {
  static constexpr int kChunks = kDim / kv::kChunk;
  /// A vector takes a run from each of this many chunks, which are neighbours in the output.
  static constexpr int kChunksAtOnce = std::min(kLanes / kRun, kChunks);
  static constexpr kv::Levels kLevels = kv::trellis_levels(kBits);
  static constexpr int kCount = 2 << kBits;
  /// Where the levels fit two registers, looking one up is quicker than working it out.
  static constexpr bool kIsPicked = kLanes >= 8 && kCount <= 2 * kLanes;
  /// An element's byte is its index if that is looked up, and otherwise the signed offset from the
  /// centre, shifted to the top.
  static constexpr int kShift = kIsPicked ? 0 : 7 - kBits;

  /// All of that byte but the upper planes' bits, by the path's last four.
  static constexpr auto kSubsets = [] {
    std::array<uint8_t, 16> subsets{};
    for (uint32_t path = 0; path < 16; ++path) {
      const uint32_t subset = (kv::second_plane(path) >> 2 & 2) | (kv::lowest_plane(path) >> 3 & 1);
      subsets[path] = kIsPicked ? subset : 0x80 | (2 * subset + 1) << kShift >> 1;
    }
    return subsets;
  }();

  /// Byte j of a lane is for its step + 8 j.
  GODWIT_INLINE static Words bytes_of(const uint32_t* codes, Words steps) {
    // A plane, shifted so that each lane's step is at `bit`.
    const auto aligned = [&](int plane, uint32_t bit) {
      Words word = broadcast(codes[plane]);
      if constexpr (kChunksAtOnce > 1) {
        word = lane_numbers() < kRun ? word : broadcast(codes[kBits + plane]);
      }
      const Words both = steps < bit ? steps : broadcast(bit);
      return word << (bit - both) >> (steps - both);
    };
    Words found = look_up(kSubsets.data(), aligned(0, 3) & 0x0f0f0f0f);
    GODWIT_UNROLL
    for (int plane = 1; plane < kBits; ++plane) {
      const int bit = kShift + plane + 1;
      found ^= aligned(plane, bit) & 0x01010101u << bit;
    }
    return found;
  }

  /// The first pass, which writes a word for every four elements, in whole vectors.
  GODWIT_INLINE static void expand(const uint32_t* codes, uint32_t* to) {
    GODWIT_UNROLL
    for (int at = 0; at < kDim / 4; at += kChunksAtOnce * kRun) {
      const Words bytes = bytes_of(codes + at / 8 * kBits, lane_numbers() % kRun + at % 8);
      memcpy(to + at, &bytes, sizeof(bytes));
    }
  }

  /// The second, which may read three bytes ahead of `words`.
  GODWIT_INLINE static void finish(const uint32_t* words, uint32_t tag, float* to) {
    constexpr float kUnit = kIsPicked ? 1 : 0x1p-24f / (1 << kShift);
    const auto [stored, offset] = Scalars(tag);
    const Floats scale = stored * kUnit;
    const Floats bend = stored * (kLevels.bend * kUnit * kUnit * kUnit);
    const auto level = [&](Floats x) { return fma(x, fma(x * x, bend, scale), offset); };
    float table[2 * kLanes];
    for (int i = 0; kIsPicked && i < kCount; i += kLanes) {
      store(table + i, level(to_floats(Ints(lane_numbers() + i)) - kLevels.centre));
    }
    const auto element = [&](const uint32_t* from, Words bytes, int j) {
      if constexpr (kIsPicked) {
        const Words index = bytes >> 8 * j;
        if (kCount <= kLanes) return pick(table, index);
        return (index & kLanes) == 0 ? pick(table, index) : pick(table + kLanes, index);
      } else {
        // A load from an earlier address brings the byte to the top, and spares a shift.
        const auto shifted = load_as<Words>(reinterpret_cast<const std::byte*>(from) + j - 3);
        return level(to_floats(Ints(shifted & 0xff000000)));
      }
    };
    GODWIT_UNROLL
    for (int at = 0; at < kDim / 4; at += kChunksAtOnce * kRun) {
      const auto bytes = load_as<Words>(words + at);
      GODWIT_UNROLL
      for (int j = 0; j < 4; ++j) {
        store(to + j * (kDim / 4) + at, element(words + at, bytes, j), kChunksAtOnce * kRun);
      }
    }
  }

  static void unpack(const CachePlane& /*plane*/, const Stretch& stretch, const EntryTile& tile) {
    constexpr int kCodeWords = kChunks * kBits;
    alignas(64) uint32_t padded[kTileEntries * kDim / 4 + 2 * kLanes];
    uint32_t* words = padded + kLanes;
    for (int i = 0; i < stretch.count; ++i) {
      expand(stretch.place.codes + i * kCodeWords, words + i * kDim / 4);
    }
    stretch.for_each(kCodeWords, tile, [&](int i, uint32_t tag, float* to) {
      finish(words + i * kDim / 4, tag, to);
    });
  }
};

struct Bytes {
  GODWIT_INLINE static void unpack(const uint32_t* codes, uint32_t tag, int dim, float* to) {
    const auto [scale, offset] = Scalars(tag);
    const auto* bytes = reinterpret_cast<const int8_t*>(codes);
    for (int chunk = 0; chunk < dim / kv::kChunk; ++chunk, bytes += kv::kChunk) {
      GODWIT_UNROLL
      for (int step = 0; step < kv::kChunk; step += kLanes) {
        // Flipping a widened byte's sign bits takes the centre from its unsigned value.
        const Floats x = fma(to_floats(widen(bytes + step) ^ -kv::kByteCentre), scale, offset);
        GODWIT_UNROLL
        for (int lane = 0; lane < kLanes; lane += kRun) {
          memcpy(to + kv::element_at(dim / kv::kChunk, chunk, step + lane),
                 reinterpret_cast<const float*>(&x) + lane, kRun * sizeof(float));
        }
      }
    }
  }
};

/// to[i] = size, or minus that, by bit i.
GODWIT_INLINE void unpack_signs(const uint32_t* words, int count, Floats size, float* to) {
  for (int i = 0; i < count; i += kLanes) {
    store(to + i, sign_of_bit(broadcast(words[i / 32] >> i % 32) >> lane_numbers()) * size);
  }
}

template <bool kIsKey>
struct Turbo {
  GODWIT_INLINE static void unpack(const uint32_t* codes, uint32_t tag, int dim, float* to) {
    const auto [norm, residual] = Scalars(tag);
    const turboquant::Levels levels = turboquant::levels(dim);
    const Floats low = norm * levels.low;
    const Floats high = norm * levels.high;
    for (int i = 0; i < dim; i += kLanes) {
      const Words code = broadcast(codes[i / 16] >> i % 16 * 2) >> 2 * lane_numbers();
      store(to + i, sign_of_bit(code >> 1) * (((code ^ code >> 1) & 1) != 0 ? low : high));
    }
    if (kIsKey) unpack_signs(codes + turboquant::code_words(dim), dim, norm * residual, to + dim);
  }
};

struct Qjl {
  GODWIT_INLINE static void unpack(const uint32_t* codes, uint32_t tag, int dim, float* to) {
    constexpr int kSigns = RecordFormat::kSketchSigns;
    std::fill_n(to, dim, 0.0f);
    for (int part = 0; part < RecordFormat::sketches(dim); ++part) {
      const Floats norm = splat(bits_as<float>(tag >> 16 * part << 16));
      unpack_signs(codes + part * kSigns / 32, kSigns, norm, to + dim + part * kSigns);
    }
  }
};

void read_exact(const CacheEntry& entry, int features, float* to) {
  const int dim = entry.record.dim;
  if (entry.type == DType::kF16) {
    convert(to, static_cast<const Half*>(entry.exact), dim);
  } else {
    convert(to, static_cast<const float*>(entry.exact), dim);
  }
  std::fill(to + dim, to + features, 0.0f);
}

template <class Format>
void unpack_each(const CachePlane& plane, const Stretch& stretch, const EntryTile& tile) {
  const int dim = plane.dim;
  const int code_words = plane.format.code_bytes(dim) / 4;
  stretch.for_each(code_words, tile, [&](int i, uint32_t tag, float* to) {
    Format::unpack(stretch.place.codes + i * code_words, tag, dim, to);
  });
}

template <int kBits>
auto trellis_unpacker(int dim) {
  if (dim == 32) return Trellis<kBits, 32>::unpack;
  if (dim == 64) return Trellis<kBits, 64>::unpack;
  return dim == 128 ? Trellis<kBits, 128>::unpack : Trellis<kBits, 256>::unpack;
}

auto unpacker(const CachePlane& plane) {
  const RecordFormat format = plane.format;
  if (format.coding == KvCoding::kBytes) return unpack_each<Bytes>;
  if (format.coding == KvCoding::kQjl) return unpack_each<Qjl>;
  if (format.coding == KvCoding::kTurbo) {
    return format.is_key ? unpack_each<Turbo<true>> : unpack_each<Turbo<false>>;
  }
  if (format.bits == 2) return trellis_unpacker<2>(plane.dim);
  return format.bits == 3 ? trellis_unpacker<3>(plane.dim) : trellis_unpacker<4>(plane.dim);
}

/// Inlining all of the shared code is what builds it for this instruction set.
template <class Args>
__attribute__((flatten)) void run_inlined(const Args& op, int r, int task, kv::Workbench& bench) {
  run_task<kv::SoloTeam>(op, r, task, bench);
}

template <class Args>
Kernel plan_tasks(const Args& op, Planner& planner) {
  const int tasks = tasks_per_row(op);
  return in_parallel(planner, int64_t{op.table.row_count} * tasks, [=](int64_t index, int) {
    kv::Workbench bench;
    run_inlined(op, static_cast<int>(index / tasks), static_cast<int>(index % tasks), bench);
  });
}

}  // namespace

void CompressedHead::read(const int* tokens, int count, const EntryTile& tile) const {
  const CachePlane& plane = is_key ? op.keys : op.values;
  const auto unpack = unpacker(plane);
  const auto is_exact = [&](int i) { return op.exact.window.is_exact(tokens[i], row.position); };
  const auto place_of = [&](int token) {
    return RecordPlace(plane, plane.entry(op.table, row.slot, head, token));
  };
  for (int first = 0, end = 0; first < count; first = end) {
    end = first + 1;
    if (is_exact(first)) {
      read_exact({op, is_key, row, head, tokens[first]}, plane.features(),
                 tile.data + first * tile.stride);
      continue;
    }
    // Neighbours in a page are found once. Tokens ascend, so most tiles are one such stretch.
    const auto follows = [&](int i) {
      return tokens[i] - tokens[first] == i - first &&
             (tokens[i] ^ tokens[first]) >> plane.page_shift == 0 && !is_exact(i);
    };
    if (follows(count - 1)) end = count;
    while (end < count && follows(end)) ++end;
    const int ahead = std::min(tokens[first] + kTileEntries, row.position);
    unpack(plane, {place_of(tokens[first]), place_of(ahead), first, end - first}, tile);
  }
}

Kernel plan(const EnterCodec& op, Planner& planner) { return plan_tasks(op, planner); }
Kernel plan(const LeaveCodec& op, Planner& planner) { return plan_tasks(op, planner); }

GODWIT_END_KERNELS
