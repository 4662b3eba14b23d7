#include "text/stream_decoder.h"

#include "text/utf8.h"

namespace godwit {

std::string StreamDecoder::push(std::string_view bytes) {
  held_ += bytes;
  std::string text;
  size_t at = 0;
  while (at < held_.size()) {
    const Utf8Char next = decode_utf8(held_, at);
    if (next.status == Utf8Char::Status::kTruncated) break;
    text += encode_utf8(next.code);
    at += next.size;
  }
  held_.erase(0, at);
  return text;
}

std::string StreamDecoder::finish() {
  if (held_.empty()) return {};
  held_.clear();
  return encode_utf8(kReplacementCharacter);
}

}  // namespace godwit
