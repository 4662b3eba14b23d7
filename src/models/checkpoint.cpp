#include "models/checkpoint.h"

#include <system_error>

#include "core/error.h"
#include "models/readers.h"

namespace godwit {

std::unique_ptr<Checkpoint> open_checkpoint(const std::filesystem::path& path) {
  std::error_code unreadable;  // reported when the file is opened
  if (std::filesystem::is_directory(path, unreadable)) return safetensors_checkpoint(path);
  require(path.extension() != ".safetensors" && path.extension() != ".json",
          "{}: a checkpoint is named by its folder, not by one of its files", path.string());
  return gguf_checkpoint(Gguf::open(path));
}

const StoredTensor& find_tensor(const TensorMap& tensors, std::string_view name,
                                std::string_view file) {
  const auto found = tensors.find(name);
  require(found != tensors.end(), "{}: tensor {} is missing", file, name);
  return found->second;
}

std::vector<StoredMatrix> unstack_experts(const StoredTensor& tensor, int count, int64_t rows,
                                          int64_t cols, int part, int parts) {
  const StoredMatrix stack = tensor.matrix({count, parts * rows, cols});
  std::vector<StoredMatrix> experts;
  experts.reserve(count);
  for (int64_t expert = 0; expert < count; ++expert) {
    experts.push_back(stack.slice((expert * parts + part) * rows, rows));
  }
  return experts;
}

}  // namespace godwit
