// Model files written by hand, sound or damaged.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/error.h"
#include "formats/stored_tensor.h"

namespace godwit {

template <class T>
std::string raw(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

template <class T>
std::string raw(T value) {
  return raw(std::vector{value});
}

/// Copied to a block of exactly its size, so that a sanitizer sees any read past the end.
inline FileBytes in_memory(const std::string& bytes) {
  const auto copy = std::make_shared<std::vector<char>>(bytes.begin(), bytes.end());
  return {std::as_bytes(std::span(*copy)), "file", copy};
}

/// `count` floats that count up from `first`.
inline std::vector<float> counting(int64_t count, float first = 0) {
  std::vector<float> values(count);
  for (float& value : values) value = first++;
  return values;
}

inline std::string counting_bytes(const Dimensions& shape, float first = 0) {
  return raw(counting(StoredTensor{.shape = shape}.elements(), first));
}

struct GgufBuilder {
  enum Type : uint32_t {
    kU8,
    kI8,
    kU16,
    kI16,
    kU32,
    kI32,
    kF32,
    kBool,
    kString,
    kArray,
    kU64,
    kI64,
    kF64
  };

  struct Tensor {
    Dimensions shape;
    uint32_t type = 0;
    std::string data = counting_bytes(shape);
  };

  uint32_t version = 3;
  size_t alignment = 32;
  std::map<std::string, std::string> values;  ///< each with its type first
  std::map<std::string, Tensor> tensors;

  static std::string text(const std::string& content) {
    return raw<uint64_t>(content.size()) + content;
  }
  static std::string string(const std::string& content) { return raw(kString) + text(content); }
  static std::string u32(uint32_t value) { return raw(kU32) + raw(value); }
  static std::string f32(float value) { return raw(kF32) + raw(value); }
  static std::string array(Type element, uint64_t count, const std::string& bytes) {
    return raw(kArray) + raw(element) + raw(count) + bytes;
  }
  static std::string u64s(const std::vector<uint64_t>& elements) {
    return array(kU64, elements.size(), raw(elements));
  }

  std::string bytes() const {
    std::string file = "GGUF" + raw(version) + raw(tensors.size()) + raw(values.size());
    for (const auto& [key, value] : values) file += text(key) + value;
    std::string data;
    for (const auto& [name, tensor] : tensors) {
      data.resize(round_up(data.size(), alignment));
      file += text(name) + raw<uint32_t>(tensor.shape.size()) +
              raw(Dimensions(tensor.shape.rbegin(), tensor.shape.rend())) + raw(tensor.type) +
              raw(data.size());
      data += tensor.data;
    }
    if (!tensors.empty()) file.resize(round_up(file.size(), alignment));
    return file + data;
  }
};

inline std::string safetensors_file(const std::string& header, const std::string& data) {
  return raw<uint64_t>(header.size()) + header + data;
}

struct SafetensorsBuilder {
  struct Tensor {
    Dimensions shape;
    std::string data = counting_bytes(shape);
    std::string type = "F32";
  };

  std::map<std::string, Tensor> tensors;

  std::string bytes() const {
    std::string header = R"({"__metadata__":{"format":"pt"})";
    std::string data;
    for (const auto& [name, tensor] : tensors) {
      header += fmt::format(R"(,"{}":{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", name,
                            tensor.type, to_string(tensor.shape), data.size(),
                            data.size() + tensor.data.size());
      data += tensor.data;
    }
    header.resize(round_up(header.size(), 8) + 7, ' ');
    return safetensors_file(header + "}", data);
  }
};

/// `bytes` with a few seeded changes: a bit, a digit, an extreme word, or a cut.
inline std::string mutated(std::string bytes, uint64_t seed) {
  uint64_t draws = 0;
  const auto draw = [&](uint64_t bound) { return hash64(seed << 32, draws++) % bound; };
  for (uint64_t changes = 1 + draw(3); changes > 0 && !bytes.empty(); --changes) {
    const size_t at = draw(bytes.size());
    switch (draw(8)) {
      case 0:
        bytes.resize(at);
        break;
      case 1:
        bytes.replace(at, 8, raw((uint64_t{1} << draw(64)) - draw(2)));
        break;
      case 2:
        bytes.replace(at, 4, raw(uint32_t(draw(3) - 1)));
        break;
      case 3:
        bytes[at] = char('0' + draw(10));
        break;
      default:
        bytes[at] = char(bytes[at] ^ 1 << draw(8));
    }
  }
  return bytes;
}

}  // namespace godwit
