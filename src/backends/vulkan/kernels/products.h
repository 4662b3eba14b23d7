// Products with weights, which Linear, FeedForward, Experts and MixStreams are made of.
#pragma once

#include <array>
#include <span>

#include "backends/vulkan/launcher.h"
#include "backends/vulkan/shaders/args/linear.h"
#include "ops/linear_ops.h"

namespace godwit::vulkan {

/// A matrix, or the table of several.
struct Factor : MatrixShape {
  const void* data = nullptr;

  Factor() = default;
  Factor(const Weight& weight)
      : MatrixShape{weight.type, weight.rows, weight.cols}, data(weight.data) {}
  Factor(const ExpertWeights& experts)
      : MatrixShape{experts.type, experts.rows, experts.cols},
        data(static_cast<const void*>(experts.table)) {}
};

Weights mirror(const Factor& factor, Launcher& launcher);

/// How lib/matvec.glsl spreads a product. Only the lanes decide the order of a sum, and they never
/// depend on the number of rows.
class Teams {
 public:
  /// The rows of the input.
  struct Rows {
    int together;   ///< that a workgroup takes
    int known = 0;  ///< their number, if it is worth a pipeline of its own
  };

  /// What one thread takes.
  struct Share {
    int outputs;  ///< rows of weights at once
    int octets;   ///< of each, if a workgroup has enough threads
    /// If can_repeat(), how many times it does so with the same input.
    int rounds = 1;
  };

  /// For rows that all meet the same weights.
  static Rows sharing_weights(int rows);

  /// For an input of `cols`, and at least `least_teams` to a workgroup.
  Teams(const Traits& traits, Rows rows, int64_t cols, Share share, int least_teams = 1);

  /// Whether a thread can keep its part of the input in registers.
  bool can_repeat() const;

  int threads() const { return threads_; }
  int tokens() const { return rows_.together; }
  /// The rows of weights that a team takes, and those of a workgroup.
  int team_slots() const { return outputs_ * rounds_; }
  int slots() const { return threads_ / lanes_ * team_slots(); }

  /// `own` are the shader's constants, which come before those of lib/matvec.glsl.
  Kernel kernel(std::string_view shader, WeightType even, WeightType odd,
                std::array<int32_t, 2> own) const;

 private:
  Rows rows_;
  int outputs_, octets_;
  int lanes_, span_, threads_, rounds_;
};

/// What an operand is made of: `kind` and the rest are as in OperandArgs.
struct Source {
  int kind = kPlain;
  Tensor x, other;
  const float* gain = nullptr;
  int streams = 1;
  float epsilon = 0;
};

/// One input in each of the forms that its products need.
using Operands = std::array<Operand, 3>;

/// Experts::ids, sorted.
struct Grouping {
  Groups groups{};
  int tiles = 0;
};

/// Queues an op's dispatches in stages. Those of one stage run side by side.
class Products {
 public:
  Products(Launcher& launcher, Arithmetic arithmetic)
      : launcher_(launcher), precision_(arithmetic.precision) {}

  void next_stage() { order_ = Order::kAfter; }
  /// Goes on with the stage that the launcher was last given.
  void join_stage() { order_ = Order::kAlongside; }

  template <class Args>
  void dispatch(const Kernel& kernel, int64_t groups, const Args& args) {
    launcher_.dispatch(kernel, groups, args, order_);
    order_ = Order::kAlongside;
  }

  /// A pass that gives each thread eight columns of `y`.
  template <class Args>
  void for_octets(std::string_view shader, std::array<int32_t, 2> constants, const Tensor& y,
                  const Args& args) {
    constexpr int kThreads = 64;
    dispatch({shader, kThreads, {constants[0], constants[1]}},
             int64_t{y.rows} * ceil_div(y.cols, 8 * kThreads), args);
  }

  Tensor scratch(DType type, int rows, int64_t cols);
  /// The type of what one product of a prefill hands to the next.
  DType carried() const { return precision_ == Precision::kFast ? DType::kBF16 : DType::kF32; }

  /// In decoding, as MatvecArgs says. `up` may be absent.
  void matvec(const Factor& weights, const Factor& up, const Tensor& x, const Tensor& y);

  /// In prefill. The products of the result with `factors` belong in a later stage.
  Operands operands(const Source& source, std::span<const Factor> factors);
  Operands operands(const Source& source, std::initializer_list<Factor> factors) {
    return operands(source, std::span(factors));
  }
  Grouping group(const Tensor& ids, int experts);
  /// As MatmulArgs says.
  void matmul(const Factor& weights, const Operands& x, const Tensor& y,
              const Grouping& grouping = {}, int uses = 1);

 private:
  bool uses_matrices() const;
  int tile_tokens() const { return uses_matrices() ? kMatrixTileTokens : kTileTokens; }
  int form_for(WeightType type) const;
  Operand operand(const Source& source, int form);

  Launcher& launcher_;
  Precision precision_;
  Order order_ = Order::kAfter;
};

}  // namespace godwit::vulkan
