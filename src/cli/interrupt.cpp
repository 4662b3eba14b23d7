#include "cli/interrupt.h"

#include <atomic>
#include <cstdlib>

namespace godwit::cli {
namespace {

std::atomic<bool> pending = false;

}  // namespace

InterruptGuard::InterruptGuard() {
  struct sigaction action{};
  action.sa_handler = [](int /*signal*/) { pending = true; };
  pending = false;
  sigaction(SIGINT, &action, &previous_);
}

InterruptGuard::~InterruptGuard() { sigaction(SIGINT, &previous_, nullptr); }

bool InterruptGuard::interrupted() const { return pending; }

bool InterruptGuard::take() { return pending.exchange(false); }

void InterruptGuard::pass_on() const {
  std::signal(SIGINT, SIG_DFL);
  std::raise(SIGINT);
  std::_Exit(128 + SIGINT);
}

}  // namespace godwit::cli
