// The int8 product.
// Mapping:  the lanes are a panel's outputs. One group of weights is unpacked into registers and
//           meets every row of the tile, whose sums wait in the L1 cache. Decoding one token and
//           reading a prompt are therefore the same loop.
// Roofline: reading the weights for a row or two, and byte products beyond that.
#include "backends/cpu/kernels/matmul.h"

GODWIT_BEGIN_KERNELS
namespace {

/// Weights are read once and in order, but hardware prefetchers stop at every small page.
constexpr int kPrefetchBytes = 1024;
/// A stretch of a float panel that stays in the L1 cache while the tile's rows pass over it.
constexpr int kFloatDepth = 256;

GODWIT_INLINE void prefetch_past(const void* data, int bytes) {
  GODWIT_UNROLL
  for (int at = 0; at < bytes; at += 64) {
    __builtin_prefetch(static_cast<const char*>(data) + kPrefetchBytes + at);
  }
}

GODWIT_INLINE void quantize(const float* x, Int8Slice& slice) {
  constexpr int kVectors = kSliceCols / kLanes;
  // As integers, NaN and infinity are the largest magnitudes, so they reach the scale.
  Ints top{};
  GODWIT_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const Ints magnitude = Ints(load(x + v * kLanes)) & 0x7fffffff;
    top = magnitude > top ? magnitude : top;
  }
  const auto extent = bits_as<float>(largest_lane(top));
  const Floats inverse = splat(extent > 1e-35f ? 127 / extent : 0);
  Floats halves[2] = {};
  GODWIT_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const Floats rounded = fma(load(x + v * kLanes), inverse, splat(kRounder));
    store(slice.codes + v * kLanes, Words(rounded));
    halves[2 * v / kVectors] += rounded - kRounder;
  }
  float sums[4];
  store_sums(sums, {halves[0], halves[1], halves[0], halves[1]});
  slice.scale = extent * (1.0f / 127);
  slice.half_sums[0] = sums[0] * slice.scale;
  slice.half_sums[1] = sums[1] * slice.scale;
  slice.sum = (sums[0] + sums[1]) * slice.scale;
}

/// One group of columns, for the rows of a panel that one vector holds.
/// A weight is `scale * (code - kOffset) - minimum`.
template <class F>
struct Group {
  static constexpr Coding kCoding = PackedBlock<F>::kCoding;
  static constexpr int kBits = kCoding.indexed ? 8 : kCoding.bits;
  static constexpr int kOffset = kCoding.offset;
  static constexpr int kQuads = F::kGroup / 4;
  static constexpr int kPerSlice = kSliceCols / F::kGroup;

  GODWIT_INLINE Group(const PackedBlock<F>& block, int slice, int part, int lane)
      : scale(term(block, slice * kPerSlice + part, 0, lane)), minimum() {
    if constexpr (F::kHasMinimum) minimum = term(block, slice * kPerSlice + part, 1, lane);
    const Line* lines = block.slices[slice];
    GODWIT_UNROLL
    for (int i = 0; i < kQuads; ++i) {
      const Field high = high_field(kCoding.bits, part * kQuads + i);
      codes[i] = extract(lines, low_field(kCoding.bits, part * kQuads + i), lane);
      if (high.bits > 0) codes[i] |= extract(lines, high, lane) << 4;
      if constexpr (kCoding.indexed) {
        static constexpr uint64_t kLevels[] = {F::kLowLevels, F::kHighLevels};
        codes[i] = look_up(kLevels, codes[i]);
      }
    }
  }

  static GODWIT_INLINE Words extract(const Line* lines, Field field, int lane) {
    return load_as<Words>(lines[field.line][lane]) >> field.shift & field.mask();
  }

  static GODWIT_INLINE Floats term(const PackedBlock<F>& block, int group, int which, int lane) {
    const Floats unit = load(block.units[which] + lane);
    if constexpr (PackedBlock<F>::kGroups > 1) {
      return unit * load(block.multiples[group][which] + lane);
    }
    return unit;
  }

  Words codes[kQuads];
  Floats scale, minimum;
};

template <class F>
GODWIT_INLINE void add_group(const Group<F>& group, int part, const Int8Slice* inputs, int rows,
                             float* sums) {
  using G = Group<F>;
  // What every code of the group is too large by multiplies the sum of the inputs.
  constexpr int kExcess = G::kOffset + (G::kBits == 8 ? kSignedBias : 0);
  Floats excess = group.minimum;
  if constexpr (kExcess != 0) excess = fma(group.scale, splat(kExcess), excess);
  for (int row = 0; row < rows; ++row, sums += kPanelRows) {
    const Int8Slice& x = inputs[row];
    const Floats x_sum = splat(G::kPerSlice == 1 ? x.sum : x.half_sums[part]);
    const Floats product = to_floats(dot<G::kBits>(group.codes, x.codes + part * F::kGroup));
    const Floats sum = kExcess || F::kHasMinimum ? fma(-excess, x_sum, load(sums)) : load(sums);
    store(sums, fma(product, group.scale * x.scale, sum));
  }
}

