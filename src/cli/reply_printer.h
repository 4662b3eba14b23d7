#pragma once

#include <optional>
#include <string_view>

#include "text/reasoning_splitter.h"
#include "text/stream_decoder.h"

namespace godwit::cli {

/// Streams a reply: the answer to stdout, and the reasoning to stderr.
class ReplyPrinter {
 public:
  /// Without a splitter everything is answer, and no newline is added to a redirected stdout.
  explicit ReplyPrinter(std::optional<ReasoningSplitter> splitter);

  /// Takes a token's bytes.
  void push(std::string_view bytes);

  /// Ends the last line, and returns the whole reply.
  ReplyDelta finish();

 private:
  void push_text(const std::string& text);
  void emit(const ReplyDelta& delta);
  void end_reasoning();

  StreamDecoder decoder_;
  std::optional<ReasoningSplitter> splitter_;
  ReplyDelta whole_;
};

}  // namespace godwit::cli
