#include "core/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <string_view>
#include <system_error>

#include "core/descriptor.h"
#include "core/error.h"

namespace godwit {
namespace {

using namespace std::string_view_literals;

[[noreturn]] void fail_with_errno(const std::filesystem::path& path) {
  const std::string cause = std::generic_category().message(errno);
  fail("{}: {}", path.string(), cause);
}

Descriptor open_to_read(const std::filesystem::path& path, int flags) {
  Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | flags));
  if (!file) fail_with_errno(path);
  return file;
}

void append_utf8(std::string& text, char32_t code) {
  if (code < 0x80) {
    text += static_cast<char>(code);
    return;
  }
  const int trailing = 1 + static_cast<int>(code >= 0x800) + static_cast<int>(code >= 0x10000);
  text += static_cast<char>(0xff80 >> trailing | code >> 6 * trailing);
  for (int i = trailing - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code >> 6 * i & 0x3f));
}

std::string utf16_to_utf8(std::string_view bytes, bool big_endian, const std::string& name) {
  require(bytes.size() % 2 == 0, "{}: UTF-16 text ends in the middle of a character", name);
  const auto unit = [&](size_t at) -> char32_t {
    const auto first = static_cast<unsigned char>(bytes[at]);
    const auto second = static_cast<unsigned char>(bytes[at + 1]);
    return big_endian ? first << 8 | second : second << 8 | first;
  };
  std::string text;
  for (size_t at = 2; at < bytes.size(); at += 2) {
    char32_t code = unit(at);
    if (code >= 0xd800 && code < 0xe000) {
      require(code < 0xdc00 && at + 2 < bytes.size() && (unit(at + 2) & 0xfc00) == 0xdc00,
              "{}: unpaired UTF-16 surrogate at byte {}", name, at);
      at += 2;
      code = 0x10000 + ((code & 0x3ff) << 10 | (unit(at) & 0x3ff));
    }
    append_utf8(text, code);
  }
  return text;
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) : path_(path) {
  // Opening a pipe would otherwise wait for a writer.
  const Descriptor file = open_to_read(path, O_NONBLOCK);
  struct stat status{};
  if (fstat(file.get(), &status) != 0) fail_with_errno(path);
  require(S_ISREG(status.st_mode), "{}: not a regular file", path.string());
  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) return;
  const void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (data == MAP_FAILED) fail_with_errno(path);
  bytes_ = {static_cast<const std::byte*>(data), size};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<std::byte*>(bytes_.data()), bytes_.size());
}

void advise_random_access(std::span<const std::byte> bytes) {
  const size_t into_page = reinterpret_cast<uintptr_t>(bytes.data()) % sysconf(_SC_PAGESIZE);
  madvise(const_cast<std::byte*>(bytes.data()) - into_page, bytes.size() + into_page, MADV_RANDOM);
}

void read_ahead(std::span<const std::byte> bytes) {
  // One call reads no more than the disk's read-ahead window, which is this by default.
  constexpr size_t kWindowBytes = size_t{128} << 10;
  const size_t into_page = reinterpret_cast<uintptr_t>(bytes.data()) % sysconf(_SC_PAGESIZE);
  std::byte* const start = const_cast<std::byte*>(bytes.data()) - into_page;
  const size_t size = bytes.size() + into_page;
  for (size_t at = 0; at < size; at += kWindowBytes) {
    madvise(start + at, std::min(kWindowBytes, size - at), MADV_WILLNEED);
  }
}

std::string read_text_file(const std::filesystem::path& path, size_t max_bytes) {
  const Descriptor file = open_to_read(path, 0);
  const auto require_within_limit = [&](size_t size) {
    require(size <= max_bytes, "{}: larger than the limit of {} bytes", path.string(), max_bytes);
  };
  struct stat status{};
  if (fstat(file.get(), &status) == 0) require_within_limit(static_cast<size_t>(status.st_size));

  std::string bytes;
  bytes.reserve(static_cast<size_t>(status.st_size));
  std::array<char, 1 << 16> buffer{};
  while (const ssize_t count = read(file.get(), buffer.data(), buffer.size())) {
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_with_errno(path);
    bytes.append(buffer.data(), static_cast<size_t>(count));
    require_within_limit(bytes.size());
  }
  for (const std::string_view mark : {"\xff\xfe\0\0"sv, "\0\0\xfe\xff"sv}) {
    require(!bytes.starts_with(mark), "{}: UTF-32 text is not supported; save it as UTF-8",
            path.string());
  }
  if (bytes.starts_with("\xef\xbb\xbf")) return bytes.substr(3);
  if (bytes.starts_with("\xff\xfe")) return utf16_to_utf8(bytes, false, path.string());
  if (bytes.starts_with("\xfe\xff")) return utf16_to_utf8(bytes, true, path.string());
  return bytes;
}

}  // namespace godwit
