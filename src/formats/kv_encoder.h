// Takes one head into a compressed cache's basis, codes it, and takes attention's output back.
//
// It is written once for a team: a warp, or one thread. A team has
//   each(count, f)            calls f(0) to f(count - 1) in any order, and waits for them all
//   reduce(count, f, combine) of those values, in SoloTeam's order; 32 divides count
//   kWidth                    how many trellis searches a member runs side by side
// Compiled without fused multiply-adds, every team writes the same bytes.
#pragma once

#include "formats/kv_trellis.h"
#include "formats/qjl.h"

namespace godwit::kv {

struct SoloTeam {
  static constexpr int kWidth = TrellisSearch::kSearches;

  template <class Visit>
  void each(int count, const Visit& visit) const {
    for (int i = 0; i < count; ++i) visit(i);
  }

  template <class Term, class Combine>
  float reduce(int count, const Term& term, const Combine& combine) const {
    float parts[32] = {};
    for (int first = 0; first < count; first += 32) {
      for (int i = 0; i < 32; ++i) parts[i] = combine(parts[i], term(first + i));
    }
    for (int half = 16; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) parts[i] = combine(parts[i], parts[i + half]);
    }
    return parts[0];
  }
};

/// One cache head's change of basis, as three rows of `dim`. An entry is multiplied by its side's
/// factors, a key is then reflected, and both end with a Hadamard transform.
template <class Float>
struct Basis {
  static constexpr int kRows = 3;

  GODWIT_HOST_DEVICE Basis(Float* table, int head, int dim)
      : key_factors(table + head * kRows * dim),
        value_factors(key_factors + dim),
        mirror(value_factors + dim) {}

  Float *key_factors, *value_factors;
  /// Of squared length 2, or 0. TurboQuant has no reflection, and keeps its residual's signs here.
  Float* mirror;
};

/// Keeps a level and an offset together within f16, in which a GPU adds them.
inline constexpr float kLimit = 30000;

/// NaN stays NaN, so that damaged weights are still reported.
GODWIT_HOST_DEVICE inline float clamped(float x, float limit) {
  const float below = x > limit ? limit : x;
  return below < -limit ? -limit : below;
}

/// The nearest level of a byte, or 0 if there is none.
GODWIT_HOST_DEVICE inline float byte_level(float x) {
  constexpr float kRounder = 0x1.8p23f;
  const float rounded = x + kRounder - kRounder;
  return fabsf(rounded) < kByteCentre ? rounded : 0;
}

/// For `count` elements, which have these `squares` once their `mean` is removed.
///
/// The scale leaves the error at right angles to the vector, so scores and sums are not shrunk.
/// The offset makes a key exact along the direction that the basis turns into a constant.
GODWIT_HOST_DEVICE inline uint32_t tag_of(RecordFormat format, float count, float mean,
                                          float squares, const TrellisSearch::Fit& fit) {
  const Levels levels = trellis_levels(format.bits);
  const float top = format.coding == KvCoding::kBytes ? kByteCentre : levels.at(levels.centre);
  const Half scale(clamped(fit.with_input > 0 ? squares / fit.with_input : squares, kLimit / top));
  const float offset = clamped(mean - float(scale) * fit.total / count, kLimit);
  return scale.bits | (format.is_key ? uint32_t{Half(offset).bits} << 16 : 0);
}

/// A team's working memory.
struct Workbench {
  float x[RecordFormat::kMaxDim];  ///< the head
  float y[RecordFormat::kMaxDim], spare[RecordFormat::kMaxDim];
  TrellisSearch search;
};

/// Each step works on the head in the workbench's `x`.
template <class Team>
class HeadCoder {
 public:
  /// `projection` is QJL's.
  GODWIT_HOST_DEVICE HeadCoder(Workbench& bench, RecordFormat format, int dim,
                               Basis<const float> basis, const float* projection)
      : bench_(bench), format_(format), dim_(dim), basis_(basis), projection_(projection) {}

