#include "backends/cpu/packing.h"

#include <algorithm>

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

template <class F>
void pack_slice(const typename F::Block& block, int slice, int row, PackedBlock<F>& packed) {
  constexpr Coding kCoding = PackedBlock<F>::kCoding;
  uint8_t codes[kSliceCols];
#pragma GCC unroll 32
  for (int i = 0; i < kSliceCols; ++i) {
    if constexpr (kCoding.indexed) {
      codes[i] = static_cast<uint8_t>(block.nibble(i));
    } else {
      codes[i] = static_cast<uint8_t>(F::code(block, slice * kSliceCols + i) + kCoding.offset);
    }
  }
  uint32_t lines[kCoding.bits] = {};
#pragma GCC unroll 8
  for (int quad = 0; quad < kSliceCols / 4; ++quad) {
    uint32_t rest = 0;
    memcpy(&rest, codes + 4 * quad, 4);
    for (const Field field : {low_field(kCoding.bits, quad), high_field(kCoding.bits, quad)}) {
      if (field.bits == 0) continue;
      lines[field.line] |= (rest & field.mask()) << field.shift;
      rest >>= field.bits;
    }
  }
  for (int line = 0; line < kCoding.bits; ++line) {
    memcpy(packed.slices[slice][line][row], &lines[line], 4);
  }
}

template <class F>
void pack_panel(const StoredMatrix& matrix, int64_t first_row, std::byte* panel) {
  using Block = typename F::Block;
  const auto rows = static_cast<int>(std::min<int64_t>(kPanelRows, matrix.rows - first_row));
  if (rows < kPanelRows) std::fill_n(panel, panel_bytes(matrix), std::byte{0});
  const auto* blocks = reinterpret_cast<const Block*>(matrix.row(first_row));
  const int64_t count = matrix.cols / F::kWeights;
  for (int64_t i = 0; i < count; ++i) {
    for (int row = 0; row < rows; ++row) {
      const Block& block = blocks[row * count + i];
      if constexpr (F::kWeights == 1) {
        reinterpret_cast<Block*>(panel)[i * kPanelRows + row] = block;
      } else {
        auto& packed = reinterpret_cast<PackedBlock<F>*>(panel)[i];
        pack_terms(block, row, packed);
        for (int slice = 0; slice < packed.kSlices; ++slice) pack_slice(block, slice, row, packed);
      }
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
