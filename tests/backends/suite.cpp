#include "backends/suite.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "backends/cpu/cpu_backend.h"
#include "backends/cpu/host_backend.h"
#include "backends/cpu/isa.h"
#include "backends/cuda/cuda_backend.h"
#include "backends/vulkan/vulkan_backend.h"
#include "core/error.h"
#include "ops/reference.h"

namespace godwit::test {
namespace {

constexpr std::array kStepRows = {1, 3, 1, 9, 1, 70};
constexpr int kDecodedTokens = 3;

/// GODWIT_TEST_BRIEF runs every case on a few rows and in one schedule. It is for tools such as
/// racecheck, which look inside single kernels and are a thousand times slower.
const bool is_brief = std::getenv("GODWIT_TEST_BRIEF") != nullptr;
constexpr int kBriefRows = 3;

/// GODWIT_TEST_PART=I/N takes one in N of each test's cases, for I from 0. It spreads a test of
/// many formats over processes, where a driver is slow to compile a kernel for each.
bool is_in_part(const std::string& name) {
  static const char* const part = std::getenv("GODWIT_TEST_PART");  // NOLINT(concurrency-mt-unsafe)
  if (!part) return true;
  const std::string text = part;
  const size_t slash = text.find('/');
  const size_t count = slash == std::string::npos ? 0 : std::stoul(text.substr(slash + 1));
  require(std::stoul(text) < count, "GODWIT_TEST_PART is {}, and should be like 0/4", text);
  return std::hash<std::string>()(name) % count == std::stoul(text);
}

class ReferenceExecutable final : public Executable {
 public:
  explicit ReferenceExecutable(std::span<const Op> ops) : ops_(ops.begin(), ops.end()) {}

  void run() override {
    for (const Op& op : ops_) std::visit([](const auto& args) { reference::run(args); }, op);
  }

 private:
  std::vector<Op> ops_;
};

/// Runs the scalar references in another back end's types, on weights as stored.
class ReferenceBackend final : public cpu::HostBackend {
 public:
  explicit ReferenceBackend(Numerics numerics) : HostBackend(1), numerics_(numerics) {}

  std::string name() const override { return "reference"; }
  Numerics numerics(Precision /*precision*/) const override { return numerics_; }
  size_t packed_bytes(const MatrixShape& shape) const override { return shape.bytes(); }
  void pack(const StoredMatrix& matrix, void* to) override {
    upload(to, matrix.data, matrix.bytes());
  }
  size_t workspace_bytes(std::span<const Op> /*ops*/) const override { return 0; }
  std::unique_ptr<Executable> compile(std::span<const Op> ops, void* /*workspace*/) override {
    return std::make_unique<ReferenceExecutable>(ops);
  }

