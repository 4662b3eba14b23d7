#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "models/checkpoint.h"

namespace godwit {

/// The weight mixes that make_random_checkpoint knows, the default first.
std::vector<std::string_view> random_mix_names();

/// A model of any size whose matrices are drawn on the device as they are loaded. Their scales keep
/// activations near 1 and tokens distinct, so that routing stays spread over all experts.
std::unique_ptr<Checkpoint> make_random_checkpoint(ModelConfig config, std::string_view mix);

}  // namespace godwit
