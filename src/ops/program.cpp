#include "ops/program.h"

#include <array>

#include "core/error.h"

namespace godwit {
namespace {

class ShapeCheck {
 public:
  explicit ShapeCheck(const char* op) : op_(op) {}

  void operator()(const Embed& op) const {
    holds(op.out.cols % op.weight.cols == 0, "out must hold whole rows of weight");
    typed("out", op.out, DType::kF32, op.table.row_count, op.out.cols);
  }

  void operator()(const Linear& op) const {
    holds(op.count() > 0, "there is no projection");
    for (int i = 0; i < op.count(); ++i) {
      const auto& [weight, out] = op.projections[i];
      tensor("out", out, op.x.rows, weight.rows);
      matrix("weight", weight, out.cols, op.x.cols);
    }
  }

  void operator()(const FeedForward& op) const {
    swiglu(op.weights, op.x.cols);
    tensor("out", op.out, op.x.rows, op.x.cols);
  }

  void operator()(const Route& op) const {
    holds(op.logits.cols <= Route::kMaxExperts, "too many experts");
    holds(op.ids.cols <= std::min(op.logits.cols, Route::kMaxUsed), "too many experts are used");
    typed("logits", op.logits, DType::kF32, op.logits.rows, op.logits.cols);
    choices(op.ids, op.weights, op.logits.rows);
  }

  void operator()(const Experts& op) const {
    choices(op.ids, op.weights, op.x.rows);
    swiglu(op.routed, op.x.cols);
    swiglu(op.shared, op.x.cols);
    typed("shared_logit", op.shared_logit, DType::kF32, op.x.rows, 1);
    tensor("out", op.out, op.x.rows, op.x.cols);
  }

  void operator()(const Norm& op) const { typed("x", op.x, DType::kF32, op.out.rows, op.out.cols); }

  void operator()(const Accumulate& op) const {
    const int rows = op.update.rows;
    const int streams = op.residual.cols / op.update.cols;
    if (op.weights) typed("weights", op.weights, DType::kF32, rows, streams);
    typed("residual", op.residual, DType::kF32, rows, int64_t{streams} * op.update.cols);
  }

  void operator()(const MixStreams& op) const {
    const int width = op.streams() * op.out.cols;
    holds(op.streams() <= MixStreams::kMaxStreams, "too many streams");
    typed("residual", op.residual, DType::kF32, op.out.rows, width);
    matrix("down", op.down, op.down.rows, width);
    matrix("up", op.up, width, op.down.rows);
    if (!op.inject) return;
    matrix("inject", op.inject, op.streams(), width);
    typed("inject_weights", op.inject_weights, DType::kF32, op.out.rows, op.streams());
  }

  void operator()(const GatherRows& op) const {
    typed("x", op.x, DType::kF32, op.x.rows, op.out.cols);
    typed("out", op.out, DType::kF32, op.out.rows, op.x.cols);
  }

  void operator()(const Conv& op) const {
    tensor("x", op.x, op.table.row_count, op.history.width);
    tensor("out", op.out, op.x.rows, op.x.cols);
    holds(op.history.length >= std::max(op.reach(), 1), "history is shorter than the kernel");
  }

  void operator()(const GatedDelta& op) const {
    const int rows = op.table.row_count;
    const DeltaHeads& heads = op.heads;
    holds(heads.value_heads % heads.key_heads == 0, "key heads must divide value heads");
    tensor("qkv", op.qkv, rows, heads.qkv_width());
    typed("a", op.a, DType::kF32, rows, heads.value_heads);
    typed("b", op.b, DType::kF32, rows, heads.value_heads);
    tensor("out", op.out, rows, int64_t{heads.value_heads} * heads.value_dim);
    if (!op.journal) return;
    holds(op.table.phase == Phase::kDecode && !op.snapshot_slots && !op.source_slots,
          "a journal needs the decode phase, and no other slots");
    journal(op.journal, heads);
  }

