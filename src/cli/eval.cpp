#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/console.h"
#include "core/error.h"
#include "core/json.h"
#include "engine/kv_comparison.h"
#include "engine/offload/expert_cache.h"
#include "engine/perplexity.h"
#include "formats/safetensors.h"
#include "frontend/planned_model.h"

namespace godwit::cli {
namespace {

std::vector<int32_t> parse_ids(std::string_view text, const std::string& name, int vocabulary) {
  const nlohmann::json array = parse_json(text, name);
  require(array.is_array(), "{}: expected a JSON array of token ids, found {}", name,
          array.type_name());
  std::vector<int32_t> ids;
  for (const nlohmann::json& id : array) {
    if (!id.is_number_unsigned() || id.get<uint64_t>() >= static_cast<uint64_t>(vocabulary)) {
      fail("{}: item {}: expected a token id from 0 to {}, found {}", name, ids.size(),
           vocabulary - 1, id.is_number() ? id.dump() : id.type_name());
    }
    ids.push_back(id.get<int32_t>());
  }
  return ids;
}

std::vector<int32_t> read_tokens(const EvalOptions& options, const PlannedModel& planned) {
  const std::string& path = options.ids_file ? *options.ids_file : options.text_file.value();
  const std::string name = input_name(path);
  std::vector<int32_t> tokens =
      options.ids_file ? parse_ids(read_input(path), name, planned.config().vocab_size)
                       : load_text_assets(planned.path()).tokenizer.encode(read_input(path));
  // One token has logits, but nothing to be scored on.
  const int fewest = options.logits_file ? 1 : 2;
  require(std::ssize(tokens) >= fewest, "{}: expected at least {}, found {}", name,
          counted(fewest, "token"), tokens.size());
  return tokens;
}

/// The 16-bit cache's plan comes first. All have the context and chunk that suit the largest.
std::vector<MemoryPlan> plan_comparison(const PlannedModel& planned, PlanOptions needs,
                                        std::span<const KvType> types) {
  std::vector<MemoryPlan> plans = {planned.plan(needs)};
  needs.context = plans.front().capacity.context;
  needs.chunk = plans.front().capacity.chunk;
  for (const KvType type : types) {
    needs.kv.type = type;
    plans.push_back(planned.plan(needs));
  }
  // A cache of experts would take all the room, and each engine would have its own.
  for (MemoryPlan& plan : plans) {
    plan.capacity.cached_experts = 0;
    // The engines share the model that the first plan loads.
    plan.capacity.offloaded_layers = plans.front().capacity.offloaded_layers;
    plan.capacity.maps_experts = plans.front().capacity.maps_experts;
    plan.expert_cache = ExpertCache::bytes(planned.outline(), plan.capacity);
  }
  size_t total = plans.front().weights + plans.front().reserve;
  for (const MemoryPlan& plan : plans) total += plan.total() - plan.weights - plan.reserve;
  require(total <= plans.front().available + plans.front().leeway,
          "--kv-compare runs the caches side by side, which needs {} of {}; lower --ctx or --chunk",
          format_bytes(total), format_bytes(plans.front().available));
  return plans;
}

void compare(const EvalOptions& options, const PlannedModel& planned, const PlanOptions& needs,
             std::span<const int32_t> tokens) {
  const std::vector<MemoryPlan> plans = plan_comparison(planned, needs, options.kv_compare);
  const int context = plans.front().capacity.context;
  require(context > 1, "a window of one token scores nothing; raise --ctx");
  const Model model = planned.load(plans.front());
  std::deque<Engine> engines;
  for (const MemoryPlan& plan : plans) {
    engines.emplace_back(planned.backend(), model, plan, planned.path().string());
  }
  ThreadPool pool(options.model.device.threads);
  ProgressBar bar("comparing", ProgressBar::Unit::kTokens);
  const std::vector<Divergence> found = compare_engines(engines, tokens, pool, bar.callback());

  nlohmann::json types = nlohmann::json::object();
  std::string table =
      fmt::format("{} in windows of up to {}, --kv-window {}\n{:6}{:>7}{:>12}{:>12}{:>8}{:>12}\n",
                  counted(tokens.size(), "token"), context, needs.kv.window, "type", "bits",
                  "mean KL", "99% KL", "top-1", "perplexity");
  for (size_t i = 0; i < plans.size(); ++i) {
    const KvType type = plans[i].capacity.kv.type;
    const double bits = bits_per_element(type, model.config.attention.head_dim);
    const Divergence& row = found[i];
    table += fmt::format("{:6}{:7.3f}{:12.6f}{:12.6f}{:7.2f}%{:12.4f}\n", name_of(type), bits,
                         row.mean_kl, row.p99_kl, 100 * row.top1_agreement, row.perplexity);
    if (i == 0) continue;
    types[std::string(name_of(type))] = {{"bits", bits},
                                         {"mean_kl", row.mean_kl},
                                         {"p99_kl", row.p99_kl},
                                         {"top1", row.top1_agreement},
                                         {"perplexity", row.perplexity}};
  }
  const nlohmann::json report = {{"tokens", tokens.size()},
                                 {"context", context},
                                 {"kv_window", needs.kv.window},
                                 {"perplexity", found.front().perplexity},
                                 {"kv", types}};
  print(options.json ? report.dump() + "\n" : table);
}

}  // namespace

void eval(const EvalOptions& options) {
  const PlannedModel planned(options.model, console_reporter());
  const std::vector<int32_t> tokens = read_tokens(options, planned);
  PlanOptions needs = options.model.plan;
  needs.useful_context = static_cast<int>(std::min<size_t>(tokens.size(), kMaxContext));
  if (!options.kv_compare.empty()) return compare(options, planned, needs, tokens);
  const MemoryPlan plan = planned.plan(needs);
  require(plan.capacity.context > 1 || options.logits_file.has_value(),
          "a window of one token scores nothing; raise --ctx");

  std::optional<SafetensorsWriter> writer;
  LogitSink sink;
  if (options.logits_file) {
    writer.emplace(*options.logits_file, "logits", planned.config().vocab_size);
    sink = [&](std::span<const float> rows) { writer->append(rows); };
  }

  const Model model = planned.load(plan);
  Engine engine(planned.backend(), model, plan, planned.path().string());
  if (is_terminal(Stream::kErr)) show_dim(planned.summary(plan));
  ThreadPool pool(options.model.device.threads);
  ProgressBar bar("scoring", ProgressBar::Unit::kTokens);
  const Perplexity result = measure_perplexity(engine, tokens, pool, sink, bar.callback());
  if (writer) writer->finish();

  if (options.json) {
    const nlohmann::json report = {{"perplexity", result.value},
                                   {"tokens", tokens.size()},
                                   {"scored", result.scored},
                                   {"windows", result.windows},
                                   {"context", plan.capacity.context}};
    print(report.dump() + "\n");
  } else {
    const std::string value = result.scored > 0 ? fmt::format("{:.4f}", result.value) : "undefined";
    print(fmt::format("perplexity {} ({} scored, in {} of up to {})\n", value,
                      counted(result.scored, "token"), counted(result.windows, "window"),
                      plan.capacity.context));
  }
}

}  // namespace godwit::cli
