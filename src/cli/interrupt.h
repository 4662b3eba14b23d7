#pragma once

#include <csignal>

namespace godwit::cli {

/// While one lives, Ctrl-C is noted instead of ending the process, and breaks off a read.
class InterruptGuard {
 public:
  InterruptGuard();
  InterruptGuard(const InterruptGuard&) = delete;
  InterruptGuard& operator=(const InterruptGuard&) = delete;
  ~InterruptGuard();

  bool interrupted() const;
  /// Returns interrupted(), and forgets it.
  bool take();
  /// Ends the process as Ctrl-C would have, so that a script which runs it stops too.
  [[noreturn]] void pass_on() const;

 private:
  struct sigaction previous_{};
};

}  // namespace godwit::cli