  /// Writes a key's or value's codes, returns its tag, and leaves it in the basis.
  GODWIT_HOST_DEVICE uint32_t encode(uint32_t* codes) {
    if (format_.coding == KvCoding::kQjl) return encode_qjl(codes);
    const float* factors = format_.is_key ? basis_.key_factors : basis_.value_factors;
    float* x = bench_.x;
    if (format_.coding == KvCoding::kTurbo) {
      const uint32_t tag = encode_turbo(factors, codes);
      rotate(x, factors);
      return tag;
    }
    team_.each(dim_, [&](int i) { x[i] = clamped(x[i] * factors[i], Half::kMax); });
    if (format_.is_key) reflect();
    hadamard(x);
    team_.each(dim_, [&](int i) { x[i] = clamped(x[i], kLimit); });
    return encode_ours(codes);
  }

  /// Calls write(i, value) for each of the query's format.features(dim).
  template <class Write>
  GODWIT_HOST_DEVICE void widen_query(float residual_scale, const Write& write) {
    float* x = bench_.x;
    if (format_.coding != KvCoding::kQjl) {
      team_.each(dim_, [&](int i) { x[i] /= basis_.key_factors[i]; });
      if (format_.coding != KvCoding::kTurbo) reflect();
      hadamard(x);
    }
    team_.each(dim_, [&](int i) { write(i, x[i]); });
    if (format_.coding == KvCoding::kTurbo) {
      rotate(x, basis_.mirror);
      team_.each(dim_, [&](int i) { write(dim_ + i, x[i] * residual_scale); });
    } else if (format_.coding == KvCoding::kQjl) {
      for (int part = 0; part < RecordFormat::sketches(dim_); ++part) {
        sketch(part);
        team_.each(qjl::kSketchDim, [&](int j) {
          write(dim_ + part * qjl::kSketchDim + j, bench_.y[j] * qjl::kScoreScale);
        });
      }
    }
  }

  /// Takes a weighted sum of values out of the basis, and calls write(i, value) for each column.
  template <class Write>
  GODWIT_HOST_DEVICE void restore_value(const Write& write) {
    hadamard(bench_.x);
    team_.each(dim_, [&](int i) { write(i, bench_.x[i] / basis_.value_factors[i]); });
  }

 private:
  template <class Term>
  GODWIT_HOST_DEVICE float sum(const Term& term) const {
    return team_.reduce(dim_, term, [](float a, float b) { return a + b; });
  }

  /// The borrowed codecs fix the order of this sum.
  GODWIT_HOST_DEVICE static float length_in_order(const float* x, int count) {
    float squares = 0;
    for (int i = 0; i < count; ++i) squares += x[i] * x[i];
    return sqrtf(squares);
  }

  /// Orthonormal. Every pass has the same pattern, and the sums are those of the usual in-place
  /// one.
  GODWIT_HOST_DEVICE void hadamard(float* x) {
    const int half = dim_ / 2;
    float* from = x;
    float* to = bench_.spare;
    for (int size = 1; size < dim_; size *= 2) {
      team_.each(half, [&](int i) {
        const float first = from[2 * i];
        const float second = from[2 * i + 1];
        to[i] = first + second;
        to[half + i] = first - second;
      });
      float* const filled = to;
      to = from;
      from = filled;
    }
    const float scale = 1 / sqrtf(static_cast<float>(dim_));
    team_.each(dim_, [&](int i) { x[i] = from[i] * scale; });
  }

  GODWIT_HOST_DEVICE void rotate(float* x, const float* signs) {
    team_.each(dim_, [&](int i) { x[i] *= signs[i]; });
    hadamard(x);
  }

  GODWIT_HOST_DEVICE void reflect() {
    float* x = bench_.x;
    const float along = sum([&](int i) { return x[i] * basis_.mirror[i]; });
    team_.each(dim_, [&](int i) { x[i] -= along * basis_.mirror[i]; });
  }

  GODWIT_HOST_DEVICE uint32_t encode_ours(uint32_t* codes) {
    const auto count = static_cast<float>(dim_);
    float* y = bench_.y;
    const float mean = format_.is_key ? sum([&](int i) { return bench_.x[i]; }) / count : 0;
    team_.each(dim_, [&](int i) { y[i] = bench_.x[i] - mean; });
    const float squares = sum([&](int i) { return y[i] * y[i]; });

    const bool is_bytes = format_.coding == KvCoding::kBytes;
    const TrellisSearch::Fit fit =
        is_bytes
            ? round_to_bytes(codes)
            : bench_.search.encode(team_, y, dim_, sqrtf(squares / count), format_.bits, codes);
    return tag_of(format_, count, mean, squares, fit);
  }

