// From a MODEL argument to weights on a device, with everything that can be refused coming first.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "cli/commands.h"

namespace godwit::cli {

/// The local path of a model, downloaded if need be. `refresh` looks for a newer revision.
std::filesystem::path locate_model(const std::string& model, bool refresh = false);

/// A model whose files have been checked and whose device is open, but that is not yet loaded.
class PlannedModel {
 public:
  explicit PlannedModel(const ModelOptions& options);

  /// The checkpoint, or the configuration of a random model.
  const std::filesystem::path& path() const { return path_; }
  const Model& outline() const { return outline_; }
  const ModelConfig& config() const { return outline_.config; }
  Backend& backend() const { return *backend_; }

  /// Warns of a context past the trained length.
  MemoryPlan plan(PlanOptions options) const;
  Model load(const MemoryPlan& plan) const;

  /// One line on the device and the plan.
  std::string summary(const MemoryPlan& plan) const;

 private:
  std::filesystem::path path_;
  bool random_;
  LoadOptions load_options_;
  std::unique_ptr<Checkpoint> checkpoint_;
  std::unique_ptr<Backend> backend_;
  Model outline_;
};

}  // namespace godwit::cli
