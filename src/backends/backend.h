#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "formats/random_weights.h"
#include "ops/program.h"

namespace godwit {

/// Memory from a back end, aligned to Arena::kAlignment and not cleared.
using Buffer = std::shared_ptr<std::byte>;

/// A matrix, and where it is to be packed.
struct Placement {
  StoredMatrix matrix;
  void* to = nullptr;
};

/// Bytes to move between two places, each in device memory or from allocate_pinned.
struct Transfer {
  void* to = nullptr;
  const void* from = nullptr;
  size_t bytes = 0;
};

/// A compiled program. It refers to its back end and to the memory that its ops name.
class Executable {
 public:
  virtual ~Executable() = default;

  /// Queues one pass over the program.
  virtual void run() = 0;
};

/// A device with one queue: packing, copies and programs take effect in the order of the calls.
class Backend {
 public:
  virtual ~Backend() = default;

  /// Such as "NVIDIA H100 80GB HBM3" or "CPU (AVX2, 8 threads)".
  virtual std::string name() const = 0;
  /// Whether device memory is host memory.
  virtual bool is_host() const = 0;
  /// How much more can be allocated now.
  virtual size_t free_bytes() const = 0;
  /// What opening it took from the device, such as the driver's context, as far as that is known.
  virtual size_t overhead_bytes() const { return 0; }
  /// The most that one call may allocate, pinned or not.
  virtual size_t largest_allocation() const { return SIZE_MAX; }
  virtual Numerics numerics(Precision precision) const = 0;

  virtual Buffer allocate(size_t bytes) = 0;
  /// Host memory that the device can read.
  virtual Buffer allocate_pinned(size_t bytes) { return allocate(bytes); }
  /// Where kernels find memory from allocate_pinned.
  virtual const void* address_of(const void* pinned) const { return pinned; }
  /// `from` may be reused on return, unless it is pinned.
  virtual void upload(void* to, const void* from, size_t bytes) = 0;
  /// Waits for everything queued so far.
  virtual void download(void* to, const void* from, size_t bytes) = 0;
  /// Makes many copies that do not overlap, at far less cost than a call for each, and waits.
  virtual void copy_all(std::span<const Transfer> transfers) {
    for (const auto& [to, from, bytes] : transfers) download(to, from, bytes);
  }
  /// The same outside the queue, where a device can copy and compute at once: the copies follow
  /// what was queued before the last join_copies(), and are over by the next one.
  virtual void copy_aside(std::span<const Transfer> transfers) { copy_all(transfers); }
  /// Makes the queue and the copies aside wait for each other. The host does not wait.
  virtual void join_copies() {}

  /// Whether drawn tokens can reach the next step on the device, so that it never waits for the
  /// host. The next two functions need that.
  virtual bool relays_tokens() const { return false; }
  /// Queues copies of `count` tokens to `pinned`, and into as many `rows` unless that is null. A
  /// row gets 0 in place of Sample::kBadLogits.
  virtual void relay_tokens(const int32_t* /*drawn*/, int /*count*/, int32_t* /*pinned*/,
                            Row* /*rows*/) {}
  /// Waits for those copies, and not for what was queued after them.
  virtual void await_relay() {}

  /// Packing loses nothing, so one copy of the weights serves both precisions.
  virtual size_t packed_bytes(const MatrixShape& shape) const = 0;
  virtual void pack(const StoredMatrix& matrix, void* to) = 0;
  /// Packs many matrices, which a device with memory of its own fetches together, read by `pool`.
  virtual void pack_all(std::span<const Placement> placements, ThreadPool& /*pool*/) {
    for (const auto& [matrix, to] : placements) pack(matrix, to);
  }
  /// Packs random_matrix(shape, random).
  virtual void pack_random(const MatrixShape& shape, RandomWeights random, void* to) = 0;
  /// Does what godwit::fill_random does, in memory from allocate_pinned.
  virtual void fill_random(const MatrixShape& shape, RandomWeights random, std::byte* pinned) = 0;

  /// Touches no memory that the ops name. Throws, by name, for an op that cannot run here. The
  /// result never shrinks when a program of the same phase gets more rows, runs or outputs.
  virtual size_t workspace_bytes(std::span<const Op> ops) const = 0;
  /// `workspace` needs no initial contents, and executables may share it.
  virtual std::unique_ptr<Executable> compile(std::span<const Op> ops, void* workspace) = 0;
};

}  // namespace godwit
