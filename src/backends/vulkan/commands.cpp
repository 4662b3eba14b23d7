#include "backends/vulkan/commands.h"

namespace godwit::vulkan {

void record_barrier(const Api& api, VkCommandBuffer commands) {
  constexpr VkPipelineStageFlags kStages =
      VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
  constexpr VkAccessFlags kWrites = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
  const VkMemoryBarrier barrier{
      .sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
      .srcAccessMask = kWrites,
      .dstAccessMask = kWrites | VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT};
  api.CmdPipelineBarrier(commands, kStages, kStages, 0, 1, &barrier, 0, nullptr, 0, nullptr);
}

void record_host_barrier(const Api& api, VkCommandBuffer commands) {
  const VkMemoryBarrier barrier{.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                                .srcAccessMask = VK_ACCESS_MEMORY_WRITE_BIT,
                                .dstAccessMask = VK_ACCESS_HOST_READ_BIT};
  api.CmdPipelineBarrier(commands, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT, VK_PIPELINE_STAGE_HOST_BIT,
                         0, 1, &barrier, 0, nullptr, 0, nullptr);
}

Commands::Commands(const Gpu& gpu) : gpu_(gpu) {
  const VkCommandPoolCreateInfo pool{.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                     .queueFamilyIndex = gpu.adapter().queue_family};
  check(gpu.api().CreateCommandPool(gpu.device(), &pool, nullptr, &pool_),
        "creating a command pool");
}

Commands::~Commands() { gpu_.api().DestroyCommandPool(gpu_.device(), pool_, nullptr); }

void Commands::begin(Use use) {
  const Api& vk = gpu_.api();
  const VkCommandBufferAllocateInfo request{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                            .commandPool = pool_,
                                            .level = VK_COMMAND_BUFFER_LEVEL_PRIMARY,
                                            .commandBufferCount = 1};
  check(handle_ ? vk.ResetCommandPool(gpu_.device(), pool_, 0)
                : vk.AllocateCommandBuffers(gpu_.device(), &request, &handle_),
        "preparing a command buffer");
  const VkCommandBufferBeginInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                      .flags = use == Use::kOnce
                                                   ? VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT
                                                   : VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT};
  check(vk.BeginCommandBuffer(handle_, &info), "starting a command buffer");
}

void Commands::end() { check(gpu_.api().EndCommandBuffer(handle_), "recording a command buffer"); }

}  // namespace godwit::vulkan
