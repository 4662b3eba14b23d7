// The op suite's fixture: one instance for each back end, precision and phase.
#pragma once

#include <gtest/gtest.h>

#include <optional>

#include "backends/rig.h"
#include "emulation.h"

namespace godwit::test {

using enum WeightType;

struct Target {
  const char* name;
  std::function<std::optional<std::string>()> obstacle;
  std::function<std::unique_ptr<Backend>(int threads)> open;
};

struct Setting {
  Target target;
  Precision precision;
  Phase phase;
};

class Ops : public testing::TestWithParam<Setting> {
 protected:
  /// How many rows a case of independent rows runs, and how many of them the reference computes.
  struct Rows {
    int run = 83;
    int referenced = run;
  };
  /// Where a sequence's first run starts, and its length.
  using Runs = std::vector<std::pair<int, int>>;

  void SetUp() override;

  /// Whether the back end is a GPU that runs in software.
  bool is_emulated() const { return names_emulated_gpu(backend_->name()); }

  /// Every type on a GPU. The CPU gets those with loops of their own, and one each of the others'
  /// integer and float kinds. An emulated GPU, which is slow to compile a kernel for each, gets one
  /// of each kind of decoder.
  std::vector<WeightType> formats() const;

  /// Rows for a case at the real model's widths, which emulated processors also have to run.
  Rows costly(int referenced) const {
    return is_emulated() ? Rows{1} : Rows{backend_->is_host() ? 5 : 300, referenced};
  }

  /// For ops whose rows are independent. Runs all rows in one step, then in steps of 1, 3, 1, 9, 1,
  /// 70 and the rest. Both must match the reference, and each other bit for bit.
  void check_rows(const std::string& name, Rows rows, const Case& record);

  /// For ops with state. Runs all sequences in one step and then decodes three more tokens of each.
  /// Then runs each sequence alone, cut wherever the phase allows. Both must match the reference,
  /// and each other bit for bit.
  void check_sequences(const std::string& name, const Runs& runs, const Case& record);

  /// From here on, an emulated GPU takes only enough of each run's rows to be cut in steps.
  void shorten_emulated_runs() { shortens_runs_ = is_emulated(); }

  /// Runs one schedule, which must match the reference.
  void check(const std::string& name, const Schedule& schedule, const Case& record);

  /// Runs one schedule twice, once with the ops kept apart so that none can be fused.
  void check_fusion(const std::string& name, const Schedule& schedule, const Case& record);

  Observations observe(const Schedule& schedule, const Case& record);

  std::unique_ptr<Backend> backend_;

 private:
  void check_all(const std::string& name, const Case& record, const Schedule& referenced,
                 const Schedule& whole, const std::optional<Schedule>& split);

  bool shortens_runs_ = false;
};

}  // namespace godwit::test

/// For a case whose Vulkan kernels are the same in both precisions.
#define GODWIT_EMULATE_ONE_PRECISION()                           \
  if (is_emulated() && GetParam().precision == Precision::kFast) \
  GTEST_SKIP() << "f32 runs the same kernels"
