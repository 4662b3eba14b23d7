// Takes any bytes as a chat template. Run it with -timeout=2 to find work that escapes the limits.
#include "../tests/text/exercise.h"
#include "core/error.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    godwit::render_briefly({reinterpret_cast<const char*>(data), size});
  } catch (const godwit::Error&) {
    return 0;
  }
  return 0;
}
