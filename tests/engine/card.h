// A stand-in for a GPU, which shows where kernels find their experts.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <set>

#include "engine/support.h"

namespace godwit {

/// The CPU, posing as a device with memory of its own. Kernels find pinned memory at another
/// address than the host does. New memory, and all that a copy is about to replace, is NaN.
class Card final : public WatchedBackend {
 public:
  struct Traffic {
    int64_t near = 0, far = 0;  ///< experts that kernels found on the device, and on the host
    int64_t copies_aside = 0;
    std::map<const void*, int> crossings;  ///< how often each pinned address was read or copied
  };

  Card() : WatchedBackend(DeviceKind::kCpu) { posing_as_gpu_with = size_t{8} << 30; }

  size_t device_bytes = 0, peak_device_bytes = 0, pinned_bytes = 0;
  Traffic traffic;
  int copies_before_failure = -1;  ///< calls that copy; if negative, none fails

  Buffer allocate(size_t bytes) override {
    const Buffer memory = WatchedBackend::allocate(bytes);
    std::memset(memory.get(), kPoison, bytes);
    on_device_[memory.get()] = bytes;
    peak_device_bytes = std::max(peak_device_bytes, device_bytes += bytes);
    return {memory.get(), [this, memory](std::byte* start) {
              device_bytes -= on_device_.extract(start).mapped();
            }};
  }

  /// Maps the same pages twice, side by side: for the host, and then for kernels to read.
  Buffer allocate_pinned(size_t wanted) override {
    EXPECT_LE(wanted, allocation_cap);
    const size_t bytes = round_up(wanted, getpagesize());
    const int file = memfd_create("pinned", 0);
    EXPECT_EQ(ftruncate(file, static_cast<off_t>(bytes)), 0);
    auto* host = static_cast<std::byte*>(
        mmap(nullptr, 2 * bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    EXPECT_EQ(mmap(host + bytes, bytes, PROT_READ, MAP_SHARED | MAP_FIXED, file, 0), host + bytes);
    close(file);
    std::memset(host, kPoison, bytes);
    pinned_[host] = seen_by_kernels_[host + bytes] = bytes;
    pinned_bytes += bytes;
    return {host, [this, bytes](std::byte* start) {
              pinned_.erase(start);
              seen_by_kernels_.erase(start + bytes);
              pinned_bytes -= bytes;
              munmap(start, 2 * bytes);
            }};
  }

  const void* address_of(const void* pinned) const override {
    const size_t block_bytes = holder(pinned_, pinned);
    EXPECT_GT(block_bytes, 0);
    return static_cast<const std::byte*>(pinned) + block_bytes;
  }

  void copy_all(std::span<const Transfer> transfers) override {
    if (transfers.empty()) return;
    begin_copies(transfers);
    WatchedBackend::copy_all(transfers);
  }

  /// These end as late as they may, and must not touch what kernels beside them have read.
  void copy_aside(std::span<const Transfer> transfers) override {
    for (const Transfer& transfer : transfers) EXPECT_FALSE(read_since_join_.contains(transfer.to));
    traffic.copies_aside += std::ssize(transfers);
    begin_copies(transfers);
    aside_.insert(aside_.end(), transfers.begin(), transfers.end());
  }

  void join_copies() override {
    WatchedBackend::copy_all(std::exchange(aside_, {}));
    read_since_join_.clear();
  }

  std::unique_ptr<Executable> compile(std::span<const Op> ops, void* workspace) override {
    auto watched = std::make_unique<Watched>(*this);
    for (const Op& op : ops) {
      watched->ops.emplace_back(op, WatchedBackend::compile({&op, 1}, workspace));
    }
    return watched;
  }

 private:
  static constexpr int kPoison = 0xFF;
  using Blocks = std::map<const std::byte*, size_t>;

  struct Watched final : Executable {
    explicit Watched(Card& owner) : card(owner) {}

    void run() override {
      for (const auto& [op, executable] : ops) {
        if (const auto* experts = std::get_if<Experts>(&op)) card.follow(*experts);
        executable->run();
      }
    }

    Card& card;
    std::vector<std::pair<Op, std::unique_ptr<Executable>>> ops;
  };

  /// The size of the block that holds all of a range, or 0.
  static size_t holder(const Blocks& blocks, const void* address, size_t bytes = 1) {
    const auto* start = static_cast<const std::byte*>(address);
    auto block = blocks.upper_bound(start);
    if (block == blocks.begin()) return 0;
    --block;
    return start + bytes <= block->first + block->second ? block->second : 0;
  }

  void begin_copies(std::span<const Transfer> transfers) {
    std::map<std::byte*, size_t> written;
    for (const auto& [to, from, bytes] : transfers) {
      EXPECT_TRUE(holder(on_device_, to, bytes) || holder(pinned_, to, bytes));
      EXPECT_TRUE(holder(on_device_, from, bytes) || holder(pinned_, from, bytes));
      EXPECT_TRUE(written.emplace(static_cast<std::byte*>(to), bytes).second);
      std::memset(to, kPoison, bytes);
      if (holder(pinned_, from)) ++traffic.crossings[address_of(from)];
    }
    for (const std::byte* end = nullptr; const auto& [start, bytes] : written) {
      EXPECT_GE(start, std::exchange(end, start + bytes)) << "copies overlap";
    }
    require(copies_before_failure-- != 0, "the copy failed");
  }

  void follow(const Experts& op) {
    const int32_t* ids = op.ids.row<int32_t>(0);
    for (const int32_t id : std::set(ids, ids + op.ids.rows * op.ids.cols)) {
      ++(holder(on_device_, op.routed.gate.table[id]) ? traffic.near : traffic.far);
      for (const ExpertWeights& stack : {op.routed.gate, op.routed.up, op.routed.down}) {
        read_since_join_.insert(stack.table[id]);
        if (holder(on_device_, stack.table[id], packed_bytes(stack))) continue;
        EXPECT_TRUE(holder(seen_by_kernels_, stack.table[id], packed_bytes(stack)));
        ++traffic.crossings[stack.table[id]];
      }
    }
  }

  Blocks on_device_, pinned_, seen_by_kernels_;
  std::vector<Transfer> aside_;
  std::set<const void*> read_since_join_;
};

}  // namespace godwit
