#include "library/views.h"

#include <bit>
#include <cmath>

#include "backends/cpu/packing.h"
#include "backends/vulkan/decoders.h"
#include "ops/batch_table.h"
#ifdef GODWIT_HAS_CUDA
#include "backends/cuda/kernels.h"
#endif

namespace godwit::library {
namespace {

constexpr int kVectorBytes = 16;

/// The ops take null for an absent argument, but a query for workspace may give no addresses.
void* address(const Input& view) {
  return view.data ? const_cast<void*>(view.data) : Arena().take(0);
}

}  // namespace

MatrixShape checked_matrix(const Arguments& call, const char* name, WeightType type, int64_t rows,
                           int64_t cols) {
  constexpr int64_t kMaxCols = 1 << 20;
  constexpr int64_t kMaxRows = 1 << 24;
  call.holds(type <= kWeightTypes.back(), "{} has an unknown weight type", name);
  call.holds(rows > 0 && rows <= kMaxRows && cols > 0 && cols <= kMaxCols,
             "{} is [{}, {}], but must be from [1, 1] to [{}, {}]", name, rows, cols, kMaxRows,
             kMaxCols);
  const int unit = std::max(8, block_weights(type));
  call.holds(cols % unit == 0, "{} has {} columns, but {} needs a multiple of {}", name, cols,
             godwit::type_name(type), unit);
  return {type, rows, cols};
}

size_t packed_bytes(Kind kind, const MatrixShape& shape) {
#ifdef GODWIT_HAS_CUDA
  if (kind == Kind::kCuda) return cuda::packed_bytes(shape);
#endif
  if (kind == Kind::kVulkan) return vulkan::packed_bytes(shape);
  return kind == Kind::kCpu ? cpu::packed_bytes(shape) : shape.bytes();
}

Tensor Views::tensor(const char* name, const Input& view, Types types, Shape shape) const {
  call_.expect(name, view, types, shape, {.alignment = is_gpu(call_.kind()) ? kVectorBytes : 1});
  int64_t cols = 1;
  for (int axis = 1; axis < view.rank; ++axis) {
    cols *= view.shape[axis];
    call_.holds(cols > 0, "{}: axis {} is empty", name, axis);
    call_.holds(cols <= INT32_MAX, "{} has rows of more than 2^31 elements", name);
  }
  return {address(view), view.type, static_cast<int>(view.shape[0]), static_cast<int>(cols)};
}

Tensor Views::activation(const char* name, const Input& view, Shape shape) {
  const bool has_bf16 = call_.kind() == Kind::kCuda || call_.kind() == Kind::kReference;
  const Types usable = has_bf16 ? Types({DType::kF32, DType::kBF16}) : Types(DType::kF32);
  const Tensor found = tensor(name, view, activation_ ? Types(*activation_) : usable, shape);
  activation_ = found.type;
  return found;
}

Tensor Views::activation_or_f32(const char* name, const Input& view, Shape shape) {
  return view.type == DType::kF32 ? f32(name, view, shape) : activation(name, view, shape);
}

Tensor Views::f32(const char* name, const Input& view, Shape shape) const {
  return tensor(name, view, DType::kF32, shape);
}

Tensor Views::i32(const char* name, const Input& view, Shape shape) const {
  return tensor(name, view, DType::kI32, shape);
}

float* Views::floats(const char* name, const Input& view, Shape shape) const {
  return static_cast<float*>(f32(name, view, shape).data);
}

const float* Views::optional_floats(const char* name, const Input& view, Shape shape) const {
  return view ? floats(name, view, shape) : nullptr;
}

const int32_t* Views::optional_ints(const char* name, const Input& view, Shape shape) const {
  if (!view) return nullptr;
  call_.expect(name, view, DType::kI32, shape);
  return static_cast<const int32_t*>(address(view));
}

void Views::expect_matrix(const char* name, const MatrixShape& found, int64_t rows,
                          int64_t cols) const {
  if (rows == kAny) rows = found.rows;
  call_.holds(found.rows == rows && found.cols == cols, "{}: expected [{}, {}], found [{}, {}]",
              name, rows, cols, found.rows, found.cols);
}

Weight Views::weight(const char* name, const ops::Weight& given, int64_t rows, int64_t cols) const {
  call_.holds(static_cast<bool>(given.packed), "{} is missing", name);
  const MatrixShape shape = checked_matrix(call_, name, given.type, given.rows, given.cols);
  expect_matrix(name, shape, rows, cols);
  call_.expect(name, given.packed, DType::kU8,
               {static_cast<int64_t>(packed_bytes(call_.kind(), shape))},
               {.alignment = kVectorBytes});
  return {shape, address(given.packed)};
}

ExpertWeights Views::experts(const char* name, const ops::ExpertWeights& given, int64_t count,
                             int64_t rows, int64_t cols) const {
  call_.expect(name, given.addresses, DType::kI64, {count});
  count = given.addresses.shape[0];
  call_.holds(count > 0 && count <= Route::kMaxExperts, "{} has {} experts, not 1 to {}", name,
              count, Route::kMaxExperts);
  const MatrixShape shape = checked_matrix(call_, name, given.type, given.rows, given.cols);
  expect_matrix(name, shape, rows, cols);
  return {shape, static_cast<int>(count),
          static_cast<const void* const*>(address(given.addresses))};
}

RowTable Views::table(const ops::Batch& batch) const {
  call_.holds(batch.sequences <= batch.rows && batch.sequences >= (batch.rows > 0 ? 1 : 0),
              "batch cannot have {} rows of {} sequences", batch.rows, batch.sequences);
  const auto bytes = static_cast<int64_t>(BatchTable::bytes(batch.rows, batch.sequences));
  call_.expect("batch.table", batch.table, DType::kU8, {bytes}, {.alignment = kVectorBytes});
  const BatchTable parts(address(batch.table), batch.rows);
  return {.rows = parts.rows,
          .runs = parts.runs,
          .row_count = batch.rows,
          .run_count = batch.sequences,
          .max_context = INT32_MAX,
          .phase = batch.phase};
}

RowTable Views::table(const ops::Batch& batch, const CachePlane& cache, int entry_tokens) const {
  constexpr int64_t kMaxContext = 1 << 26;
  RowTable paged = table(batch);
  const Tensor pages = i32("batch.pages", batch.pages, {kAny, kAny});
  call_.holds(pages.rows >= batch.sequences, "batch.pages has {} slots for {} sequences",
              pages.rows, batch.sequences);
  const int64_t entries = int64_t{pages.cols} << cache.page_shift;
  call_.holds(entries <= kMaxContext / entry_tokens, "batch.pages spans more than {} tokens",
              kMaxContext);
  paged.pages = pages.row<int32_t>(0);
  paged.pages_per_slot = pages.cols;
  paged.max_context = static_cast<int>(entries * entry_tokens);
  return paged;
}

CachePlane Views::cache(const char* name, const Input& view, Shape shape) const {
  const Types usable = call_.kind() != Kind::kCuda   ? Types({DType::kF32, DType::kF16})
                       : activation_ == DType::kBF16 ? Types(DType::kF16)
                                                     : Types(DType::kF32);
  const Tensor pages = tensor(name, view, usable, shape);
  const auto entries = static_cast<uint64_t>(view.shape[2]);
  call_.holds(std::has_single_bit(entries), "{} has {} entries to a page, not a power of two", name,
              entries);
  return {pages.data, pages.type, static_cast<int>(view.shape[1]), static_cast<int>(view.shape[3]),
          std::countr_zero(entries)};
}

History Views::history(const char* name, const Input& view, const ops::Batch& batch, int64_t reach,
                       int64_t width) const {
  float* data = floats(name, view, {kAny, kAny, width});
  call_.holds(view.shape[0] >= batch.sequences, "{} has {} slots for {} sequences", name,
              view.shape[0], batch.sequences);
  call_.holds(view.shape[1] >= reach, "{} holds {} rows, but needs {}", name, view.shape[1], reach);
  return {data, static_cast<int>(view.shape[1]), static_cast<int>(width)};
}

Arithmetic Views::arithmetic(Precision precision, Phase phase) const {
  const bool is_bf16 = activation_ == DType::kBF16;
  call_.holds(!is_bf16 || precision == Precision::kFast, "precision f32 needs f32 activations");
  return {call_.kind() == Kind::kCuda && !is_bf16 ? Precision::kF32 : precision, phase};
}

float Views::epsilon(float given) const {
  call_.holds(std::isfinite(given) && given >= 0, "epsilon must be finite and at least 0, not {}",
              given);
  return given;
}

void Views::queue(int rows, const Op& op) const {
  if (rows > 0) call_.queue(op);
}

}  // namespace godwit::library
