#include "backends/cpu/packing.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/thread_pool.h"

namespace godwit::cpu {
namespace {

template <class F>
void pack_terms(const typename F::Block& block, int row, PackedBlock<F>& packed) {
  packed.units[0][row] = block.d;
  if constexpr (F::kHasMinimum) packed.units[1][row] = block.d_min;
  if constexpr (PackedBlock<F>::kGroups > 1) {
    for (int group = 0; auto& multiples : packed.multiples) {
      if constexpr (F::kHasMinimum) {
        multiples[0][row] = static_cast<int8_t>(F::scale_code(block, group));
        multiples[1][row] = static_cast<int8_t>(F::minimum_code(block, group));
      } else {
        multiples[0][row] = block.scales[group];
      }
      ++group;
    }
  }
}

/// A block's codes as they are held. Constant indices let the compiler extract them as vectors.
template <class F, size_t... kIndex>
__attribute__((flatten)) std::array<uint8_t, F::kWeights> held_codes(
    const typename F::Block& block, std::index_sequence<kIndex...> /*indices*/) {
  constexpr Coding kCoding = PackedBlock<F>::kCoding;
  if constexpr (kCoding.indexed) {
    return {static_cast<uint8_t>(block.nibble(kIndex))...};
  } else {
    return {static_cast<uint8_t>(F::code(block, kIndex) + kCoding.offset)...};
  }
}

template <class F>
void pack_slice(const uint8_t* codes, int slice, int row, PackedBlock<F>& packed) {
  constexpr Coding kCoding = PackedBlock<F>::kCoding;
  uint32_t lines[kCoding.bits] = {};
#pragma GCC unroll 8
  for (int quad = 0; quad < kSliceCols / 4; ++quad) {
    uint32_t four = 0;
    memcpy(&four, codes + 4 * quad, 4);
    const Field low = low_field(kCoding.bits, quad);
    const Field high = high_field(kCoding.bits, quad);
    lines[low.line] |= (four & low.mask()) << low.shift;
    if (high.bits > 0) lines[high.line] |= (four >> low.bits & high.mask()) << high.shift;
  }
#pragma GCC unroll 8
  for (int line = 0; line < kCoding.bits; ++line) {
    memcpy(packed.slices[slice][line][row], &lines[line], 4);
  }
}

template <class F>
void pack_block(const typename F::Block& block, int row, int64_t index, std::byte* panel) {
  if constexpr (F::kWeights == 1) {
    reinterpret_cast<typename F::Block*>(panel)[index * kPanelRows + row] = block;
  } else {
    auto& packed = reinterpret_cast<PackedBlock<F>*>(panel)[index];
    pack_terms(block, row, packed);
    const auto codes = held_codes<F>(block, std::make_index_sequence<F::kWeights>());
    for (int slice = 0; slice < packed.kSlices; ++slice) {
      pack_slice(&codes[slice * kSliceCols], slice, row, packed);
    }
  }
}

template <class F>
void pack_panel(const StoredMatrix& matrix, int64_t first_row, std::byte* panel) {
  using Block = typename F::Block;
  const auto rows = static_cast<int>(std::min<int64_t>(kPanelRows, matrix.rows - first_row));
  if (rows < kPanelRows) std::fill_n(panel, panel_bytes(matrix), std::byte{0});
  const auto* blocks = reinterpret_cast<const Block*>(matrix.row(first_row));
  const int64_t count = matrix.cols / F::kWeights;
  // Floats go a stretch of each row at a time, since rows often map to the same cache set.
  constexpr int64_t kStretch = F::kWeights == 1 ? 64 : 1;
  for (int64_t first = 0; first < count; first += kStretch) {
    const int64_t end = std::min(count, first + kStretch);
    for (int row = 0; row < rows; ++row) {
      for (int64_t i = first; i < end; ++i) pack_block<F>(blocks[row * count + i], row, i, panel);
    }
  }
}

}  // namespace

void pack(const StoredMatrix& matrix, void* to, ThreadPool& pool) {
  const auto pack_one = with_format(matrix.type, []<class F>(F) { return &pack_panel<F>; });
  pool.for_each(panel_count(matrix), [&](int64_t panel, int /*thread*/) {
    pack_one(matrix, panel * kPanelRows, static_cast<std::byte*>(to) + panel * panel_bytes(matrix));
  });
}

}  // namespace godwit::cpu
