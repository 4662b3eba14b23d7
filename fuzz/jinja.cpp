// Takes any bytes as a chat template. Run it with a -timeout to find work that escapes the limits.
#include "../tests/formats/exercise.h"
#include "../tests/text/exercise.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  godwit::succeeds([&] { godwit::render_briefly({reinterpret_cast<const char*>(data), size}); });
  return 0;
}
