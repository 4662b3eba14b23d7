// Takes any bytes as a GGUF model: its metadata, its tensors and the configuration they describe.
#include "formats/gguf.h"

#include "../tests/formats/exercise.h"
#include "models/readers.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace godwit;
  succeeds([&] {
    const Gguf gguf(FileBytes{std::as_bytes(std::span(data, size)), "input"});
    succeeds([&] { gguf.strings("tokenizer.ggml.tokens"); });
    read_all(gguf.tensors());
    gguf_checkpoint(gguf)->ngram_table();
  });
  return 0;
}
