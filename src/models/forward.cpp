#include "models/forward.h"

#include "ops/mtp_input.h"

namespace godwit {

Forward::Forward(Program& program, const Model& model, const RowTable& table,
                 const StatePositions* positions)
    : program_(program),
      model_(model),
      config_(model.config),
      table_(table),
      positions_(table.phase == Phase::kDecode ? positions : nullptr),
      arithmetic_{program.precision(), table.phase},
      head_input_(&model.head_input),
      residual_(f32(int64_t{config_.streams()} * config_.hidden_size)),
      block_in_(activation(config_.hidden_size)),
      block_out_(activation(config_.hidden_size)) {
  if (config_.hyper_connections) {
    mixer_inject_ = f32(config_.streams());
    mlp_inject_ = f32(config_.streams());
  }
  if (const auto& moe = config_.moe) {
    expert_ids_ = program_.tensor(DType::kI32, table_.row_count, moe->experts_used);
    expert_weights_ = f32(moe->experts_used);
  }
  if (const auto& indexer = config_.indexer) {
    selection_ = {program_.tensor(DType::kI32, table_.row_count, indexer->top_blocks),
                  indexer->block_tokens};
  }
}

void Forward::embed() { program_.add(Embed{table_, model_.embedding, residual_}); }

void Forward::layer(const LayerWeights& weights, const LayerState& state) {
  const auto residual_block = [&](const InputWeights& input, const auto& kind,
                                  const Tensor& inject) {
    const Program::Scope scope(program_);
    read_streams(input, arithmetic_, residual_, block_in_, inject);
    std::visit([&](const auto& block_weights) { block(block_weights, state); }, kind);
    program_.add(Accumulate{residual_, block_out_, inject});
  };
  if (weights.ple) ple(*weights.ple, state);
  residual_block(weights.mixer_input, weights.mixer, mixer_inject_);
  residual_block(weights.mlp_input, weights.mlp, mlp_inject_);
}

void Forward::trunk(std::span<const LayerState> state) {
  embed();
  for (size_t i = 0; i < model_.layers.size(); ++i) layer(model_.layers[i], state[i]);
}

Tensor Forward::logits(const int32_t* rows, int count, const Tensor& kept) {
  // Few rows get here even in a prefill.
  const Arithmetic few_rows{arithmetic_.precision, Phase::kDecode};
  const Tensor residual = kept ? kept : program_.tensor(DType::kF32, count, residual_.cols);
  const Tensor hidden = program_.activation(count, config_.hidden_size);
  const Tensor out = program_.tensor(DType::kF32, count, config_.vocab_size);
  program_.add(GatherRows{residual_, rows, residual});
  read_streams(*head_input_, few_rows, residual, hidden, {});
  program_.add(Linear{few_rows, hidden, {{model_.head, out}}});
  return out;
}

void Forward::enter_draft_head(const Tensor& earlier) {
  const Program::Scope scope(program_);
  const DraftHeadWeights& head = model_.draft_head.value();
  const Tensor embedding = f32(config_.hidden_size);
  program_.add(Embed{table_, model_.embedding, embedding});

  Tensor hidden = earlier ? earlier : residual_;
  if (!config_.hyper_connections) {  // these models train their head on the normed state
    const Tensor normed = f32(hidden.cols);
    const InputWeights& last = earlier ? head.head_input : model_.head_input;
    program_.add(Norm{hidden, last.gain, config_.norm_epsilon, normed});
    hidden = normed;
  }
  const MtpInput input{.arithmetic = arithmetic_,
                       .embedding = embedding,
                       .residual = hidden,
                       .embedding_gain = head.embedding_gain,
                       .hidden_gain = head.hidden_gain,
                       .epsilon = config_.norm_epsilon,
                       .embedding_weight = head.embedding,
                       .hidden_weight = head.hidden,
                       .out = residual_};
  const auto scratch = [&](DType type, int cols) {
    return program_.tensor(type, table_.row_count, cols);
  };
  for (const Op& part : input.parts(block_in_.type, scratch)) program_.add(part);
  head_input_ = &head.head_input;
}

void Forward::cache_only(const LayerWeights& weights, const LayerState& state) {
  const Program::Scope scope(program_);
  read_streams(weights.mixer_input, arithmetic_, residual_, block_in_, mixer_inject_);
  const Queries queries = prepare(std::get<AttentionWeights>(weights.mixer), state);
  if (state.keys.format)
    program_.add(LeaveCodec{table_, state.codec, state.keys.dim, queries.exact});
}

void Forward::read_streams(const InputWeights& weights, Arithmetic arithmetic,
                           const Tensor& residual, const Tensor& out,
                           const Tensor& inject_weights) {
  if (!weights.down) {
    program_.add(Norm{residual, weights.gain, config_.norm_epsilon, out});
    return;
  }
  program_.add(MixStreams{.arithmetic = arithmetic,
                          .residual = residual,
                          .gain = weights.gain,
                          .epsilon = config_.norm_epsilon,
                          .down = weights.down,
                          .up = weights.up,
                          .inject = weights.inject,
                          .out = out,
                          .inject_weights = inject_weights});
}

void Forward::ple(const PleWeights& weights, const LayerState& state) {
  const Program::Scope scope(program_);
  const PleConfig& config = config_.ple.value();
  const Tensor ngrams = activation(weights.key.cols);
  const Tensor key = activation(residual_.cols);
  const Tensor value = activation(config_.hidden_size);
  const Tensor gated = activation(residual_.cols);
  const Tensor normed = activation(residual_.cols);
  const Tensor convolved = activation(residual_.cols);

  program_.add(NgramEmbed{table_, weights.hash, weights.embeddings, ngrams});
  program_.add(Linear{arithmetic_, ngrams, {{weights.key, key}, {weights.value, value}}});
  program_.add(NgramGate{.residual = residual_,
                         .key = key,
                         .value = value,
                         .key_gain = weights.key_gain,
                         .query_gain = weights.query_gain,
                         .out_gain = weights.conv_gain,
                         .epsilon = config_.norm_epsilon,
                         .gated = gated,
                         .normed = normed});
  program_.add(Conv{.table = table_,
                    .x = normed,
                    .kernel = weights.conv,
                    .taps = config.conv_taps,
                    .dilation = config.ngram_size,
                    .history = state.ple_conv,
                    .out = convolved});
  program_.add(Accumulate{residual_, gated});
  program_.add(Accumulate{residual_, convolved});
}

void Forward::block(const GatedDeltaWeights& weights, const LayerState& state) {
  const GatedDeltaConfig& config = config_.gated_delta.value();
  const Tensor projected = activation(weights.qkv.rows);
  const Tensor gate = activation(weights.gate.rows);
  const Tensor a = f32(config.value_heads);
  const Tensor b = f32(config.value_heads);
  const Tensor qkv = activation(projected.cols);
  const Tensor recalled = activation(gate.cols);
  const Tensor gated = activation(gate.cols);

  program_.add(
      Linear{arithmetic_,
             block_in_,
             {{weights.a, a}, {weights.b, b}, {weights.qkv, projected}, {weights.gate, gate}}});
  program_.add(Conv{.table = table_,
                    .x = projected,
                    .kernel = weights.conv,
                    .taps = config.conv_taps,
                    .history = state.conv,
                    .out = qkv});
  program_.add(GatedDelta{.precision = arithmetic_.precision,
                          .table = table_,
                          .heads = delta_heads(config),
                          .qkv = qkv,
                          .a = a,
                          .b = b,
                          .decay_rate = weights.decay_rate,
                          .a_bias = weights.a_bias,
                          .state = state.delta,
                          .out = recalled,
                          .journal = {state.journal, positions_}});
  program_.add(GatedNorm{.x = recalled,
                         .gate = gate,
                         .gain = weights.gain,
                         .head_dim = config.value_dim,
                         .epsilon = config_.norm_epsilon,
                         .sigmoid_gate = config.sigmoid_gate,
                         .out = gated});
  program_.add(Linear{arithmetic_, gated, {{weights.out, block_out_}}});
}

Forward::Queries Forward::prepare(const AttentionWeights& weights, const LayerState& state) {
  const Tensor q = activation(weights.q.rows);
  const Tensor k = activation(weights.k.rows);
  const Tensor v = activation(weights.v.rows);
  const Tensor index_q = activation(weights.index_q.rows);
  const Tensor index_k = activation(weights.index_k.rows);
  const Tensor queries = activation(weights.out.cols);
  const Tensor index_queries = activation(index_q.cols);

  program_.add(Linear{arithmetic_,
                      block_in_,
                      {{weights.q, q},
                       {weights.k, k},
                       {weights.v, v},
                       {weights.index_q, index_q},
                       {weights.index_k, index_k}}});
  // A compressed cache takes this step's entries from scratch, where attention reads them too.
  const bool is_compressed = static_cast<bool>(state.keys.format);
  ExactCache exact = state.exact;
  const auto destination = [&](const CachePlane& plane, Tensor& fresh) {
    if (!is_compressed) return plane;
    fresh = program_.tensor(fresh.type, table_.row_count, fresh.cols);
    return CachePlane{fresh.data, fresh.type, plane.heads, plane.dim};
  };
  program_.add(PrepareAttention{.table = table_,
                                .q = q,
                                .k = k,
                                .v = v,
                                .q_gain = weights.q_gain,
                                .k_gain = weights.k_gain,
                                .epsilon = config_.norm_epsilon,
                                .rope = model_.rope,
                                .keys = destination(state.keys, exact.keys.fresh),
                                .values = destination(state.values, exact.values.fresh),
                                .q_out = queries,
                                .paged = !is_compressed});
  if (config_.indexer) {
    program_.add(PrepareIndex{.table = table_,
                              .q = index_q,
                              .k = index_k,
                              .q_gain = weights.index_q_gain,
                              .k_gain = weights.index_k_gain,
                              .epsilon = config_.norm_epsilon,
                              .rope = model_.rope,
                              .block_tokens = selection_.block_tokens,
                              .pending = state.pending_index_keys,
                              .block_keys = state.block_keys,
                              .q_out = index_queries});
  }
  if (!is_compressed) return {q, queries, index_queries};

  const int64_t features = int64_t{config_.attention.heads} * state.keys.features();
  const Tensor widened = features == queries.cols ? queries : activation(features);
  program_.add(EnterCodec{.table = table_,
                          .codec = state.codec,
                          .q = queries,
                          .k = exact.keys.fresh,
                          .v = exact.values.fresh,
                          .keys = state.keys,
                          .values = state.values,
                          .q_out = widened});
  return {q, widened, index_queries, exact};
}

void Forward::block(const AttentionWeights& weights, const LayerState& state) {
  const Queries queries = prepare(weights, state);
  const Tensor attended = activation(weights.out.cols);
  const Tensor gate = config_.attention.gated ? queries.projected : Tensor{};
  if (config_.indexer) {
    program_.add(SelectBlocks{table_, queries.index, state.block_keys, selection_});
  }
  program_.add(Attention{.table = table_,
                         .q = queries.attention,
                         .keys = state.keys,
                         .values = state.values,
                         .selection = selection_,
                         .gate = state.keys.format ? Tensor{} : gate,
                         .out = attended,
                         .exact = queries.exact});
  if (state.keys.format) {
    program_.add(LeaveCodec{table_, state.codec, state.keys.dim, queries.exact, gate, attended});
  }
  program_.add(Linear{arithmetic_, attended, {{weights.out, block_out_}}});
}

void Forward::block(const SwiGlu<Weight>& weights, const LayerState& /*state*/) {
  program_.add(FeedForward{arithmetic_, block_in_, weights, block_out_});
}

void Forward::block(const MoeWeights& weights, const LayerState& /*state*/) {
  const Tensor router_logits = f32(weights.router.rows);
  const Tensor shared_logit = f32(1);

  program_.add(Linear{arithmetic_,
                      block_in_,
                      {{weights.router, router_logits}, {weights.shared_gate, shared_logit}}});
  program_.add(Route{router_logits, config_.moe.value().renormalize, expert_ids_, expert_weights_});
  program_.add(Experts{.arithmetic = arithmetic_,
                       .x = block_in_,
                       .ids = expert_ids_,
                       .weights = expert_weights_,
                       .routed = weights.routed,
                       .shared = weights.shared,
                       .shared_logit = shared_logit,
                       .out = block_out_});
}

Tensor Forward::activation(int64_t cols) {
  return program_.activation(table_.row_count, static_cast<int>(cols));
}

Tensor Forward::f32(int64_t cols) {
  return program_.tensor(DType::kF32, table_.row_count, static_cast<int>(cols));
}

void replay_journals(Program& program, const ModelConfig& config, std::span<const LayerState> state,
                     const Run* run, const StatePositions* positions) {
  for (const LayerState& layer : state) {
    if (!layer.delta) continue;
    program.add(ReplayDelta{
        run, delta_heads(config.gated_delta.value()), layer.delta, {layer.journal, positions}});
  }
}

}  // namespace godwit
