#include "backends/vulkan/shaders/args/route.h"

#include "backends/vulkan/launcher.h"
#include "ops/linear_ops.h"

namespace godwit::vulkan {

template <>
void queue_op(const Route& op, Launcher& launcher) {
  constexpr int kThreads = 128;
  static_assert(Route::kMaxUsed == kMostUsed && kMostUsed <= kThreads);
  launcher.dispatch({"route", kThreads, {ceil_div(op.logits.cols, kThreads)}}, op.logits.rows,
                    RouteArgs{mirror(op.logits), op.ids.data, op.weights.data, op.ids.cols,
                              op.renormalize ? 1 : 0});
}

}  // namespace godwit::vulkan
