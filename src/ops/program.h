#pragma once

#include <variant>
#include <vector>

#include "core/arena.h"
#include "ops/attention_ops.h"
#include "ops/linear_ops.h"
#include "ops/ngram_ops.h"
#include "ops/recurrent_ops.h"
#include "ops/residual_ops.h"
#include "ops/sample_op.h"

namespace godwit {

using Op = std::variant<Embed, Linear, FeedForward, Route, Experts, Norm, Accumulate, MixStreams,
                        GatherRows, Conv, GatedDelta, ReplayDelta, GatedNorm, NgramEmbed, NgramGate,
                        PrepareAttention, PrepareIndex, SelectBlocks, EnterCodec, Attention,
                        LeaveCodec, Sample>;

const char* op_name(const Op& op);

/// Throws an Error that names the op and the argument whose shape or type is wrong.
void check_shapes(const Op& op);

/// The types that a back end computes and caches in, at one precision.
struct Numerics {
  Precision precision = Precision::kF32;
  DType activation = DType::kF32;
  DType cache = DType::kF32;
};

/// A list of ops for a back end to compile, and the scratch tensors between them.
class Program {
 public:
  /// Tensors made while a Scope lives give up their memory when it ends.
  class Scope {
   public:
    explicit Scope(Program& program) : scratch_(program.scratch_), mark_(scratch_.used()) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { scratch_.rewind(mark_); }

   private:
    Arena& scratch_;
    size_t mark_;
  };

  /// Without `scratch` the program cannot run, but tells how much it needs.
  explicit Program(Numerics numerics, Arena scratch = {})
      : numerics_(numerics), scratch_(scratch) {}

  Tensor tensor(DType type, int rows, int cols) {
    Tensor made{.type = type, .rows = rows, .cols = cols};
    made.data = scratch_.take(made.bytes());
    return made;
  }
  Tensor activation(int rows, int cols) { return tensor(numerics_.activation, rows, cols); }

  void add(const Op& op) {
    check_shapes(op);
    ops_.push_back(op);
  }

  Precision precision() const { return numerics_.precision; }
  size_t scratch_bytes() const { return scratch_.peak(); }
  const std::vector<Op>& ops() const { return ops_; }
  std::vector<Op>& ops() { return ops_; }

 private:
  Numerics numerics_;
  Arena scratch_;
  std::vector<Op> ops_;
};

}  // namespace godwit
