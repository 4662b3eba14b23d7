// Turns the checked views of a godwit::ops call into the arguments of the engine's ops.
#pragma once

#include <optional>

#include "godwit/batch.h"
#include "godwit/linear.h"
#include "library/call.h"
#include "ops/program.h"

namespace godwit::library {

/// Throws unless the kernels can pack and multiply such a matrix.
MatrixShape checked_matrix(const Arguments& call, const char* name, WeightType type, int64_t rows,
                           int64_t cols);

size_t packed_bytes(Kind kind, const MatrixShape& shape);

/// Each function checks a view. Only its first axis may be empty, and a tensor's columns are all
/// its other axes.
class Views {
 public:
  using Shape = std::initializer_list<int64_t>;

  explicit Views(Call& call) : call_(call) {}

  /// The first one sets the call's activation type.
  Tensor activation(const char* name, const Input& view, Shape shape);
  Tensor activation_or_f32(const char* name, const Input& view, Shape shape);
  Tensor f32(const char* name, const Input& view, Shape shape) const;
  Tensor i32(const char* name, const Input& view, Shape shape) const;

  float* floats(const char* name, const Input& view, Shape shape) const;
  /// Null for a view that is left out.
  const float* optional_floats(const char* name, const Input& view, Shape shape) const;
  const int32_t* optional_ints(const char* name, const Input& view, Shape shape) const;

  /// `rows` may be kAny.
  Weight weight(const char* name, const ops::Weight& given, int64_t rows, int64_t cols) const;
  ExpertWeights experts(const char* name, const ops::ExpertWeights& given, int64_t count,
                        int64_t rows, int64_t cols) const;

  RowTable table(const ops::Batch& batch) const;
  /// With the pages of `cache`, each of whose entries stands for so many tokens.
  RowTable table(const ops::Batch& batch, const CachePlane& cache, int entry_tokens) const;
  /// After an activation.
  CachePlane cache(const char* name, const Input& view, Shape shape) const;
  History history(const char* name, const Input& view, const ops::Batch& batch, int64_t reach,
                  int64_t width) const;

  /// After an activation.
  Arithmetic arithmetic(Precision precision, Phase phase) const;

  float epsilon(float given) const;

  /// Does nothing for no rows.
  void queue(int rows, const Op& op) const;

 private:
  Tensor tensor(const char* name, const Input& view, Types types, Shape shape) const;
  void expect_matrix(const char* name, const MatrixShape& found, int64_t rows, int64_t cols) const;

  Call& call_;
  std::optional<DType> activation_;
};

}  // namespace godwit::library
