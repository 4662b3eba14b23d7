// Experts. A choice is one element of `ids`. Each has its own row of every intermediate result, and
// the last stage adds a token's rows in a fixed order.
#include "backends/vulkan/fusions.h"
#include "backends/vulkan/kernels/products.h"
#include "backends/vulkan/kernels/quads.h"

namespace godwit::vulkan {
namespace {

/// Routing in every workgroup saves a stage but adds work, which counts for more as rows are added.
constexpr int kMostRowsThatRouteThemselves = 4;

/// The dispatches of decoding, for the callers to put in stages.
class Decoding {
 public:
  Decoding(const Experts& op, Launcher& launcher)
      : op_(op),
        launcher_(launcher),
        products_(launcher, op.arithmetic),
        hidden_(products_.scratch(DType::kF32, op.x.rows * op.ids.cols, op.routed.gate.rows)),
        shared_hidden_(products_.scratch(DType::kF32, op.x.rows, op.shared.gate.rows)),
        shared_(products_.scratch(DType::kF32, op.x.rows, op.x.cols)),
        chosen_downs_(launcher.workspace().take(hidden_.rows * sizeof(Address))) {}

  Products& stages() { return products_; }

  void shared_up() { products_.matvec(op_.shared.gate, op_.shared.up, op_.x, shared_hidden_); }
  void shared_down() { products_.matvec(op_.shared.down, {}, shared_hidden_, shared_); }

  /// `choices` are the ids, or the router's logits. Workgroups that must find their expert in those
  /// take more of its rows.
  void routed_up(const Tensor& choices) {
    const auto& [gate, up, down] = op_.routed;
    const bool routes = choices.type == DType::kF32;
    const Teams teams(launcher_.traits(), apart(hidden_.rows), gate.cols,
                      {.outputs = 2, .octets = 6, .rounds = routes ? 5 : 1});
    const int logits_each = routes ? ceil_div(choices.cols, teams.threads()) : 0;
    const Kernel kernel =
        teams.kernel("experts_up", gate.type, up.type, {op_.ids.cols, logits_each});
    products_.dispatch(kernel, ceil_div(2 * gate.rows, teams.slots()) * hidden_.rows,
                       ExpertsUpArgs{mirror(gate, launcher_), mirror(up, launcher_),
                                     mirror_f32(op_.x), mirror(choices), hidden_.data,
                                     Factor(down).data, chosen_downs_, hidden_.rows});
  }

  /// Adds the shared expert's result too.
  void routed_down() {
    Factor down = op_.routed.down;
    down.data = chosen_downs_;
    const int rows = op_.x.rows;
    const Teams teams(launcher_.traits(), apart(rows), down.cols, {.outputs = 4, .octets = 6},
                      op_.ids.cols);
    products_.dispatch(
        teams.kernel("experts_down", down.type, down.type, {op_.ids.cols}),
        int64_t{rows} * ceil_div(op_.x.cols, teams.team_slots()),
        ExpertsDownArgs{mirror(down, launcher_), mirror_f32(hidden_), op_.weights.data,
                        shared_.data, op_.shared_logit.data, mirror_f32(op_.out).data, rows});
  }

 private:
  /// Each choice has an expert of its own, so no weights serve two.
  Teams::Rows apart(int rows) const { return {.together = 1, .known = op_.x.rows == 1 ? rows : 0}; }

  const Experts& op_;
  Launcher& launcher_;
  Products products_;
  Tensor hidden_, shared_hidden_, shared_;
  Address chosen_downs_;
};

/// The shared expert is a stage ahead of the others, as their sum needs its result. The first stage
/// does not read the choices, so `route` can make them meanwhile.
void decode(const Route* route, const Experts& op, Launcher& launcher) {
  Decoding experts(op, launcher);
  if (route) {
    queue_op(*route, launcher);
    experts.stages().join_stage();
  }
  experts.shared_up();
  experts.stages().next_stage();
  experts.routed_up(op.ids);
  experts.shared_down();
  experts.stages().next_stage();
  experts.routed_down();
}

void prefill(const Experts& op, Launcher& launcher) {
  Products products(launcher, op.arithmetic);
  Arena& workspace = launcher.workspace();
  const auto& [gate, up, down] = op.routed;
  const int rows = op.x.rows;
  const int used = op.ids.cols;
  const DType carried = products.carried();

  // The routed results are an engine's largest workspace, so they overwrite the gates and ups.
  const size_t mark = workspace.used();
  const Tensor routed = products.scratch(carried, rows * used, op.x.cols);
  const size_t end = workspace.used();
  workspace.rewind(mark);
  const Tensor gates = products.scratch(carried, rows * used, gate.rows);
  const Tensor ups = products.scratch(carried, rows * used, up.rows);
  if (workspace.used() < end) workspace.take(end - workspace.used());

  const Tensor shared_gates = products.scratch(carried, rows, op.shared.gate.rows);
  const Tensor shared_ups = products.scratch(carried, rows, op.shared.up.rows);
  const Tensor shared = products.scratch(carried, rows, op.x.cols);

  const Grouping grouping = products.group(op.ids, gate.count);
  const Operands x = products.operands({.x = op.x}, {gate, up, op.shared.gate, op.shared.up});
  products.next_stage();
  products.matmul(op.shared.gate, x, shared_gates);
  products.matmul(op.shared.up, x, shared_ups);
  products.matmul(gate, x, gates, grouping, used);
  products.matmul(up, x, ups, grouping, used);
  products.next_stage();
  const Operands hidden = products.operands({kGated, gates, ups}, {down});
  const Operands shared_hidden =
      products.operands({kGated, shared_gates, shared_ups}, {op.shared.down});
  products.next_stage();
  products.matmul(op.shared.down, shared_hidden, shared);
  products.matmul(down, hidden, routed, grouping);
  products.next_stage();
  products.for_octets("combine_experts", {op.ids.cols, int(routed.type)}, op.out,
                      CombineArgs{mirror(routed), mirror(shared), mirror(op.weights),
                                  mirror(op.out), op.shared_logit.data});
}

}  // namespace

template <>
void queue_op(const Experts& op, Launcher& launcher) {
  if (op.arithmetic.phase == Phase::kDecode) {
    decode(nullptr, op, launcher);
  } else {
    prefill(op, launcher);
  }
}

bool can_fuse(const Route& route, const Experts& experts) {
  return experts.arithmetic.phase == Phase::kDecode && route.ids.data == experts.ids.data &&
         route.weights.data == experts.weights.data;
}

void queue_fused(const Route& route, const Experts& experts, Launcher& launcher) {
  decode(&route, experts, launcher);
}

bool can_fuse(const Linear& router, const Route& route, const Experts& experts) {
  return router.arithmetic.phase == Phase::kDecode && router.x.data == experts.x.data &&
         experts.x.rows <= kMostRowsThatRouteThemselves && can_fuse(route, experts);
}

void queue_fused(const Linear& router, const Route& route, const Experts& op, Launcher& launcher) {
  queue_op(router, launcher);
  Decoding experts(op, launcher);
  experts.stages().join_stage();
  experts.shared_up();
  // Route starts the second stage, and only the third reads what it writes. On NVIDIA, that stage
  // takes 13 us longer if the shared expert is queued before the others.
  queue_op(route, launcher);
  experts.routed_up(route.logits);
  experts.shared_down();
  experts.stages().next_stage();
  experts.routed_down();
}

}  // namespace godwit::vulkan
