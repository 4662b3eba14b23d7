// Hugging Face's safetensors format: the length of a JSON header, the header, then raw tensors.
#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "formats/stored_tensor.h"

namespace godwit {

inline constexpr uint64_t kMaxSafetensorsHeaderBytes = 100'000'000;

/// Parses one file that is already in memory.
TensorMap parse_safetensors(const FileBytes& file);

/// Maps a folder's model.safetensors, or else the shards that model.safetensors.index.json names.
/// Reads headers only.
TensorMap open_safetensors(const std::filesystem::path& folder);

/// Writes a file of one F32 tensor [rows, cols], taking rows as they come. `path` keeps what it
/// held until finish() succeeds.
class SafetensorsWriter {
 public:
  SafetensorsWriter(std::filesystem::path path, std::string tensor_name, int64_t cols);
  SafetensorsWriter(const SafetensorsWriter&) = delete;
  SafetensorsWriter& operator=(const SafetensorsWriter&) = delete;
  ~SafetensorsWriter();

  /// `rows` holds a whole number of rows.
  void append(std::span<const float> rows);

  void finish();

 private:
  std::string header(int64_t rows) const;
  void check(bool succeeded) const;

  std::filesystem::path path_, partial_path_;
  std::string tensor_name_;
  int64_t cols_;
  int64_t rows_ = 0;
  std::unique_ptr<FILE, int (*)(FILE*)> file_{nullptr, fclose};
};

}  // namespace godwit
