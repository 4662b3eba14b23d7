#include <algorithm>
#include <map>

#include "cli/commands.h"
#include "cli/console.h"
#include "core/error.h"
#include "formats/gguf.h"
#include "formats/safetensors.h"
#include "frontend/planned_model.h"

namespace godwit::cli {
namespace {

std::string field(std::string_view name, std::string_view value) {
  return fmt::format("  {:18}{}\n", name, value);
}

std::string describe_tensors(const std::filesystem::path& path) {
  const TensorMap tensors =
      std::filesystem::is_directory(path) ? open_safetensors(path) : Gguf::open(path).tensors();
  struct Total {
    size_t tensors = 0, elements = 0, bytes = 0;
  };
  std::map<std::string_view, Total> types;

  std::string text = "Tensors\n";
  for (const auto& [name, tensor] : tensors) {
    text += fmt::format("  {:8}{:24}{:>11}  {}\n", tensor.type_name, to_string(tensor.shape),
                        format_bytes(tensor.bytes.size()), name);
    Total& total = types[tensor.type_name];
    ++total.tensors;
    total.elements += tensor.elements();
    total.bytes += tensor.bytes.size();
  }
  text += "\nTypes\n";
  for (const auto& [type, total] : types) {
    text += field(type, fmt::format("{} tensors, {} values, {}", total.tensors, total.elements,
                                    format_bytes(total.bytes)));
  }
  return text;
}

std::string describe_model(const Model& model) {
  const ModelConfig& config = model.config;
  const auto attention_layers = std::ranges::count(config.layers, TokenMixer::kAttention);
  std::string text = "\nModel\n" + field("architecture", architecture_name(config.architecture));
  text += field("layers", fmt::format("{} attention, {} gated delta", attention_layers,
                                      std::ssize(config.layers) - attention_layers));
  text += field("hidden size", std::to_string(config.hidden_size));
  text += field("vocabulary", std::to_string(config.vocab_size));
  text += field("trained context", std::to_string(config.trained_context));
  text +=
      field("attention", fmt::format("{} query and {} cache heads of {}", config.attention.heads,
                                     config.attention.kv_heads, config.attention.head_dim));
  if (const auto& indexer = config.indexer) {
    text += field("selection", fmt::format("{} blocks of {} tokens", indexer->top_blocks,
                                           indexer->block_tokens));
  }
  if (const auto& moe = config.moe) {
    text += field("experts", fmt::format("{} of {}", moe->experts_used, moe->experts));
  }
  return text + field("weights per token", format_bytes(model.sizes.bytes_per_token));
}

std::string describe_plan(const MemoryPlan& plan, const ModelConfig& config,
                          const Backend& backend) {
  std::string text = fmt::format("\nMemory plan on {}\n", backend.name());
  text += field("context", std::to_string(plan.capacity.context));
  text += field("cache tokens", std::to_string(plan.capacity.pages * kPageTokens));
  if (const KvOptions& kv = plan.capacity.kv; kv.compresses()) {
    text +=
        field("cache type", fmt::format("{}, with a window of {}", name_of(kv.type), kv.window));
  }
  text += field("chunk", std::to_string(plan.capacity.chunk));
  text += field("drafts", fmt::format("{}, {} a draft head", plan.capacity.drafts,
                                      plan.capacity.draft_head ? "with" : "without"));
  for (const auto& [name, bytes] : plan.parts()) text += field(name, format_bytes(bytes));
  text += field("total",
                fmt::format("{} of {}", format_bytes(plan.total()), format_bytes(plan.available)));
  if (plan.offloaded > 0) {
    const Capacity& capacity = plan.capacity;
    text += field(
        "offloaded",
        fmt::format("{} on the host, {}: the experts of {} layers", format_bytes(plan.offloaded),
                    capacity.maps_experts ? "mapped" : "pinned", capacity.offloaded_layers));
    text +=
        field("cached experts", fmt::format("{} of each such layer's {}", capacity.cached_experts,
                                            config.moe.value().experts));
  }
  if (const size_t shared = plan.shared_scratch + plan.shared_workspace; shared > 0) {
    text += field("shared", format_bytes(shared) +
                                " of scratch and workspace caches experts between prompts");
  }
  if (plan.offloaded_embedding > 0) {
    text += field("embedding", format_bytes(plan.offloaded_embedding) + " on the host, pinned");
  }
  if (plan.ngram_table == 0) return text;
  return text +
         field("n-gram table", fmt::format("{} on the host, {}", format_bytes(plan.ngram_table),
                                           plan.pin_ngram_table ? "pinned" : "mapped"));
}

/// Nothing is known of the machine's speed, so the bandwidths are stated, and those of a desktop.
std::string describe_rates(const Model& model, const MemoryPlan& plan, const Backend& backend) {
  constexpr double kHostGbs = 50, kDeviceGbs = 600, kLinkGbs = 25;
  constexpr double kSkewedHitRate = 0.8;
  const double memory_gbs = backend.is_host() ? kHostGbs : kDeviceGbs;
  const Capacity& capacity = plan.capacity;
  const auto read = static_cast<double>(
      model.sizes.bytes_per_token + state_bytes_per_token(model.config, capacity.state_shape(), 0));
  const auto decode_rate = [&](double missed) {
    return 1e9 / ((read - missed) / memory_gbs + missed / kLinkGbs);
  };

  std::string text = "\nRates, projected from bytes and not measured\n";
  text += field("memory", fmt::format("taken to give {} GB/s", memory_gbs));
  if (plan.offloaded == 0)
    return text + field("decode", fmt::format("{:.0f} tokens/s", decode_rate(0)));

  const MoeConfig& moe = model.config.moe.value();
  const auto expert_bytes = static_cast<double>(
      model.bytes_per_expert(std::min<int>(capacity.offloaded_layers, model.layers.size())));
  const auto add_decode = [&](double hit_rate, std::string_view routing) {
    text +=
        field("decode", fmt::format("{:.0f} tokens/s if {:.0f}% of experts are cached, {}",
                                    decode_rate((1 - hit_rate) * moe.experts_used * expert_bytes),
                                    100 * hit_rate, routing));
  };
  const double share = static_cast<double>(capacity.cached_experts) / moe.experts;
  text += field("link", fmt::format("taken to give {} GB/s, as PCIe 4.0 x16 does", kLinkGbs));
  if (capacity.maps_experts) text += field("disk", "not counted, so these are upper bounds");
  add_decode(share, "as with uniform routing");
  if (share > 0 && share < kSkewedHitRate) add_decode(kSkewedHitRate, "which takes skewed routing");
  if (share == 0 || share == 1) return text;
  const double chunk_seconds = (1 - share) * moe.experts * expert_bytes / kLinkGbs / 1e9;
  return text + field("prefill", fmt::format("the link allows at most {:.0f} tokens/s",
                                             capacity.chunk / chunk_seconds));
}

}  // namespace

void inspect(const ModelOptions& options) {
  // Each part is printed once it is known, since a model that does not fit is worth a look too.
  ModelOptions local = options;
  local.model = locate_model(options.model, console_reporter()).string();
  open_checkpoint(local.model);  // its errors say more than those of the containers
  print(describe_tensors(local.model));
  const PlannedModel planned(local, console_reporter());
  print(describe_model(planned.outline()));
  const MemoryPlan plan = planned.plan(options.plan);
  print(describe_plan(plan, planned.config(), planned.backend()));
  print(describe_rates(planned.outline(), plan, planned.backend()));
}

}  // namespace godwit::cli
