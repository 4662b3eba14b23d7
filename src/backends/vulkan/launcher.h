#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

#include "backends/vulkan/shaders/args/common.h"
#include "core/arena.h"
#include "ops/row_table.h"

namespace godwit::vulkan {

/// Throws an Error that says what the Vulkan kernels need.
void need(bool condition, const char* requirement);

/// What every supported device gives one workgroup.
inline constexpr int kMaxThreads = 256;
inline constexpr size_t kSharedBytes = size_t{32} << 10;

/// Of the 128 bytes of push constants that every device has. The rest say where a dispatch starts.
inline constexpr size_t kMaxArgumentBytes = 120;

struct Traits {
  int subgroup_size = 0;
  size_t shared_bytes = 0;            ///< that a workgroup may have
  bool integer_dot = false;           ///< packed 8-bit dot products
  bool cooperative_matrices = false;  ///< square ones in f16, with f32 sums
  int matrix_side = 0;                ///< theirs: 16 or 8

  /// In a workgroup that has a subgroup for each matrix across `width`.
  int threads_across(int width) const { return width / matrix_side * subgroup_size; }
};

/// A shader and its specialisation constants. Each distinct one is a pipeline to compile.
struct Kernel {
  std::string_view shader;              ///< the stem of its file in shaders/
  int threads = 0;                      ///< constant 0: a multiple of 64, or of the subgroup size
  std::array<int32_t, 14> constants{};  ///< 1 to 14

  auto operator<=>(const Kernel&) const = default;
};

/// Whether a dispatch waits for those before it. One that starts an op always does.
enum class Order : uint8_t { kAfter, kAlongside };

/// Records kernels and hands out their workspace. The code that records an op first runs with a
/// launcher that records nothing, which is the query for its workspace.
class Launcher {
 public:
  Launcher(const Traits& traits, Arena workspace) : traits_(traits), workspace_(workspace) {}
  virtual ~Launcher() = default;

  const Traits& traits() const { return traits_; }

  /// Device memory until the op ends.
  Arena& workspace() { return workspace_; }

  /// Runs workgroups numbered from 0, any number of them. They may be cut into several dispatches.
  template <class Args>
  void dispatch(const Kernel& kernel, int64_t groups, const Args& args,
                Order order = Order::kAfter) {
    static_assert(sizeof(Args) <= kMaxArgumentBytes, "pass stash(args)");
    record(kernel, groups, std::as_bytes(std::span(&args, 1)), order);
  }

  /// A copy in device memory until the op ends, for arguments too large to push.
  template <class T>
  Address stash(const T& value) {
    static_assert(sizeof(T) % sizeof(uint32_t) == 0);
    return store(std::as_bytes(std::span(&value, 1)));
  }

  /// Read-only data of static lifetime, such as a codebook, which the device keeps a copy of.
  virtual Address constant(std::span<const std::byte> table) = 0;

  using Question = std::function<void(Launcher&)>;
  using Answer = std::function<void(ThreadPool&)>;

  // Only a program's launcher has these three.

  /// Host memory that the device can reach, for as long as the program lives.
  virtual std::byte* pinned(size_t bytes);
  /// Where shaders find host memory from pinned() or Backend::allocate_pinned.
  virtual Address address_of(const void* pinned) const;
  /// Runs `answer` on the host, after the kernels that `question` queues and before those that
  /// follow. The question is put ahead of the whole program, so that the host answers while the
  /// ops before this one run. It must read nothing that they write, and has no workspace.
  virtual void ask_host(const Question& question, const Answer& answer);

 protected:
  virtual void record(const Kernel& kernel, int64_t groups, std::span<const std::byte> args,
                      Order order) = 0;
  virtual Address store(std::span<const std::byte> bytes) = 0;

 private:
  Traits traits_;
  Arena workspace_;
};

inline Matrix mirror(const Tensor& tensor) {
  return {tensor.data, static_cast<int>(tensor.type), tensor.cols};
}

inline Table mirror(const RowTable& table) {
  return {table.rows, table.runs, table.pages, table.pages_per_slot, table.row_count};
}

/// Specialised for Op, for each of its alternatives and for the ops that stand outside programs.
template <class Args>
void queue_op(const Args& op, Launcher& launcher);

}  // namespace godwit::vulkan
