#include "formats/turboquant.h"

#include <algorithm>

#include "backends/vulkan/kernels/vectors.h"
#include "backends/vulkan/shaders/args/turboquant.h"

namespace godwit::vulkan {
namespace {

using namespace turboquant;
using namespace tq;

/// Rows go in batches whose partial sums are at most this many, or else one at a time.
constexpr int64_t kBatchFloats = 8 << 20;
constexpr int64_t kManyElements = 1 << 18;

Packing packing_of(const Layout& layout) {
  const auto [heads, capacity, dim] = layout;
  const auto [low, high, boundary, middle] = levels(dim);
  return {heads, capacity, dim, rotation_scale(dim), low, high, boundary, middle};
}

int count_spans(int64_t tokens, int short_spans) {
  const int64_t early = std::min(tokens, int64_t{short_spans} * kShortSpanTokens);
  return static_cast<int>(ceil_div(early, kShortSpanTokens) +
                          ceil_div(tokens - early, kSpanTokens));
}

template <class Args>
void queue_codec(std::string_view shader, const Args& args, Launcher& launcher) {
  const int64_t elements = int64_t{args.count} * args.packing.dim;
  // A few vectors are spread thinly, as latency bounds them.
  const int each = elements < kManyElements ? kMaxDim : 4 * kMaxDim;
  launcher.dispatch({shader, kMaxThreads, {each}}, ceil_div(elements, each), args);
}

void queue_rotation(const RotateArgs& args, bool as_operands, Launcher& launcher) {
  const int dim = args.packing.dim;
  launcher.dispatch({"turboquant_rotate", kMaxDim / 4, {dim, as_operands ? 1 : 0}},
                    ceil_div(args.count, kMaxDim / dim), args);
}

void queue_spans(std::string_view shader, const SpanArgs& args, Launcher& launcher) {
  if (args.spans == 0) return;
  const int64_t queries = int64_t{args.sight.rows} * args.sight.group;
  const int together = std::min(queries_together(queries), kMaxDim / args.packing.dim);
  launcher.dispatch({shader, kMaxThreads, {together}},
                    ceil_div(queries, together) * args.spans * args.packing.heads, args);
}

bool suits_matrices(int dim, const Traits& traits) {
  if (!traits.cooperative_matrices || (dim != 128 && dim != 256)) return false;
  if (dim > 16 * traits.matrix_side) return false;  // so many fragments take minutes to compile
  // Eight threads keep each query's softmax.
  const int threads = traits.threads_across(kTokensAcross);
  return threads >= 8 * traits.matrix_side && threads <= kMaxThreads;
}

void queue_spans_on_matrices(const SpanArgs& args, Launcher& launcher) {
  const Traits& traits = launcher.traits();
  const int dim = args.packing.dim;
  const int side = traits.matrix_side;
  const int step_tokens = side * (dim == 128 ? 8 : 4);  // as many as shared memory holds
  const int64_t tiles = ceil_div(int64_t{args.sight.rows} * args.sight.group, side);
  launcher.dispatch({"turboquant_attend_matrices",
                     traits.threads_across(kTokensAcross),
                     {side, dim, step_tokens}},
                    tiles * args.spans * args.packing.heads, args);
}

/// Every query of a view that starts [rows, query_heads] sees all the tokens.
Sight full_sight(const Input& queries, const Layout& layout, Scalar tokens) {
  return {.tokens_at = tokens.address,
          .tokens = tokens.value,
          .rows = static_cast<int>(queries.shape[0]),
          .group = static_cast<int>(queries.shape[1] / layout.heads)};
}

Input rows_of(Input view, int first, int count) {
  const auto offset = static_cast<uintptr_t>(first * view.strides[0] * element_bytes(view.type));
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a query for workspace may give no addresses
  view.data = reinterpret_cast<Address>(reinterpret_cast<uintptr_t>(view.data) + offset);
  view.shape[0] = count;
  return view;
}

/// Sums the values into `op.out`. `queue_batch(args, first_row)` leaves a batch's partial sums.
template <class Op, class QueueBatch>
void queue_sums(const Op& op, const Sight& sight, int short_spans, Launcher& launcher,
                QueueBatch queue_batch) {
  constexpr bool kSoftmax = std::is_same_v<Op, Attend>;
  const Layout& layout = op.layout;
  const int spans = count_spans(sight.tokens_at ? layout.capacity : sight.tokens, short_spans);
  const int64_t query_heads = op.out.shape[1];
  const int64_t row_floats = query_heads * std::max(spans, 1) * layout.dim;
  const auto batch =
      static_cast<int>(std::clamp<int64_t>(kBatchFloats / row_floats, 1, sight.rows));

  // Enough for any number of tokens, so that one workspace serves a growing cache.
  const int64_t full_row = query_heads * count_spans(layout.capacity, short_spans);
  const int64_t partials = std::clamp(kBatchFloats / layout.dim, full_row, full_row * sight.rows);
  SpanArgs args{.packing = packing_of(layout),
                .sight = sight,
                .partials = {launcher.workspace().take<float>(partials * layout.dim)},
                .values = op.values.data,
                .spans = spans};
  if (kSoftmax) args.partials.totals = launcher.workspace().take<float>(2 * partials);

  for (int first = 0; first < sight.rows; first += args.sight.rows) {
    args.sight.rows = std::min(batch, sight.rows - first);
    args.sight.hidden = std::max(sight.hidden - first, 0);
    queue_batch(args, first);
    const Matrix out{rows_of(op.out, first, args.sight.rows).data, static_cast<int>(op.out.type),
                     layout.dim};
    launcher.dispatch(
        {"turboquant_merge", kMaxThreads, {layout.dim, kSoftmax ? 1 : 0}},
        args.sight.rows * query_heads,
        MergeArgs{args.packing, args.sight, args.partials, out, op.signs.data, spans, short_spans});
  }
}

}  // namespace

template <>
void queue_op(const Encode& op, Launcher& launcher) {
  queue_codec("turboquant_encode",
              EncodeArgs{vectors_of(op.x), packing_of(op.layout), op.signs.data, op.cache.data,
                         op.first_token.address, op.first_token.value, count_vectors(op.x),
                         static_cast<int>(op.side)},
              launcher);
}

template <>
void queue_op(const Decode& op, Launcher& launcher) {
  queue_codec("turboquant_decode",
              DecodeArgs{vectors_of(op.out), packing_of(op.layout), op.signs.data, op.cache.data,
                         count_vectors(op.out), static_cast<int>(op.side), residual_scale(op)},
              launcher);
}

template <>
void queue_op(const RotateQueries& op, Launcher& launcher) {
  const Packing packing = packing_of({.dim = static_cast<int>(op.q.shape[2])});
  queue_rotation({vectors_of(op.q), packing, op.signs.data, op.rotated.data, count_vectors(op.q)},
                 false, launcher);
}

template <>
void queue_op(const Scores& op, Launcher& launcher) {
  const auto tokens = static_cast<int>(op.out.shape[2]);
  queue_spans("turboquant_scores",
              {.packing = packing_of(op.layout),
               .sight = full_sight(op.out, op.layout, tokens),
               .keys = op.keys.data,
               .rotated = op.rotated.data,
               .by_token = op.out.data,
               .spans = count_spans(tokens, 0),
               .scale = op.scale,
               .residual_scale = residual_scale(op.residual, op.layout.dim)},
              launcher);
}

template <>
void queue_op(const WeighValues& op, Launcher& launcher) {
  const Sight sight = full_sight(op.out, op.layout, static_cast<int>(op.weights.shape[2]));
  queue_sums(op, sight, 0, launcher, [&](SpanArgs args, int first_row) {
    args.by_token = rows_of(op.weights, first_row, args.sight.rows).data;
    queue_spans("turboquant_weigh", args, launcher);
  });
}

template <>
void queue_op(const Attend& op, Launcher& launcher) {
  const int dim = op.layout.dim;
  Sight sight = full_sight(op.out, op.layout, op.tokens);
  if (op.causal) sight.hidden = sight.rows - 1;
  const int64_t most_queries =
      std::clamp(kBatchFloats / dim, op.q.shape[1], op.q.shape[0] * op.q.shape[1]);
  auto* rotated = launcher.workspace().take<float>(most_queries * (2 * dim + 1));
  const bool on_matrices = suits_matrices(dim, launcher.traits());
  queue_sums(op, sight, on_matrices ? kShortSpans : 0, launcher, [&](SpanArgs args, int first_row) {
    const Input q = rows_of(op.q, first_row, args.sight.rows);
    args.keys = op.keys.data;
    args.rotated = rotated;
    args.scale = op.scale;
    args.residual_scale = residual_scale(op.residual, dim);
    queue_rotation({vectors_of(q), args.packing, op.signs.data, rotated, count_vectors(q),
                    args.residual_scale},
                   on_matrices, launcher);
    if (on_matrices) {
      queue_spans_on_matrices(args, launcher);
    } else {
      queue_spans("turboquant_attend", args, launcher);
    }
  });
}

}  // namespace godwit::vulkan
