#pragma once

#include "engine/request.h"

namespace godwit {

class Batcher;

/// Serves one request to its end on the calling thread. Throws if it is refused or fails.
Generation generate(Batcher& batcher, TokenRequest request);

}  // namespace godwit