template <class F>
GODWIT_INLINE void add_int8_product(const PackedBlock<F>* block, const Int8Slice* inputs, int rows,
                                    int cols, float* sums) {
  for (const auto* end = block + cols / F::kWeights; block != end; ++block) {
    for (int slice = 0; slice < block->kSlices; ++slice, inputs += rows) {
      constexpr int kShare = sizeof(*block) / PackedBlock<F>::kSlices;
      prefetch_past(reinterpret_cast<const char*>(block) + slice * kShare, kShare);
      GODWIT_UNROLL
      for (int lane = 0; lane < kPanelRows; lane += kLanes) {
        GODWIT_UNROLL
        for (int part = 0; part < Group<F>::kPerSlice; ++part) {
          add_group(Group<F>(*block, slice, part, lane), part, inputs, rows, sums + lane);
        }
      }
    }
  }
}

/// Decodes the slice of a panel that starts at column `col`.
template <class F>
void decode_slice(const PackedBlock<F>* panel, int col, float (*out)[kPanelRows]) {
  for (int lane = 0; lane < kPanelRows; lane += kLanes) {
    for (int part = 0; part < Group<F>::kPerSlice; ++part) {
      const Group<F> group(panel[col / F::kWeights], col % F::kWeights / kSliceCols, part, lane);
      for (int i = 0; i < F::kGroup; ++i) {
        const Floats code = to_floats(Ints(group.codes[i / 4] << (24 - i % 4 * 8)) >> 24);
        store(out[part * F::kGroup + i] + lane,
              group.scale * (code - float{group.kOffset}) - group.minimum);
      }
    }
  }
}

template <class F>
auto* panel_of(const Weight& weight, int64_t panel) {
  if constexpr (F::kWeights == 1) {
    return static_cast<const typename F::Block*>(weight.data) + panel * weight.cols * kPanelRows;
  } else {
    return static_cast<const PackedBlock<F>*>(weight.data) + panel * (weight.cols / F::kWeights);
  }
}

template <class F>
void add_panel(const Weight& weight, int index, const Activations& tile, float* out) {
  const auto* panel = panel_of<F>(weight, index);
  if constexpr (F::kWeights == 1) {
    for (int col = 0; col < tile.cols; col += kFloatDepth) {
      const int depth = std::min(kFloatDepth, tile.cols - col);
      add_product<typename F::Block>({out}, {tile.values + col, tile.rows, depth, tile.cols},
                                     {panel + col * kPanelRows});
    }
  } else if (tile.slices && tile.rows == 1) {
    // A second copy of the loop, in which the sums stay in registers.
    float sums[kPanelRows] = {};
    add_int8_product(panel, tile.slices, 1, tile.cols, sums);
    GODWIT_UNROLL
    for (int lane = 0; lane < kPanelRows; lane += kLanes) store(out + lane, load(sums + lane));
  } else if (tile.slices) {
    add_int8_product(panel, tile.slices, tile.rows, tile.cols, out);
  } else {
    alignas(64) float decoded[kSliceCols][kPanelRows];
    for (int col = 0; col < tile.cols; col += kSliceCols) {
      decode_slice(panel, col, decoded);
      add_product<float>({out}, {tile.values + col, tile.rows, kSliceCols, tile.cols},
                         {decoded[0]});
    }
  }
}

template <class F>
void unpack_row_as(const Weight& weight, int row, float* out) {
  const auto* panel = panel_of<F>(weight, row / kPanelRows);
  const int lane = row % kPanelRows;
  if constexpr (F::kWeights == 1) {
    for (int col = 0; col < weight.cols; ++col) out[col] = float(panel[col * kPanelRows + lane]);
  } else {
    alignas(64) float decoded[kSliceCols][kPanelRows];
    for (int col = 0; col < weight.cols; col += kSliceCols) {
      decode_slice(panel, col, decoded);
      for (int i = 0; i < kSliceCols; ++i) out[col + i] = decoded[i][lane];
    }
  }
}

}  // namespace

void Activations::set(int row, int col, const float* from, int count) const {
  if (values) {
    float* to = values + int64_t{row} * cols + col;
    if (to != from) convert(to, from, count);
  }
  if (!slices) return;
  for (int at = 0; at < count; at += kSliceCols) {
    quantize(from + at, slices[(col + at) / kSliceCols * rows + row]);
  }
}

void multiply(const Weight& weight, int panel, const Activations& tile, float (*out)[kPanelRows]) {
  memset(out, 0, tile.rows * sizeof(*out));
  with_format(weight.type, [&]<class F>(F) { add_panel<F>(weight, panel, tile, out[0]); });
}

void unpack_row(const Weight& weight, int row, float* out) {
  with_format(weight.type, [&]<class F>(F) { unpack_row_as<F>(weight, row, out); });
}

GODWIT_END_KERNELS
