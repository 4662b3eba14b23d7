// Takes any bytes as a safetensors file, and reads every tensor that it claims to hold.
#include "formats/safetensors.h"

#include "../tests/formats/exercise.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace godwit;
  succeeds([&] { read_all(parse_safetensors({std::as_bytes(std::span(data, size)), "input"})); });
  return 0;
}
