#include "formats/safetensors.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <nlohmann/json.hpp>
#include <system_error>
#include <utility>

#include "core/error.h"
#include "core/json.h"

namespace godwit {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr size_t kLengthBytes = sizeof(uint64_t);

std::vector<uint64_t> unsigned_array(const json& entry, const char* key, std::string_view origin) {
  const auto array = entry.find(key);
  require(array != entry.end() && array->is_array(), "{}: {} is missing or not an array", origin,
          key);
  std::vector<uint64_t> values;
  for (const json& value : *array) {
    require(value.is_number_unsigned(), "{}: {} must hold integers from 0 up", origin, key);
    values.push_back(value.get<uint64_t>());
  }
  return values;
}

StoredTensor parse_entry(const json& entry, std::span<const std::byte> data, std::string origin) {
  const auto dtype = entry.find("dtype");
  require(dtype != entry.end() && dtype->is_string(), "{}: dtype is missing or not a string",
          origin);
  const std::vector<uint64_t> range = unsigned_array(entry, "data_offsets", origin);
  require(range.size() == 2 && range[0] <= range[1], "{}: data_offsets is not a range", origin);

  StoredTensor tensor{.type_name = dtype->get<std::string>(), .origin = std::move(origin)};
  tensor.shape = checked_dimensions(unsigned_array(entry, "shape", tensor.origin), tensor.origin);
  tensor.bytes = tensor_bytes(data, range[0], range[1] - range[0], tensor.origin);
  if (const auto type = find_weight_type(tensor.type_name); type && block_weights(*type) == 1) {
    tensor.type = type;
  }
  if (tensor.type || tensor.type_name == "I64") {
    const int64_t size = tensor.elements() * (tensor.type ? stored_bytes(*tensor.type, 1) : 8);
    require(size == std::ssize(tensor.bytes), "{}: {} of shape {} takes {} bytes, found {}",
            tensor.origin, tensor.type_name, to_string(tensor.shape), size, tensor.bytes.size());
  }
  return tensor;
}

/// Judges the spelling alone: in the hub's cache every shard is a link to a file elsewhere.
bool stays_inside(const fs::path& relative) {
  return !relative.empty() && relative.is_relative() &&
         std::find(relative.begin(), relative.end(), "..") == relative.end();
}

TensorMap open_shards(const fs::path& index_path) {
  const std::string index_name = index_path.string();
  const json index = read_json_file(index_path);
  const auto weight_map = index.find("weight_map");
  require(weight_map != index.end() && weight_map->is_object(),
          "{}: weight_map is missing or not an object", index_name);

  std::map<std::string, TensorMap> shards;
  TensorMap tensors;
  for (const auto& [name, value] : weight_map->get_ref<const json::object_t&>()) {
    require(value.is_string(), "{}: {}: the shard's name is not a string", index_name, name);
    const auto& shard_name = value.get_ref<const std::string&>();
    const fs::path path = index_path.parent_path() / shard_name;
    const auto [shard, is_new] = shards.try_emplace(shard_name);
    if (is_new) {
      require(stays_inside(shard_name) && shard_name.find('\0') == std::string::npos,
              "{}: the shard path \"{}\" leaves the model's folder", index_name, shard_name);
      shard->second = parse_safetensors(map_file(path));
    }
    auto tensor = shard->second.extract(name);
    require(!tensor.empty(), "{}: tensor {} is missing, though the index puts it here",
            path.string(), name);
    tensors.insert(std::move(tensor));
  }
  return tensors;
}

}  // namespace

TensorMap parse_safetensors(const FileBytes& file) {
  reject_placeholder(file.text(), file.name);
  require(file.bytes.size() >= kLengthBytes, "{}: the file is cut short: it ends at byte {}",
          file.name, file.bytes.size());
  uint64_t length = 0;
  memcpy(&length, file.bytes.data(), kLengthBytes);
  require(length <= kMaxSafetensorsHeaderBytes,
          "{}: not a safetensors file: it claims a header of {} bytes, over the limit of {}",
          file.name, length, kMaxSafetensorsHeaderBytes);
  require(length <= file.bytes.size() - kLengthBytes,
          "{}: the file is cut short: it ends at byte {}, inside a header of {} bytes", file.name,
          file.bytes.size(), length);
  const json header = parse_json(file.text().substr(kLengthBytes, length), file.name);
  require(header.is_object(), "{}: the header is not a JSON object", file.name);
  require(header.size() <= kMaxTensors, "{}: {} tensors, over the limit of {}", file.name,
          header.size(), kMaxTensors);

  const auto data = file.bytes.subspan(kLengthBytes + length);
  TensorMap tensors;
  for (const auto& [name, entry] : header.get_ref<const json::object_t&>()) {
    if (name == "__metadata__") continue;
    StoredTensor& tensor = tensors[name] = parse_entry(entry, data, file.name + ": " + name);
    tensor.owner = file.owner;
  }
  return tensors;
}

TensorMap open_safetensors(const fs::path& folder) {
  const auto is_present = [](const fs::path& path) {
    std::error_code unreadable;
    return fs::exists(fs::symlink_status(path, unreadable));
  };
  const fs::path single = folder / "model.safetensors";
  const fs::path index = folder / "model.safetensors.index.json";
  if (is_present(single)) return parse_safetensors(map_file(single));
  require(is_present(index), "{}: found neither model.safetensors nor model.safetensors.index.json",
          folder.string());
  return open_shards(index);
}

SafetensorsWriter::SafetensorsWriter(fs::path path, std::string tensor_name, int64_t cols)
    : path_(std::move(path)),
      partial_path_(path_.string() + ".partial"),
      tensor_name_(std::move(tensor_name)),
      cols_(cols) {
  // The file is renamed into place, which must not replace a device, a pipe or a folder.
  std::error_code absent;
  const fs::file_status status = fs::status(path_, absent);
  require(!fs::exists(status) || fs::is_regular_file(status), "{}: not a regular file",
          path_.string());
  file_.reset(fopen(partial_path_.c_str(), "wbe"));
  check(file_ != nullptr && fseek(file_.get(), std::ssize(header(0)), SEEK_SET) == 0);
}

SafetensorsWriter::~SafetensorsWriter() {
  std::error_code ignored;
  fs::remove(partial_path_, ignored);
}

void SafetensorsWriter::append(std::span<const float> rows) {
  if (rows.empty()) return;
  check(fwrite(rows.data(), sizeof(float), rows.size(), file_.get()) == rows.size());
  rows_ += std::ssize(rows) / cols_;
}

void SafetensorsWriter::finish() {
  const std::string bytes = header(rows_);
  check(fseek(file_.get(), 0, SEEK_SET) == 0);
  check(fwrite(bytes.data(), 1, bytes.size(), file_.get()) == bytes.size());
  check(fclose(file_.release()) == 0);
  check(rename(partial_path_.c_str(), path_.c_str()) == 0);
}

/// Its size does not depend on `rows`, so that it can be written last.
std::string SafetensorsWriter::header(int64_t rows) const {
  std::string text = fmt::format(
      R"({{{}:{{"dtype":"F32","shape":[{:19},{}],"data_offsets":[0,{:19}]}}}})",
      json(tensor_name_).dump(), rows, cols_, stored_bytes(WeightType::kF32, rows * cols_));
  text.resize(round_up(text.size(), 8), ' ');
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
}

void SafetensorsWriter::check(bool succeeded) const {
  if (succeeded) return;
  const std::string cause = std::generic_category().message(errno);
  fail("{}: {}", path_.string(), cause);
}

}  // namespace godwit
