#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>

namespace godwit {

/// A regular file mapped read-only. Pages are read when first touched.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::span<const std::byte> bytes() const { return bytes_; }
  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
  std::span<const std::byte> bytes_;
};

/// Turns off read-ahead for part of a mapping.
void advise_random_access(std::span<const std::byte> bytes);
/// Starts reading part of a mapping, without waiting for it.
void read_ahead(std::span<const std::byte> bytes);

inline constexpr size_t kMaxTextFileBytes = size_t{256} << 20;

/// Reads a file or pipe byte for byte, except that one starting with a UTF-8 or UTF-16 byte order
/// mark is returned as UTF-8 without the mark.
std::string read_text_file(const std::filesystem::path& path, size_t max_bytes = kMaxTextFileBytes);

}  // namespace godwit
