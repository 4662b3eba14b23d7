#include "engine/generate.h"

#include <thread>
#include <utility>

#include "core/error.h"
#include "engine/batcher.h"

namespace godwit {

Generation generate(Batcher& batcher, TokenRequest request) {
  std::optional<Generation> result;
  request.on_finish = [&](const Generation& generation) { result = generation; };
  batcher.add(batcher.make_job(std::move(request)));
  while (!result) {
    if (batcher.step() == Batcher::Pace::kWaiting) std::this_thread::sleep_for(Batcher::kPollTime);
  }
  require(result->finish != Finish::kFailed, "{}", result->error);
  return *result;
}

}  // namespace godwit
