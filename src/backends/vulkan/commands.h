#pragma once

#include "backends/vulkan/gpu.h"

namespace godwit::vulkan {

/// Makes later shaders and copies wait for earlier ones, and see what they wrote.
void record_barrier(const Api& api, VkCommandBuffer commands);
/// Lets the host see what earlier commands wrote, once it has waited for their submission.
void record_host_barrier(const Api& api, VkCommandBuffer commands);

/// A command buffer in a pool of its own, so that no lock is needed to record it.
class Commands {
 public:
  enum class Use : uint8_t { kOnce, kReplayed };

  explicit Commands(const Gpu& gpu);
  Commands(const Commands&) = delete;
  Commands& operator=(const Commands&) = delete;
  ~Commands();

  VkCommandBuffer handle() const { return handle_; }

  /// Forgets what it held, which must have run.
  void begin(Use use);
  void end();

 private:
  const Gpu& gpu_;
  VkCommandPool pool_ = VK_NULL_HANDLE;
  VkCommandBuffer handle_ = VK_NULL_HANDLE;
};

}  // namespace godwit::vulkan