  void operator()(const ReplayDelta& op) const { journal(op.journal, op.heads); }

  void operator()(const GatedNorm& op) const {
    holds(op.x.cols % op.head_dim == 0, "x must hold whole heads");
    tensor("gate", op.gate, op.x.rows, op.x.cols);
    tensor("out", op.out, op.x.rows, op.x.cols);
  }

  void operator()(const NgramEmbed& op) const {
    holds(op.hash.size >= 2 && op.hash.size <= kMaxNgram, "the n-gram size is out of range");
    tensor("out", op.out, op.table.row_count, op.hash.heads * op.embeddings.cols);
  }

  void operator()(const NgramGate& op) const {
    const int rows = op.value.rows;
    const int width = op.residual.cols / op.value.cols * op.value.cols;
    typed("residual", op.residual, DType::kF32, rows, width);
    tensor("key", op.key, rows, width);
    tensor("gated", op.gated, rows, width);
    tensor("normed", op.normed, rows, width);
  }

  void operator()(const PrepareAttention& op) const {
    const int rows = op.table.row_count;
    queries(op.q_out, op.table, op.keys);
    holds(2 * op.rope.pairs <= op.keys.dim, "rope is wider than a head");
    tensor("q", op.q, rows, op.q.cols > op.q_out.cols ? 2 * op.q_out.cols : op.q_out.cols);
    tensor("k", op.k, rows, int64_t{op.keys.heads} * op.keys.dim);
    tensor("v", op.v, rows, op.k.cols);
    same_layout(op.keys, op.values);
  }

  void operator()(const PrepareIndex& op) const {
    queries(op.q, op.table, op.block_keys);
    holds(2 * op.rope.pairs <= op.block_keys.dim, "rope is wider than a head");
    tensor("k", op.k, op.table.row_count, op.block_keys.dim);
    tensor("q_out", op.q_out, op.q.rows, op.q.cols);
    holds(op.pending.width == op.k.cols && op.pending.length >= std::max(op.block_tokens - 1, 1),
          "pending cannot hold an unfinished block");
  }

  void operator()(const SelectBlocks& op) const {
    queries(op.q, op.table, op.block_keys);
    selection(op.selection, op.table);
  }

  void operator()(const EnterCodec& op) const {
    queries(op.q, op.table, op.keys);
    same_layout(op.keys, op.values);
    holds(op.keys.format && op.codec.basis, "there is no codec");
    tensor("k", op.k, op.q.rows, int64_t{op.keys.heads} * op.keys.dim);
    tensor("v", op.v, op.q.rows, op.k.cols);
    tensor("q_out", op.q_out, op.q.rows, int64_t{op.q.cols / op.keys.dim} * op.keys.features());
  }

  void operator()(const Attention& op) const {
    queries(op.q, op.table, op.keys, op.keys.features());
    same_layout(op.keys, op.values);
    tensor("out", op.out, op.q.rows, int64_t{op.q.cols / op.keys.features()} * op.keys.dim);
    if (op.selection.blocks) selection(op.selection, op.table);
    if (op.gate) tensor("gate", op.gate, op.q.rows, int64_t{2} * op.out.cols);
    if (op.keys.format) exact(op.exact, op.table, op.keys.heads * op.keys.dim);
  }

  void operator()(const LeaveCodec& op) const {
    holds(RecordFormat::takes(op.dim) && op.codec.basis, "there is no codec");
    exact(op.exact, op.table, op.exact.keys.fresh.cols);
    if (op.out) tensor("out", op.out, op.table.row_count, op.out.cols);
    if (op.gate) tensor("gate", op.gate, op.out.rows, int64_t{2} * op.out.cols);
  }

  void operator()(const Sample& op) const {
    typed("logits", op.logits, DType::kF32, op.logits.rows, op.logits.cols);
  }

 private:
  void holds(bool condition, const char* problem) const {
    require(condition, "{}: {}", op_, problem);
  }

