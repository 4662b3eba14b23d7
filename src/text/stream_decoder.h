#pragma once

#include <string>
#include <string_view>

namespace godwit {

/// Turns the bytes of successive tokens into chunks of valid UTF-8. The start of a character is
/// held until its end arrives, and what can never become a character turns into U+FFFD.
class StreamDecoder {
 public:
  /// Takes `Tokenizer::bytes` of the next token and returns the text that is now complete.
  std::string push(std::string_view bytes);

  /// Ends the stream: returns U+FFFD if it stopped inside a character.
  std::string finish();

 private:
  std::string held_;
};

}  // namespace godwit
