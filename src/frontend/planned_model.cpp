#include "frontend/planned_model.h"

#include <algorithm>

#include "core/error.h"
#include "engine/offload/expert_cache.h"
#include "formats/sidecars.h"
#include "frontend/fingerprint.h"
#include "hub/hub.h"
#include "models/random_checkpoint.h"

namespace godwit {
namespace {

size_t free_host_bytes() {
  return open_backend({.device = DeviceKind::kCpu, .threads = 1})->free_bytes();
}

}  // namespace

std::filesystem::path locate_model(const std::string& model, const Reporter& reporter,
                                   bool refresh) {
  HubOptions hub = HubOptions::from_environment();
  hub.refresh = refresh;
  hub.notify = reporter.notify;
  return resolve_model(model, hub, reporter.follow(Reporter::Task::kDownloading));
}

PlannedModel::PlannedModel(const ModelOptions& options, Reporter reporter)
    : options_(options),
      reporter_(std::move(reporter)),
      path_(options.model.empty() ? std::filesystem::path(options.random_config)
                                  : locate_model(options.model, reporter_)),
      random_(options.model.empty()),
      load_options_{.quantize = options.quantize,
                    .yarn_factor = options.yarn_factor,
                    .threads = options.device.threads},
      checkpoint_(random_ ? make_random_checkpoint(read_config(path_), options.random_mix)
                          : open_checkpoint(path_)),
      backend_(open_backend(options.device)),
      outline_(outline_model(*checkpoint_, *backend_, load_options_)) {
  if (options.plan.drafts == 0) return;
  const bool has_sidecar = !options.draft_model.empty();
  if (has_sidecar) checkpoint_ = with_draft_head(std::move(checkpoint_), options.draft_model);
  std::optional<std::string> nearby;
  if (!random_ && checkpoint_->config().mtp_layers == 0) {
    nearby = pick_draft_head(path_.string(), files_near(path_));
  }
  load_options_.draft_head = true;
  try {
    if (nearby) {
      auto joined = with_draft_head(open_checkpoint(path_), *nearby);
      outline_ = outline_model(*joined, *backend_, load_options_);
      checkpoint_ = std::move(joined);
      options_.draft_model = *nearby;
    } else {
      outline_ = outline_model(*checkpoint_, *backend_, load_options_);
    }
  } catch (const Error& error) {
    // The model is whole without its head, so only one that was asked for is insisted on.
    if (has_sidecar || (options.plan.drafts && !nearby)) throw;
    reporter_.warn(fmt::format("going on without the draft head: {}", error.what()));
  }
}

MemoryPlan PlannedModel::plan(PlanOptions options) const {
  options.free_host_bytes = free_host_bytes();
  options.has_files = !random_;
  MemoryPlan plan;
  try {
    plan = plan_memory(outline_, *backend_, options);
  } catch (const Error& error) {
    fail("{}: {}", path_.string(), error.what());
  }
  // A random table has no file behind it, so it takes memory even when it is not pinned.
  const size_t host_bytes = plan.ngram_table + plan.offloaded + plan.offloaded_embedding +
                            (backend_->is_host() ? plan.total() : 0);
  require(!random_ || host_bytes <= options.free_host_bytes,
          "{}: with its random n-gram table the model needs {} of host memory, and {} is free",
          path_.string(), format_bytes(host_bytes), format_bytes(options.free_host_bytes));

  if (plan.total() > plan.available) {
    reporter_.warn(fmt::format("with {} for the driver, this may take {}, and only {} is available",
                               format_bytes(plan.reserve), format_bytes(plan.total()),
                               format_bytes(plan.available)));
  }
  if (plan.capacity.maps_experts) {
    reporter_.warn(
        fmt::format("{} of free host memory is too little to pin {} of experts, so they stay on "
                    "disk, which is much slower",
                    format_bytes(options.free_host_bytes), format_bytes(plan.offloaded)));
  }
  if (plan.capacity.context > config().trained_context) {
    reporter_.warn(fmt::format(
        "a context of {} is past the {} tokens that the model was trained for{}",
        plan.capacity.context, config().trained_context, random_ ? "" : "; --yarn may help"));
  }
  return plan;
}

Model PlannedModel::load(const MemoryPlan& plan) const {
  LoadOptions options = load_options_;
  options.pin_ngram_table = plan.pin_ngram_table;
  options.draft_head = plan.capacity.draft_head;
  options.offloaded_layers = plan.capacity.offloaded_layers;
  options.maps_experts = plan.capacity.maps_experts;
  options.offloads_embedding = plan.offloaded_embedding > 0;
  return load_model(*checkpoint_, *backend_, options, reporter_.follow(Reporter::Task::kLoading));
}

PrefixCacheOptions PlannedModel::cache_options(const MemoryPlan& plan,
                                               PrefixCacheOptions options) const {
  if (!options.host_bytes) {
    options.host_bytes = std::min(4 * (plan.cache + plan.state), free_host_bytes() / 4);
  }
  if (!options.folder.empty()) options.identity = identity();
  return options;
}

/// Each kind of device rounds in its own way, but the number of threads changes nothing.
std::string PlannedModel::identity() const {
  const std::string device = backend_->name();
  return fmt::format("weights {} {}; head {}; quantize {}; on {}{}", fingerprint(path_),
                     random_ ? options_.random_mix : "stored",
                     options_.draft_model.empty() ? "own" : fingerprint(options_.draft_model),
                     options_.quantize ? type_name(*options_.quantize) : "none",
                     device.substr(0, device.find(',')),
                     options_.device.portable_kernels ? " portable" : "");
}

std::string PlannedModel::summary(const MemoryPlan& plan) const {
  std::string line =
      fmt::format("{} on {}: context {}, chunk {}, {} of {}",
                  architecture_name(config().architecture), backend_->name(), plan.capacity.context,
                  plan.capacity.chunk, format_bytes(plan.total()), format_bytes(plan.available));
  if (const Capacity& capacity = plan.capacity; capacity.drafts > 0) {
    line +=
        fmt::format(", {}{} drafts from the {}", capacity.adapts_drafts ? "up to " : "",
                    capacity.drafts, capacity.draft_head ? "draft head and the prompt" : "prompt");
  }
  if (plan.offloaded > 0) {
    line +=
        fmt::format(", {} of experts offloaded with a cache of {}", format_bytes(plan.offloaded),
                    format_bytes(ExpertCache::bytes(outline_, plan.capacity)));
  }
  if (plan.ngram_table > 0) {
    line += fmt::format(", n-gram table {} {}", format_bytes(plan.ngram_table),
                        plan.pin_ngram_table ? "pinned" : "mapped");
  }
  return line + "\n";
}

}  // namespace godwit
