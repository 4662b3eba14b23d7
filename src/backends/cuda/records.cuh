// Where a row finds a compressed cache's entries, and which prefill rows find the same.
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
        last_coded(min((position | (window.grain - 1)) - window.span, position)) {}

  __device__ bool is_exact(int token) const { return token<first_coded | token> last_coded; }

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

  /// How many of its tiles a run's first `queries` take.
  __device__ int used(const Run& run, int queries) const {
    const int stretch = (run.position % rows + (queries - 1) / group) / rows;
    return stretch * per_stretch +
           ceil_div(queries - this->queries(run, stretch * per_stretch).x, kQueries);
  }

  /// A tile's first query, and where it ends unless the run does so sooner.
  __device__ int2 queries(const Run& run, int tile) const {
    const int first_row = tile / per_stretch * rows - run.position % rows;
    const int first = max(first_row, 0) * group + tile % per_stretch * kQueries;
    return {first, min(first + kQueries, (first_row + rows) * group)};
  }
};

}  // namespace godwit::cuda
