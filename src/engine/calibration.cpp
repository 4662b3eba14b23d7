#include "engine/calibration.h"

#include "engine/random_tokens.h"
#include "engine/step_runner.h"
#include "models/kv_basis.h"

namespace godwit {
namespace {

constexpr int kTokens = 256;

/// One sequence in one step, with an uncompressed cache.
MemoryPlan sampling_plan(const Backend& backend, const Model& model, const Capacity& capacity) {
  MemoryPlan plan{.capacity = {.numerics = capacity.numerics,
                               .slots = 1,
                               .context = kTokens,
                               .pages = pages_for(kTokens),
                               .chunk = kTokens,
                               .draft_head = capacity.draft_head}};
  if (capacity.maps_experts) {
    plan.capacity.offloaded_layers = capacity.offloaded_layers;
    plan.capacity.maps_experts = true;
  }
  measure_memory(plan, model, backend);
  return plan;
}

std::vector<float> download(Backend& backend, const Tensor& x) {
  std::vector<std::byte> bytes(x.bytes());
  backend.download(bytes.data(), x.data, bytes.size());
  std::vector<float> values(size_t{1} * x.rows * x.cols);
  for (int64_t i = 0; i < std::ssize(values); ++i)
    values[i] = load_element(bytes.data(), x.type, i);
  return values;
}

/// [tokens, heads, dim], from a plane whose pages are in order.
std::vector<float> download(Backend& backend, const CachePlane& plane) {
  const std::vector<float> paged =
      download(backend, Tensor{plane.data, plane.type, kTokens * plane.heads, plane.dim});
  std::vector<float> values;
  for (int token = 0; token < kTokens; ++token) {
    for (int head = 0; head < plane.heads; ++head) {
      const int block = token / kPageTokens * plane.heads + head;
      const auto first =
          paged.begin() + int64_t{block * kPageTokens + token % kPageTokens} * plane.dim;
      values.insert(values.end(), first, first + plane.dim);
    }
  }
  return values;
}

/// Calls take(samples) for each attention layer in order, the draft head's last.
template <class Take>
void sample_heads(Backend& backend, const Model& model, const Capacity& capacity,
                  const Take& take) {
  StepRunner runner(backend, model, sampling_plan(backend, model, capacity));
  const std::vector<int32_t> tokens = RandomTokens(model.config.vocab_size).take(kTokens);
  const Feed feed{.tokens = tokens};
  StepShape shape = StepShape::of(Phase::kPrefill, {&feed, 1});
  const StepInputs inputs = runner.inputs(shape);
  SequencePool sequences(1, kTokens, pages_for(kTokens));
  sequences.append({&feed, 1}, inputs.rows, inputs.runs);
  sequences.upload_changes(backend, runner.memory().page_table());
  runner.upload_inputs(shape);

  for (const Pass pass : {Pass::kTrunk, Pass::kFollow}) {
    if (pass == Pass::kFollow && !capacity.draft_head) break;
    shape.pass = pass;
    const Program program = runner.record(shape);
    const std::vector<Op>& ops = program.ops();
    // Layers share their scratch, so each one's queries are fetched before the step goes on.
    for (auto first = ops.begin(), end = first; first != ops.end(); first = end) {
      const PrepareAttention* prepared = nullptr;
      while (!prepared && end != ops.end()) prepared = std::get_if<PrepareAttention>(&*end++);
      const auto executable = runner.compile(program, {first, end});
      executable->run();
      runner.wait();
      if (!prepared) break;
      take(HeadSamples{download(backend, prepared->q_out), download(backend, prepared->keys),
                       download(backend, prepared->values)});
    }
  }
}

}  // namespace

std::vector<std::vector<float>> calibrate(Backend& backend, const Model& model,
                                          const Capacity& capacity) {
  if (!capacity.kv.compresses()) return {};
  const ModelConfig& config = model.config;
  std::vector<std::vector<float>> tables(config.layers.size() + (capacity.draft_head ? 1 : 0));
  std::vector<int> attending;
  for (int layer = 0; layer < std::ssize(tables); ++layer) {
    if (has_attention(config, layer)) attending.push_back(layer);
  }

  auto next = attending.begin();
  const auto fit_next = [&](const HeadSamples& samples) {
    const int layer = *next++;
    tables[layer] = make_codec_tables(config, capacity.kv.type, layer, samples);
  };
  if (capacity.kv.type == KvType::kTurbo) {
    while (next != attending.end()) fit_next({});
  } else {
    sample_heads(backend, model, capacity, fit_next);
  }
  return tables;
}

}  // namespace godwit
