// What the readers behind open_checkpoint share.
#pragma once

#include <array>
#include <filesystem>
#include <functional>
#include <limits>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "formats/gguf.h"
#include "models/checkpoint.h"

namespace godwit {

inline constexpr int kMaxInt = std::numeric_limits<int>::max();

// The limits that a reader needs before it sizes anything. validate() holds the rest.
inline constexpr int kMaxLayers = 1024;
inline constexpr int kMaxHeadDim = 1024;
inline constexpr int kMaxNgramSize = 4;
inline constexpr int kMaxHeadsPerNgram = 64;

struct ArchitectureInfo {
  Architecture architecture;
  std::string_view model_type;  ///< transformers' name
  std::string_view gguf_name;
  bool hybrid = false;  ///< has gated delta layers, gated attention, and norms stored as gain - 1
  bool moe = false;
};

/// In the order of the enumeration.
inline constexpr auto kArchitectures = std::to_array<ArchitectureInfo>({
    {Architecture::kLlama, "llama", "llama"},
    {Architecture::kQwen3, "qwen3", "qwen3"},
    {Architecture::kQwen3_5, "qwen3_5", "qwen35", true},
    {Architecture::kQwen3_5Moe, "qwen3_5_moe", "qwen35moe", true, true},
    {Architecture::kQwen4Exp, "qwen4_exp", "qwen4exp", true, true},
    {Architecture::kQwen3Next, "qwen3_next", "qwen3next", true, true},
});

constexpr const ArchitectureInfo& info_of(Architecture architecture) {
  return kArchitectures[static_cast<size_t>(architecture)];
}

/// The architecture whose `spelling` is `name`. Otherwise the error lists those that exist.
const ArchitectureInfo& find_architecture(std::string_view ArchitectureInfo::* spelling,
                                          std::string_view name, std::string_view file);

/// `count` layers of which every `interval`-th is attention.
std::vector<TokenMixer> periodic_layers(int count, int interval);

/// Turns the budget that files give in tokens into blocks.
int budget_in_blocks(int budget, int block_tokens, std::string_view file);

/// YaRN extends the context even when a file still states the original length.
int64_t scaled_context(int stated, const RopeConfig& rope);

/// Throws, naming `file`, unless every size is within its limit and they fit together.
void validate(const ModelConfig& config, std::string_view file);

/// Both return a validated configuration.
ModelConfig config_from_json(const nlohmann::json& root, const std::string& file);
ModelConfig config_from_gguf(const Gguf& gguf);

/// `file` names the model in the error for a missing tensor.
const StoredTensor& find_tensor(const TensorMap& tensors, std::string_view name,
                                std::string_view file);

/// Cuts a tensor [count, parts * rows, cols] into each expert's `part`-th run of rows. Rows
/// may be padded to whole blocks.
std::vector<StoredMatrix> unstack_experts(const StoredTensor& tensor, int count, int64_t rows,
                                          int64_t cols, int part = 0, int parts = 1);

/// The half of a draft head's joined input projection, [rows, 2 * cols], that `name` asks for.
StoredMatrix half_of_projection(const StoredMatrix& joined, std::string_view name);

/// Qwen3-Next keeps a delta net's four input projections in two matrices. One has q, k, v and z for
/// each key head in turn, and the other b and a.
struct FusedInput {
  bool is_qkvz = false;
  int64_t fused_rows = 0;
  std::function<int64_t(int64_t)> source;  ///< of each row that is asked for
};

/// Where the matrix `name` lies, if it is one of those four.
std::optional<FusedInput> fused_input(const ModelConfig& config, std::string_view name);

/// Gives a GGUF that lacks its n-gram table the one in a file next to `path`, as ds4 publishes it.
void adopt_ngram_table(Gguf& gguf, const std::filesystem::path& path);

std::unique_ptr<Checkpoint> gguf_checkpoint(Gguf gguf);
std::unique_ptr<Checkpoint> safetensors_checkpoint(const std::filesystem::path& folder);

}  // namespace godwit
