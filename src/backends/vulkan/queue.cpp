#include "backends/vulkan/queue.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <utility>

#include "core/error.h"

namespace godwit::vulkan {
namespace {

// The host fills one batch while the device drains the others.
constexpr int kBatches = 3;
constexpr size_t kStagingBytes = size_t{8} << 20;
constexpr size_t kStagingAlignment = 16;
constexpr size_t kMostWrittenBytes = size_t{64} << 20;  // keeps a batch well short of a watchdog

// Waking a thread costs a decoding step about 50 us, so the host first polls. It does not where the
// device shares the processor's power or its cores.
constexpr std::chrono::milliseconds kPollTime{20};

}  // namespace

Queue::Batch::Batch(Gpu& gpu) : commands(gpu), staging(gpu, kStagingBytes, Where::kHost) {}

Queue::Queue(std::shared_ptr<Gpu> gpu) : gpu_(std::move(gpu)) {
  for (int i = 0; i < kBatches; ++i) batches_.emplace_back(*gpu_);
  const VkSemaphoreTypeCreateInfo kind{.sType = VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO,
                                       .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE};
  const VkSemaphoreCreateInfo info{VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, &kind};
  check(gpu_->api().CreateSemaphore(gpu_->device(), &info, nullptr, &timeline_),
        "creating a semaphore");
}

Queue::~Queue() {
  settle();
  gpu_->api().DestroySemaphore(gpu_->device(), timeline_, nullptr);
}

Buffer Queue::allocate(size_t bytes, Where where) {
  auto allocation = std::make_unique<Allocation>(*gpu_, std::max<size_t>(bytes, 1), where);
  std::byte* const start = where == Where::kDevice ? allocation->address() : allocation->mapped();
  const std::lock_guard lock(mutex_);
  // The host's addresses and the device's share this map, and nothing promises that they differ.
  const auto after = allocations_.lower_bound(start + allocation->bytes());
  if (after != allocations_.begin()) {
    const auto& [other, held] = *std::prev(after);
    require(other + held->bytes() <= start, "Vulkan: the device's addresses overlap the host's");
  }
  allocations_.emplace(start, std::move(allocation));
  return {start, [queue = shared_from_this()](std::byte* freed) {
            const std::lock_guard freeing(queue->mutex_);
            queue->settle();
            queue->allocations_.erase(freed);
          }};
}

Queue::Place Queue::find(const void* pointer, size_t bytes) const {
  const auto* byte = static_cast<const std::byte*>(pointer);
  if (const auto after = allocations_.upper_bound(byte); after != allocations_.begin()) {
    const auto& [start, allocation] = *std::prev(after);
    const size_t offset = byte - start;
    if (offset + bytes <= allocation->bytes()) return {allocation.get(), offset};
  }
  fail("Vulkan: {} bytes at {} lie in no one buffer", bytes, pointer);
}

Address Queue::address_of(const void* pointer) const {
  const std::lock_guard lock(mutex_);
  const Place place = find(pointer, 0);
  return place.allocation->address() + place.offset;
}

void Queue::upload(void* to, const void* from, size_t bytes) {
  const std::lock_guard lock(mutex_);
  for (size_t done = 0, piece = 0; done < bytes; done += piece) {
    piece = bytes - done;
    const Place target = find(static_cast<std::byte*>(to) + done, piece);
    const Place staged = stage(piece);
    std::memcpy(staged.allocation->mapped() + staged.offset,
                static_cast<const std::byte*>(from) + done, piece);
    record_barrier(gpu_->api(), open_batch().commands.handle());
    record_copy(target, staged, piece);
  }
}

void Queue::download(void* to, const void* from, size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (bytes == 0) wait();
  for (size_t done = 0, piece = 0; done < bytes; done += piece) {
    piece = bytes - done;
    const Place source = find(static_cast<const std::byte*>(from) + done, piece);
    const Place staged = stage(piece);
    record_barrier(gpu_->api(), open_batch().commands.handle());
    record_copy(staged, source, piece);
    wait();
    std::memcpy(static_cast<std::byte*>(to) + done, staged.allocation->mapped() + staged.offset,
                piece);
  }
}

void Queue::copy_all(std::span<const Transfer> transfers) {
  const std::lock_guard lock(mutex_);
  record_barrier(gpu_->api(), open_batch().commands.handle());
  for (const auto& [to, from, bytes] : transfers) {
    if (bytes > 0) record_copy(find(to, bytes), find(from, bytes), bytes);
  }
  wait();
}

void Queue::record(size_t bytes, const std::function<void(VkCommandBuffer)>& shaders) {
  const std::lock_guard lock(mutex_);
  Batch& batch = open_batch();
  shaders(batch.commands.handle());
  batch.written += bytes;
  if (batch.written >= kMostWrittenBytes) flush();
}

Queue::Ticket Queue::submit(const Commands& commands) {
  const std::lock_guard lock(mutex_);
  flush(commands.handle());
  return submitted_;
}

void Queue::wait_for(Ticket ticket) const {
  const std::lock_guard lock(mutex_);
  await(ticket);
}

void Queue::wait() {
  const std::lock_guard lock(mutex_);
  if (!is_open_ && finished_ == submitted_) return;
  record_host_barrier(gpu_->api(), open_batch().commands.handle());
  flush();
  await(submitted_);
  finished_ = submitted_;
}

void Queue::settle() noexcept {
  try {
    wait();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

Queue::Batch& Queue::open_batch() {
  if (!is_open_) {
    current_ = (current_ + 1) % batches_.size();
    Batch& batch = batches_[current_];
    await(batch.ticket);
    batch.commands.begin(Commands::Use::kOnce);
    batch.staged = batch.written = 0;
    is_open_ = true;
  }
  return batches_[current_];
}

Queue::Place Queue::stage(size_t& bytes) {
  if (open_batch().staged == kStagingBytes) flush();
  Batch& batch = open_batch();
  bytes = std::min(bytes, kStagingBytes - batch.staged);
  const Place place{&batch.staging, batch.staged};
  batch.staged += round_up(bytes, kStagingAlignment);
  return place;
}

void Queue::record_copy(Place to, Place from, size_t bytes) {
  const VkBufferCopy region{from.allocation->offset() + from.offset,
                            to.allocation->offset() + to.offset, bytes};
  gpu_->api().CmdCopyBuffer(open_batch().commands.handle(), from.allocation->buffer(),
                            to.allocation->buffer(), 1, &region);
}

void Queue::flush(VkCommandBuffer then) {
  VkCommandBuffer buffers[2];
  uint32_t count = 0;
  Batch* const batch = std::exchange(is_open_, false) ? &batches_[current_] : nullptr;
  if (batch) {
    batch->commands.end();
    buffers[count++] = batch->commands.handle();
  }
  if (then) buffers[count++] = then;

  const Ticket ticket = submitted_ + 1;
  const VkTimelineSemaphoreSubmitInfo signal{
      .sType = VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO,
      .signalSemaphoreValueCount = 1,
      .pSignalSemaphoreValues = &ticket};
  gpu_->submit({.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                .pNext = &signal,
                .commandBufferCount = count,
                .pCommandBuffers = buffers,
                .signalSemaphoreCount = 1,
                .pSignalSemaphores = &timeline_});
  submitted_ = ticket;
  if (batch) batch->ticket = ticket;
}

void Queue::await(Ticket ticket) const {
  if (ticket <= finished_) return;
  const VkSemaphoreWaitInfo info{.sType = VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO,
                                 .semaphoreCount = 1,
                                 .pSemaphores = &timeline_,
                                 .pValues = &ticket};
  const auto wait_for = [&](uint64_t nanoseconds) {
    return gpu_->api().WaitSemaphores(gpu_->device(), &info, nanoseconds);
  };
  VkResult result = VK_TIMEOUT;
  if (gpu_->adapter().type == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU) {
    const auto end = std::chrono::steady_clock::now() + kPollTime;
    while (result == VK_TIMEOUT && std::chrono::steady_clock::now() < end) result = wait_for(0);
  }
  check(result == VK_TIMEOUT ? wait_for(UINT64_MAX) : result, "running kernels");
}

}  // namespace godwit::vulkan
