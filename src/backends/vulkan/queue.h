#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "backends/backend.h"
#include "backends/vulkan/commands.h"

namespace godwit::vulkan {

/// Memory, and the order in which copies and command buffers take effect: that of the calls.
/// Copies gather in a batch, which is submitted with the next command buffer or wait.
class Queue : public std::enable_shared_from_this<Queue> {
 public:
  /// Counts submissions.
  using Ticket = uint64_t;

  /// It must be held by a shared_ptr, which its buffers share.
  explicit Queue(std::shared_ptr<Gpu> gpu);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue();

  Gpu& gpu() const { return *gpu_; }

  /// Points at the device's address for Where::kDevice, and otherwise at the host's. Freeing it
  /// waits for the queue.
  Buffer allocate(size_t bytes, Where where = Where::kDevice);
  /// Where shaders find any byte of a buffer.
  Address address_of(const void* pointer) const;

  /// As in Backend.
  void upload(void* to, const void* from, size_t bytes);
  void download(void* to, const void* from, size_t bytes);
  void copy_all(std::span<const Transfer> transfers);
  /// Adds shaders that write about `bytes` to the batch. They must start with a barrier.
  void record(size_t bytes, const std::function<void(VkCommandBuffer)>& shaders);

  /// `commands` must live until a later wait.
  Ticket submit(const Commands& commands);
  /// Waits for one submission and those before it.
  void wait_for(Ticket ticket) const;
  /// Afterwards the host sees what the device wrote.
  void wait();
  /// A wait for destructors. A lost device runs nothing more, and the next call reports it.
  void settle() noexcept;

 private:
  struct Batch {
    explicit Batch(Gpu& gpu);

    Commands commands;
    Allocation staging;
    size_t staged = 0;
    size_t written = 0;  ///< by its shaders
    Ticket ticket = 0;   ///< of its last submission
  };
  struct Place {
    const Allocation* allocation;
    size_t offset;
  };

  Place find(const void* pointer, size_t bytes) const;
  Batch& open_batch();
  /// Room for some of `bytes`, which is lowered to what fits, in the open batch.
  Place stage(size_t& bytes);
  void record_copy(Place to, Place from, size_t bytes);
  void flush(VkCommandBuffer then = VK_NULL_HANDLE);
  void await(Ticket ticket) const;

  std::shared_ptr<Gpu> gpu_;
  mutable std::recursive_mutex mutex_;  // buffers are freed from any thread
  std::map<const std::byte*, std::unique_ptr<Allocation>> allocations_;
  std::deque<Batch> batches_;
  size_t current_ = 0;
  bool is_open_ = false;
  VkSemaphore timeline_ = VK_NULL_HANDLE;
  Ticket submitted_ = 0, finished_ = 0;
};

}  // namespace godwit::vulkan
