#include "backends/vulkan/gpu.h"

#include <algorithm>
#include <iterator>

#include "backends/vulkan/shaders.h"
#include "core/error.h"
#include "core/thread_pool.h"

namespace godwit::vulkan {
namespace {

bool has_shaders_ending(std::string_view suffix) {
  return std::ranges::any_of(embedded_shaders(),
                             [&](const Shader& shader) { return shader.name.ends_with(suffix); });
}

std::span<const uint32_t> code_of(std::string_view name) {
  const auto found = std::ranges::find(embedded_shaders(), name, &Shader::name);
  require(found != embedded_shaders().end(), "this build lacks the shader {}", name);
  return found->code;
}

}  // namespace

Gpu::Gpu(std::unique_ptr<Api> api, Adapter adapter, bool integer_dot, bool cooperative_matrices)
    : api_(std::move(api)), adapter_(std::move(adapter)), traits_(adapter_.traits) {
  if (adapter_.obstacle) fail("{}: {}", adapter_.name, *adapter_.obstacle);
  traits_.integer_dot &= integer_dot && has_shaders_ending("_dot");
  traits_.cooperative_matrices &= cooperative_matrices && has_shaders_ending("_matrices");
}

std::shared_ptr<Gpu> Gpu::open(const Options& options) {
  auto api = std::make_unique<Api>();
  std::vector<Adapter> adapters = list_adapters(*api);
  require(!adapters.empty(), "there is no Vulkan device");
  require(options.ordinal >= 0 && options.ordinal < std::ssize(adapters),
          "there is no Vulkan device {}: the last is {}", options.ordinal, adapters.size() - 1);
  std::shared_ptr<Gpu> gpu(new Gpu(std::move(api), std::move(adapters[options.ordinal]),
                                   !options.portable, !options.portable));
  const size_t free_before = gpu->free_bytes();
  gpu->device_ = create_device(gpu->api(), gpu->adapter_, gpu->traits_);
  gpu->api().GetDeviceQueue(gpu->device_, gpu->adapter_.queue_family, 0, &gpu->queue_);
  gpu->create_layout();
  // Other processes move the budget too, so no more is counted than twice what NVIDIA's takes.
  constexpr size_t kMostOverhead = size_t{256} << 20;
  const size_t fall = free_before - std::min(free_before, gpu->free_bytes());
  gpu->overhead_bytes_ = std::min(fall, kMostOverhead);
  return gpu;
}

std::shared_ptr<Gpu> Gpu::adopt(const Handles& handles) {
  require(handles.instance && handles.physical_device && handles.device,
          "the instance, the physical device and the device must all be given");
  auto api = std::make_unique<Api>(handles.instance, handles.find ? handles.find : open_loader());
  Adapter adapter(*api, handles.physical_device);
  // Left to itself, Intel's driver runs 8 or 16 lanes and tells the shader 32.
  adapter.full_subgroups &= handles.cooperative_matrices || adapter.has_narrower_subgroups;
  std::shared_ptr<Gpu> gpu(new Gpu(std::move(api), std::move(adapter), handles.integer_dot,
                                   handles.cooperative_matrices));
  gpu->device_ = handles.device;
  gpu->create_layout();
  return gpu;
}

Gpu::~Gpu() {
  if (!device_) return;
  constants_.clear();
  for (const auto& [kernel, pipeline] : pipelines_)
    api_->DestroyPipeline(device_, pipeline, nullptr);
  api_->DestroyPipelineLayout(device_, layout_, nullptr);
  if (queue_) api_->DestroyDevice(device_, nullptr);
}

size_t Gpu::free_bytes() const {
  size_t budget = adapter_.memory_bytes();
  size_t used = allocated_;
  if (adapter_.reports_budget) {
    VkPhysicalDeviceMemoryBudgetPropertiesEXT heaps{
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
    VkPhysicalDeviceMemoryProperties2 head{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2,
                                           &heaps};
    api_->GetPhysicalDeviceMemoryProperties2(adapter_.handle, &head);
    budget = heaps.heapBudget[adapter_.main_heap];
    used = heaps.heapUsage[adapter_.main_heap];
  }
  return budget - std::min(budget, used);
}

void Gpu::create_layout() {
  const VkPushConstantRange range{VK_SHADER_STAGE_COMPUTE_BIT, 0, kPushBytes};
  const VkPipelineLayoutCreateInfo info{.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                        .pushConstantRangeCount = 1,
                                        .pPushConstantRanges = &range};
  check(api_->CreatePipelineLayout(device_, &info, nullptr, &layout_), "creating a layout");
}

VkPipeline Gpu::pipeline(const Kernel& kernel) {
  const std::lock_guard lock(mutex_);
  const auto found = pipelines_.find(kernel);
  return found != pipelines_.end() ? found->second : pipelines_[kernel] = compile(kernel);
}

void Gpu::prepare(const std::set<Kernel>& kernels) {
  const std::lock_guard lock(mutex_);
  std::vector<Kernel> missing;
  std::ranges::copy_if(kernels, std::back_inserter(missing),
                       [&](const Kernel& kernel) { return !pipelines_.contains(kernel); });
  if (missing.empty()) return;
  std::mutex storing;
  ThreadPool threads(std::min(static_cast<int>(missing.size()), available_cores()));
  threads.for_each(std::ssize(missing), [&](int64_t i, int /*thread*/) {
    VkPipeline compiled = compile(missing[i]);
    const std::lock_guard alone(storing);
    pipelines_[missing[i]] = compiled;
  });
}

VkPipeline Gpu::compile(const Kernel& kernel) const {
  const std::string step = fmt::format("compiling the shader {}", kernel.shader);
  const auto code = code_of(kernel.shader);
  const VkShaderModuleCreateInfo source{.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                        .codeSize = code.size_bytes(),
                                        .pCode = code.data()};
  VkShaderModule module = VK_NULL_HANDLE;
  check(api_->CreateShaderModule(device_, &source, nullptr, &module), step);

  constexpr uint32_t kConstants = 1 + std::tuple_size_v<decltype(kernel.constants)>;
  int32_t values[kConstants];
  VkSpecializationMapEntry entries[kConstants];
  for (uint32_t id = 0; id < kConstants; ++id) {
    values[id] = id == 0 ? kernel.threads : kernel.constants[id - 1];
    entries[id] = {id, id * uint32_t{sizeof(int32_t)}, sizeof(int32_t)};
  }
  const VkSpecializationInfo constants{kConstants, entries, sizeof(values), values};
  VkComputePipelineCreateInfo info{
      .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
      .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                .module = module,
                .pName = "main",
                .pSpecializationInfo = &constants},
      .layout = layout_};
  if (adapter_.full_subgroups && kernel.threads % traits_.subgroup_size == 0) {
    info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
  }
  VkPipeline compiled = VK_NULL_HANDLE;
  const VkResult result =
      api_->CreateComputePipelines(device_, VK_NULL_HANDLE, 1, &info, nullptr, &compiled);
  api_->DestroyShaderModule(device_, module, nullptr);
  check(result, step);
  return compiled;
}

Address Gpu::constant(std::span<const std::byte> table) {
  const std::lock_guard lock(mutex_);
  const auto [entry, is_new] =
      constants_.try_emplace(table.data(), *this, table.size(), Where::kWindow);
  if (is_new) std::ranges::copy(table, entry->second.mapped());
  return entry->second.address();
}

void Gpu::submit(const VkSubmitInfo& info) {
  const std::lock_guard lock(mutex_);
  check(api_->QueueSubmit(queue_, 1, &info, VK_NULL_HANDLE), "submitting work");
}

}  // namespace godwit::vulkan