  template <class Shaped>
  void shaped(const char* name, const Shaped& found, int64_t rows, int64_t cols) const {
    require(found.rows == rows && found.cols == cols && rows > 0 && cols > 0,
            "{}: {}: expected [{}, {}], found [{}, {}]", op_, name, rows, cols, found.rows,
            found.cols);
  }

  void tensor(const char* name, const Tensor& found, int64_t rows, int64_t cols) const {
    require(static_cast<bool>(found), "{}: {} is missing", op_, name);
    shaped(name, found, rows, cols);
  }

  void typed(const char* name, const Tensor& found, DType type, int64_t rows, int64_t cols) const {
    tensor(name, found, rows, cols);
    require(found.type == type, "{}: {} must be {}", op_, name,
            type == DType::kI32 ? "i32" : "f32");
  }

  void journal(const DeltaJournal& found, const DeltaHeads& heads) const {
    holds(found && found.entries.width == DeltaJournal::entry_width(heads),
          "the journal must have an entry's width");
  }

  void matrix(const char* name, const MatrixShape& found, int64_t rows, int64_t cols) const {
    shaped(name, found, rows, cols);
    require(cols % 8 == 0, "{}: {} has {} columns, not a multiple of 8", op_, name, cols);
  }

  template <class Matrix>
  void swiglu(const SwiGlu<Matrix>& weights, int hidden) const {
    matrix("gate", weights.gate, weights.down.cols, hidden);
    matrix("up", weights.up, weights.down.cols, hidden);
    matrix("down", weights.down, hidden, weights.gate.rows);
  }

  void choices(const Tensor& ids, const Tensor& weights, int rows) const {
    typed("ids", ids, DType::kI32, rows, ids.cols);
    typed("weights", weights, DType::kF32, rows, ids.cols);
  }

  void queries(const Tensor& q, const RowTable& table, const CachePlane& keys) const {
    queries(q, table, keys, keys.dim);
  }

  void queries(const Tensor& q, const RowTable& table, const CachePlane& keys, int width) const {
    tensor("q", q, table.row_count, q.cols);
    holds(q.cols % (keys.heads * width) == 0, "q must hold as many heads for each cache head");
  }

  void same_layout(const CachePlane& keys, const CachePlane& values) const {
    holds(keys.type == values.type && keys.heads == values.heads && keys.dim == values.dim &&
              keys.page_shift == values.page_shift,
          "keys and values must have one layout");
    holds(!keys.format == !values.format && (!keys.format || RecordFormat::takes(keys.dim)),
          "these heads cannot be compressed");
  }

  void exact(const ExactCache& exact, const RowTable& table, int cols) const {
    const Window& window = exact.window;
    holds(window.ring >= window.span && window.span % window.grain == 0, "the window is malformed");
    tensor("fresh keys", exact.keys.fresh, table.row_count, cols);
    tensor("fresh values", exact.values.fresh, table.row_count, cols);
  }

  void selection(const Selection& selection, const RowTable& table) const {
    typed("blocks", selection.blocks, DType::kI32, table.row_count, selection.blocks.cols);
    holds(selection.blocks.cols <= Selection::kMaxBlocks, "too many blocks are kept");
  }

  const char* op_;
};

}  // namespace

const char* op_name(const Op& op) {
  static constexpr std::array kNames = {
      "embed",         "linear",        "feed_forward", "route",
      "experts",       "norm",          "accumulate",   "mix_streams",
      "gather_rows",   "conv",          "gated_delta",  "replay_delta",
      "gated_norm",    "ngram_embed",   "ngram_gate",   "prepare_attention",
      "prepare_index", "select_blocks", "enter_codec",  "attention",
      "leave_codec",   "sample"};
  static_assert(kNames.size() == std::variant_size_v<Op>);
  return kNames.at(op.index());
}

void check_shapes(const Op& op) { std::visit(ShapeCheck(op_name(op)), op); }

}  // namespace godwit
