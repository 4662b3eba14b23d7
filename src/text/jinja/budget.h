// A template is a program from an untrusted file, so its time and memory are metered. Every value
// allocates through `Metered`, which makes it hard to write a builtin that escapes the limits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace godwit::jinja {

/// How deep a template's syntax, and a value's lists and dicts, may nest.
inline constexpr int kMaxNesting = 200;

struct Limits {
  /// A step is about the work of evaluating one node of the template.
  int64_t steps = 0;
  /// The bytes that values may hold at one time.
  int64_t memory = 0;
};

/// Applies `limits` to this thread while it lives. It must outlive the values made meanwhile.
class Budget {
 public:
  explicit Budget(Limits limits);
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();
};

/// These throw once the budget is spent.
void spend_steps(size_t steps = 1);
void spend_on_scan(size_t bytes);
void reserve_memory(size_t bytes);

void release_memory(size_t bytes) noexcept;

template <class T>
struct Metered {
  using value_type = T;

  Metered() = default;
  template <class U>
  Metered(const Metered<U>& /*other*/) {}

  T* allocate(size_t count) {
    reserve_memory(count * sizeof(T));
    return std::allocator<T>().allocate(count);
  }
  void deallocate(T* data, size_t count) {
    release_memory(count * sizeof(T));
    std::allocator<T>().deallocate(data, count);
  }
  bool operator==(const Metered&) const = default;
};

template <class T>
using MeteredVector = std::vector<T, Metered<T>>;

/// Counts one level of recursion in `depth` while it lives, and throws beyond `limit`.
class Descent {
 public:
  Descent(int& depth, int limit);
  Descent(const Descent&) = delete;
  Descent& operator=(const Descent&) = delete;
  ~Descent() { --*depth_; }

 private:
  int* depth_;
};

}  // namespace godwit::jinja