 private:
  Numerics numerics_;
};

/// References are slow, and depend on nothing but the case and the types that it uses.
const Observations& expected(const std::string& name, Numerics numerics, const Schedule& schedule,
                             const Case& record) {
  static std::map<std::tuple<std::string, DType, std::optional<DType>>, Observations> known;
  const std::string_view test = testing::UnitTest::GetInstance()->current_test_info()->name();
  const std::string key = fmt::format("{}/{}", test.substr(0, test.find('/')), name);
  const auto entry = [&](bool has_cache) {
    return std::tuple(key, numerics.activation,
                      has_cache ? std::optional(numerics.cache) : std::nullopt);
  };
  for (const bool has_cache : {false, true}) {
    if (const auto found = known.find(entry(has_cache)); found != known.end()) return found->second;
  }
  ReferenceBackend backend(numerics);
  Rig rig(backend, numerics.precision, schedule);
  Observations observations = rig.observe(record);
  return known[entry(rig.has_cache())] = std::move(observations);
}

/// Appends steps that cover `span`, of `sizes` rows for as long as those last.
void cut(Schedule& schedule, Phase phase, Span span, std::span<const int> sizes) {
  for (size_t i = 0; span.rows > 0; ++i) {
    const int rows = i < sizes.size() ? std::min(sizes[i], span.rows) : span.rows;
    schedule.push_back({phase, {{span.sequence, span.position, rows}}});
    span.position += rows;
    span.rows -= rows;
  }
}

Target cpu_target(const char* name, Isa isa) {
  return {name,
          [isa]() -> std::optional<std::string> {
            if (cpu::is_usable(isa)) return std::nullopt;
            return "this processor lacks the instructions";
          },
          [isa](int threads) { return cpu::make_backend({.threads = threads, .isa = isa}); }};
}

Target cuda_target(const char* name, [[maybe_unused]] bool portable) {
#ifdef GODWIT_HAS_CUDA
  return {name, [] { return cuda::why_unusable(); },
          [portable](int /*threads*/) { return cuda::make_backend({.portable = portable}); }};
#else
  return {name, [] { return "this build was made without nvcc"; }};
#endif
}

#ifdef GODWIT_HAS_VULKAN
/// All tests share one device, so that each pipeline is compiled once.
Target vulkan_target(const char* name, bool portable) {
  const auto gpu = [](bool is_portable) {
    // Never freed, as drivers may have shut down before static objects do.
    static auto& opened = *new std::array<std::shared_ptr<vulkan::Gpu>, 2>;
    if (!opened[is_portable]) opened[is_portable] = vulkan::open_gpu({.portable = is_portable});
    return opened[is_portable];
  };
  const auto obstacle = [gpu, portable]() -> std::optional<std::string> {
    try {
      const bool has_choice = vulkan::has_optional_kernels(*gpu(false));
      if (!portable || has_choice) return std::nullopt;
      return "the other Vulkan target runs the same kernels";
    } catch (const Error& error) {
      return error.what();
    }
  };
  return {name, obstacle,
          [gpu, portable](int /*threads*/) { return vulkan::make_backend(gpu(portable)); }};
}
#else
Target vulkan_target(const char* name, bool /*portable*/) {
  return {name, [] { return "this build was made without glslc"; }};
}
#endif

std::vector<Setting> settings() {
  std::vector<Setting> all;
  for (const Target& target :
       {cpu_target("cpu_portable", Isa::kPortable), cpu_target("cpu_avx2", Isa::kAvx2),
        cpu_target("cpu_avx512", Isa::kAvx512), cpu_target("cpu_neon", Isa::kNeon),
        cuda_target("cuda", false), cuda_target("cuda_portable", true),
        vulkan_target("vulkan", false), vulkan_target("vulkan_portable", true)}) {
    for (const Precision precision : {Precision::kFast, Precision::kF32}) {
      for (const Phase phase : {Phase::kDecode, Phase::kPrefill}) {
        all.push_back({target, precision, phase});
      }
    }
  }
  return all;
}

std::string name_of(const Setting& setting) {
  return fmt::format("{}_{}_{}", setting.target.name,
                     setting.precision == Precision::kFast ? "fast" : "f32",
                     setting.phase == Phase::kDecode ? "decode" : "prefill");
}

}  // namespace

void PrintTo(const Setting& setting, std::ostream* out) { *out << name_of(setting); }

INSTANTIATE_TEST_SUITE_P(, Ops, testing::ValuesIn(settings()),
                         [](const auto& test) { return name_of(test.param); });

void Ops::SetUp() {
  if (const auto obstacle = GetParam().target.obstacle()) GTEST_SKIP() << "unusable: " << *obstacle;
  backend_ = GetParam().target.open(3);
}

std::vector<WeightType> Ops::formats() const {
  if (is_emulated()) return {kBF16, kQ8_0, kQ4_K, kIQ4_NL};
  std::vector<WeightType> types(kWeightTypes.begin(), kWeightTypes.end());
  if (!backend_->is_host()) return types;
  std::erase_if(types,
                [](WeightType type) { return type > kIQ4_NL && type != kQ5_1 && type != kFP8; });
  return types;
}

Observations Ops::observe(const Schedule& schedule, const Case& record) {
  return Rig(*backend_, GetParam().precision, schedule).observe(record);
}

void Ops::check(const std::string& name, const Schedule& schedule, const Case& record) {
  check_all(name, record, schedule, schedule, std::nullopt);
}

void Ops::check_fusion(const std::string& name, const Schedule& schedule, const Case& record) {
  const Case apart = [&](Rig& rig) {
    const std::vector<Op> ops = record(rig);
    const Norm spacer{rig.input(DType::kF32, 8), rig.gain(8), 1, rig.scratch(8)};
    std::vector<Op> spaced;
    for (const Op& op : ops) spaced.insert(spaced.end(), {op, spacer});
    return spaced;
  };
  EXPECT_EQ(differences(observe(schedule, record), observe(schedule, apart), GetParam().precision),
            "")
      << name;
}

void Ops::check_rows(const std::string& name, Rows rows, const Case& record) {
  const Phase phase = GetParam().phase;
  const std::string full_name = fmt::format("{}, {} rows", name, rows.run);
  if (is_brief) rows = {std::min(rows.run, kBriefRows), 1};
  Step sample{phase};
  for (int i = 0; i < rows.referenced; ++i) {
    sample.spans.push_back({0, rows.run - 1 - i * rows.run / rows.referenced, 1});
  }
  Schedule split;
  cut(split, phase, {0, 0, rows.run}, kStepRows);
  check_all(full_name, record, {sample}, {{phase, {{0, 0, rows.run}}}}, split);
}

void Ops::check_sequences(const std::string& name, const Runs& runs, const Case& record) {
  const Phase phase = GetParam().phase;
  const int decoded_rows = is_brief ? 0 : kDecodedTokens;
  Schedule whole(1 + decoded_rows, {Phase::kDecode});
  whole[0].phase = phase;
  Schedule split;
  int first_rows = 0;
  for (int sequence = 0; auto [position, rows] : runs) {
    const bool is_chunked = phase == Phase::kPrefill && GetParam().precision == Precision::kFast;
    if (is_brief) rows = std::min(rows, is_chunked ? kChunkTokens + 1 : kBriefRows);
    if (shortens_runs_) rows = std::min(rows, phase == Phase::kPrefill ? kChunkTokens + 3 : 5);
    const Span span{sequence++, position, rows};
    const Span decoded{span.sequence, position + rows, decoded_rows};
    whole[0].spans.push_back(span);
    first_rows += rows;
    for (int i = 0; i < decoded.rows; ++i) {
      whole[1 + i].spans.push_back({span.sequence, decoded.position + i, 1});
    }
    std::vector<int> sizes(kStepRows.begin(), kStepRows.end());
    if (phase == Phase::kPrefill) {
      sizes = {kChunkTokens, 2 * kChunkTokens};
      if (position % kChunkTokens != 0) sizes.clear();
    }
    cut(split, phase, span, sizes);
    cut(split, Phase::kDecode, decoded, {});
  }
  check_all(fmt::format("{}, {} rows", name, first_rows), record, whole, whole, split);
}

void Ops::check_all(const std::string& name, const Case& record, const Schedule& referenced,
                    const Schedule& whole, const std::optional<Schedule>& split) try {
  if (!is_in_part(name)) return;
  const Precision precision = GetParam().precision;
  const auto passes = [&](const char* comparison, const std::string& report) {
    if (!report.empty()) ADD_FAILURE() << name << ": " << comparison << report;
    return report.empty();
  };
  const Observations& reference = expected(name, backend_->numerics(precision), referenced, record);
  const Observations together = observe(whole, record);
  const bool is_right = passes("batched", differences(together, reference, precision));
  if (!split || is_brief) return;

  // Bits must not depend on the number of threads either.
  const auto one_thread = backend_->is_host() ? GetParam().target.open(1) : nullptr;
  const Observations apart =
      Rig(one_thread ? *one_thread : *backend_, precision, *split).observe(record);
  if (passes("split", differences(apart, reference, precision)) && is_right) {
    passes("split, bit for bit against batched", exact_differences(apart, together));
  }
} catch (const Error& error) {
  ADD_FAILURE() << name << ": " << error.what();
}

}  // namespace godwit::test
