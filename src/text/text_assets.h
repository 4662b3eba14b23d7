#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace godwit {

/// The sampling settings that a model ships with.
struct SamplingDefaults {
  /// Zero when the model asks for greedy decoding (`do_sample: false`).
  std::optional<float> temperature;
  std::optional<int32_t> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  std::optional<float> presence_penalty;
  std::optional<float> frequency_penalty;
};

/// Everything that a model's files say about its text.
struct TextAssets {
  Tokenizer tokenizer;
  std::optional<ChatTemplate> chat_template;
  /// The tokens that end a reply, in increasing order.
  std::vector<int32_t> stop_ids;
  SamplingDefaults sampling;
};

/// Reads a checkpoint folder, a GGUF file or any part of a split one. Throws if it has no
/// tokenizer, or one that is not supported.
TextAssets load_text_assets(const std::filesystem::path& path);

}  // namespace godwit
