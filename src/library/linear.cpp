#include "godwit/linear.h"

#include "library/device_state.h"
#include "library/views.h"
#include "ops/standalone_ops.h"

namespace godwit::library {

void lower(const ops::PackWeight& op, Call& call) {
  call.expect("stored", op.stored, DType::kU8, {kAny, kAny});
  const MatrixShape shape = checked_matrix(call, "stored", op.type, op.stored.shape[0], op.cols);
  // No more than a block needs, so that a matrix may start at any row of a larger one.
  call.expect("stored", op.stored, DType::kU8, {shape.rows, shape.row_bytes()},
              {.alignment = type_info(op.type).alignment});
  call.expect("packed", op.packed, DType::kU8,
              {static_cast<int64_t>(packed_bytes(call.kind(), shape))}, {.alignment = 16});
  call.queue(Pack{shape, op.stored.data, op.packed.data});
}

void lower(const ops::Linear& op, Call& call) {
  Views views(call);
  const Tensor x = views.activation("x", op.x, {kAny, kAny});
  const Weight weight = views.weight("weight", op.weight, kAny, x.cols);
  const Tensor out = views.activation_or_f32("out", op.out, {x.rows, weight.rows});
  views.queue(x.rows, Linear{views.arithmetic(op.precision, op.phase), x, {{weight, out}}});
}

void lower(const ops::Route& op, Call& call) {
  const Views views(call);
  const Tensor logits = views.f32("logits", op.logits, {kAny, kAny});
  const Tensor ids = views.i32("ids", op.ids, {logits.rows, kAny});
  call.holds(logits.cols <= Route::kMaxExperts, "logits has {} experts, more than {}", logits.cols,
             Route::kMaxExperts);
  const int most = std::min(logits.cols, Route::kMaxUsed);
  call.holds(ids.cols <= most, "ids has {} columns, more than {}", ids.cols, most);
  views.queue(logits.rows, Route{logits, op.renormalize, ids,
                                 views.f32("weights", op.weights, {ids.rows, ids.cols})});
}

void lower(const ops::Experts& op, Call& call) {
  Views views(call);
  const Tensor x = views.activation("x", op.x, {kAny, kAny});
  const Tensor ids = views.i32("ids", op.ids, {x.rows, kAny});
  const ExpertWeights gate = views.experts("gate", op.gate, kAny, kAny, x.cols);
  const Weight shared_gate = views.weight("shared_gate", op.shared_gate, kAny, x.cols);
  const int most = std::min(gate.count, Route::kMaxUsed);
  call.holds(ids.cols <= most, "ids has {} columns, more than {}", ids.cols, most);
  views.queue(
      x.rows,
      Experts{
          .arithmetic = views.arithmetic(op.precision, op.phase),
          .x = x,
          .ids = ids,
          .weights = views.f32("weights", op.weights, {x.rows, ids.cols}),
          .routed = {gate, views.experts("up", op.up, gate.count, gate.rows, x.cols),
                     views.experts("down", op.down, gate.count, x.cols, gate.rows)},
          .shared = {shared_gate, views.weight("shared_up", op.shared_up, shared_gate.rows, x.cols),
                     views.weight("shared_down", op.shared_down, x.cols, shared_gate.rows)},
          .shared_logit = views.f32("shared_logit", op.shared_logit, {x.rows}),
          .out = views.activation("out", op.out, {x.rows, x.cols})});
}

void lower(const ops::Argmax& op, Call& call) {
  const Views views(call);
  const Tensor logits = views.f32("logits", op.logits, {kAny, kAny});
  call.expect("ids", op.ids, DType::kI32, {logits.rows});
  if (logits.rows > 0) call.queue(Argmax{logits, static_cast<int32_t*>(op.ids.data)});
}

}  // namespace godwit::library

size_t godwit::ops::packed_bytes(const Device& device, WeightType type, int rows, int cols) {
  const library::Arguments call("packed_bytes", false);
  const library::Kind kind = Device::State::of(device).kind;
  return library::packed_bytes(kind, library::checked_matrix(call, "the matrix", type, rows, cols));
}

GODWIT_EXPORT_OP(ops::PackWeight);
GODWIT_EXPORT_OP(ops::Linear);
GODWIT_EXPORT_OP(ops::Route);
GODWIT_EXPORT_OP(ops::Experts);
GODWIT_EXPORT_OP(ops::Argmax);
