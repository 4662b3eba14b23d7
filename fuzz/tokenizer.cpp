// Takes any bytes as a text, which must survive encoding, and as a tokenizer.json or a GGUF.
#include <cstdlib>

#include "../tests/formats/exercise.h"
#include "../tests/text/exercise.h"
#include "formats/gguf.h"
#include "text/nfc.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace godwit;
  static const std::vector<Tokenizer> kTokenizers = [] {
    std::vector<Tokenizer> tokenizers;
    for (const SplitRule rule : kSplitRules) tokenizers.emplace_back(small_spec(rule));
    return tokenizers;
  }();
  const FileBytes file{std::as_bytes(std::span(data, size)), "input"};
  const std::string_view input = file.text();

  const Tokenizer& known = kTokenizers[size % kTokenizers.size()];
  if (decode(known, known.encode(input)) != input) std::abort();
  const std::string normalized = to_nfc(input);
  if (to_nfc(normalized) != normalized) std::abort();

  succeeds([&] {
    const Tokenizer loaded(input.starts_with("GGUF") ? read_gguf_tokenizer(Gguf(file))
                                                     : parse_tokenizer_json(input, file.name));
    decode(loaded, loaded.encode(input));
  });
  return 0;
}
