#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "backends/vulkan/adapter.h"
#include "backends/vulkan/allocation.h"
#include "backends/vulkan/vulkan_backend.h"

namespace godwit::vulkan {

/// A caller's own device, which has the features that adapter.cpp requires.
struct Handles {
  VkInstance instance = VK_NULL_HANDLE;
  VkPhysicalDevice physical_device = VK_NULL_HANDLE;
  VkDevice device = VK_NULL_HANDLE;
  PFN_vkGetInstanceProcAddr find = nullptr;  ///< by default, the system loader's
  bool integer_dot = false;                  ///< whether the caller enabled it
  bool cooperative_matrices = false;
};

/// A logical device, with its pipelines and constant tables. Threads may share it.
class Gpu {
 public:
  /// Every pipeline takes this many bytes of push constants and no descriptors. The last word is
  /// the number of a dispatch's first workgroup.
  static constexpr uint32_t kPushBytes = 128;

  /// These throw, saying why, if the device cannot be used.
  static std::shared_ptr<Gpu> open(const Options& options = {});
  static std::shared_ptr<Gpu> adopt(const Handles& handles);

  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  const Api& api() const { return *api_; }
  const Adapter& adapter() const { return adapter_; }
  VkDevice device() const { return device_; }
  /// What the device has, was opened with, and this build has shaders for.
  const Traits& traits() const { return traits_; }
  /// Such as "AMD Radeon RX 7900 XTX (Vulkan)".
  std::string name() const { return adapter_.name + " (Vulkan)"; }

  size_t free_bytes() const;
  /// How far free_bytes() fell when the device was opened here.
  size_t overhead_bytes() const { return overhead_bytes_; }
  size_t largest_allocation() const { return adapter_.largest_allocation - Allocation::kSlack; }

  VkPipelineLayout layout() const { return layout_; }
  /// Compiles it on first use.
  VkPipeline pipeline(const Kernel& kernel);
  /// Compiles those that are new, side by side. A driver may take half a second over each.
  void prepare(const std::set<Kernel>& kernels);
  /// See Launcher::constant.
  Address constant(std::span<const std::byte> table);

  /// Only for a device that was opened here.
  void submit(const VkSubmitInfo& info);

 private:
  friend class Allocation;

  Gpu(std::unique_ptr<Api> api, Adapter adapter, bool integer_dot, bool cooperative_matrices);

  void create_layout();
  VkPipeline compile(const Kernel& kernel) const;

  std::unique_ptr<Api> api_;
  Adapter adapter_;
  Traits traits_;
  VkDevice device_ = VK_NULL_HANDLE;
  VkQueue queue_ = VK_NULL_HANDLE;  ///< null if the device is borrowed
  VkPipelineLayout layout_ = VK_NULL_HANDLE;
  std::atomic<size_t> allocated_ = 0;  ///< from the main heap
  size_t overhead_bytes_ = 0;

  std::mutex mutex_;
  std::map<Kernel, VkPipeline> pipelines_;
  std::map<const std::byte*, Allocation> constants_;
};

}  // namespace godwit::vulkan