  GODWIT_HOST_DEVICE TrellisSearch::Fit round_to_bytes(uint32_t* codes) {
    const float* y = bench_.y;
    float* levels = bench_.spare;
    const float largest = team_.reduce(
        dim_, [&](int i) { return fabsf(y[i]); }, [](float a, float b) { return b > a ? b : a; });
    const float factor = (kByteCentre - 1) / largest;
    team_.each(dim_, [&](int i) { levels[i] = byte_level(y[i] * factor); });
    team_.each(dim_ / 4, [&](int word) {
      const float* quad = levels + element_at(dim_ / kChunk, word / 8, word % 8 * 4);
      uint32_t bytes = 0;
      for (int i = 0; i < 4; ++i) bytes |= static_cast<uint32_t>(quad[i] + kByteCentre) << 8 * i;
      codes[word] = bytes;
    });
    return {.with_input = sum([&](int i) { return levels[i] * y[i]; }),
            .total = sum([&](int i) { return levels[i]; })};
  }

  /// Packs field(0) to field(count - 1), the first in the lowest bits.
  template <class Field>
  GODWIT_HOST_DEVICE void pack(uint32_t* words, int count, int bits, const Field& field) const {
    const int per_word = 32 / bits;
    team_.each(count / per_word, [&](int word) {
      uint32_t fields = 0;
      for (int i = 0; i < per_word; ++i) fields |= uint32_t{field(word * per_word + i)} << i * bits;
      words[word] = fields;
    });
  }

  GODWIT_HOST_DEVICE uint32_t encode_turbo(const float* signs, uint32_t* codes) {
    using namespace turboquant;
    const float norm = length_in_order(bench_.x, dim_);
    if (norm < kTinyNorm) {
      team_.each(format_.code_bytes(dim_) / 4, [&](int word) { codes[word] = 0; });
      return 0;
    }
    float* y = bench_.y;
    const turboquant::Levels book = levels(dim_);
    team_.each(dim_, [&](int i) { y[i] = bench_.x[i] * (1 / norm); });
    rotate(y, signs);
    pack(codes, dim_, 2, [&](int i) { return book.code(y[i]); });
    if (!format_.is_key) return pack_norms(norm);

    team_.each(dim_, [&](int i) { y[i] -= book.centroid(book.code(y[i])); });
    const float residual = length_in_order(y, dim_);
    team_.each(dim_, [&](int i) { y[i] *= 1 / residual; });
    rotate(y, basis_.mirror);
    pack(codes + code_words(dim_), dim_, 1,
         [&](int i) { return residual > kTinyNorm && y[i] >= 0; });
    return pack_norms(norm, residual);
  }

  GODWIT_HOST_DEVICE int part_dim() const { return dim_ < qjl::kKeyDim ? dim_ : qjl::kKeyDim; }

  /// Projects a part of the head into `y`.
  GODWIT_HOST_DEVICE void sketch(int part) {
    const float* x = bench_.x + part * qjl::kKeyDim;
    constexpr int kColumns = Team::kWidth * Team::kWidth;  // enough to fill a CPU's registers
    team_.each(qjl::kSketchDim / kColumns, [&](int group) {
      float sums[kColumns] = {};
      for (int i = 0; i < part_dim(); ++i) {
        const float* row = projection_ + i * qjl::kSketchDim + group * kColumns;
        for (int j = 0; j < kColumns; ++j) sums[j] += x[i] * row[j];
      }
      for (int j = 0; j < kColumns; ++j) bench_.y[group * kColumns + j] = sums[j];
    });
  }

  GODWIT_HOST_DEVICE uint32_t encode_qjl(uint32_t* codes) {
    uint32_t tag = 0;
    for (int part = 0; part < RecordFormat::sketches(dim_); ++part) {
      sketch(part);
      pack(codes + part * qjl::kSketchDim / 32, qjl::kSketchDim, 1,
           [&](int j) { return bench_.y[j] > 0; });
      const float norm = length_in_order(bench_.x + part * qjl::kKeyDim, part_dim());
      tag |= uint32_t{qjl::round_norm(norm).bits} << 16 * part;
    }
    return tag;
  }

  Team team_;
  Workbench& bench_;
  RecordFormat format_;
  int dim_;
  Basis<const float> basis_;
  const float* projection_;
};

}  // namespace godwit::kv
