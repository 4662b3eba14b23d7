// Usage: draft_driver DEVICE MODEL IDS.json PREFILLED OUT.safetensors [SIDECAR]
// Writes the draft head's f32 logits at the positions from PREFILLED on, but the last and those
// that are 2 modulo 3. There it drafts deeper, and each step has wrong drafts: neither may leave a
// trace.
#include <iostream>
#include <nlohmann/json.hpp>

#include "core/file.h"
#include "engine/prefill.h"
#include "formats/safetensors.h"
#include "frontend/planned_model.h"

namespace godwit {
namespace {

void write_draft_logits(const std::vector<std::string>& arguments) {
  const auto ids =
      nlohmann::json::parse(read_text_file(arguments.at(2))).get<std::vector<int32_t>>();
  const size_t prefilled = std::stoul(arguments.at(3));
  const ModelOptions options{
      .model = arguments.at(1),
      .draft_model = arguments.size() > 5 ? arguments[5] : "",
      .device = {.device = arguments[0] == "cuda" ? DeviceKind::kCuda : DeviceKind::kCpu},
      .plan = {.precision = Precision::kF32, .context = 1024, .chunk = 13, .drafts = 3}};
  const auto print = [](std::string_view line) { std::cerr << line << '\n'; };
  const PlannedModel planned(options, {[](Reporter::Task) { return Progress{}; }, print, print});
  const MemoryPlan plan = planned.plan(options.plan);
  const Model model = planned.load(plan);
  Engine engine(planned.backend(), model, plan, options.model);

  SafetensorsWriter writer(arguments.at(4), "logits", model.config.vocab_size);
  std::vector<float> logits(model.config.vocab_size);
  prefill(engine, {0, std::span(ids).first(prefilled)});
  for (size_t position = prefilled; position + 1 < ids.size(); ++position) {
    const std::vector<int32_t> fed = {ids[position], 1, 2, 3};
    const Feed feed{0, fed, true, true};
    engine.step(Phase::kDecode, {&feed, 1});
    engine.rewind(0, static_cast<int>(position) + 1);
    const Lead lead{0, ids[position + 1]};
    if (position % 3 == 2) {
      engine.draft({&lead, 1}, 3);
    } else {
      engine.draft({&lead, 1}, 1, logits);
      writer.append(logits);
    }
  }
  writer.finish();
}

}  // namespace
}  // namespace godwit

int main(int argc, char** argv) {
  try {
    godwit::write_draft_logits({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
