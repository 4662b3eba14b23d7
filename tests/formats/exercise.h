// What the fuzzers and the seeded mutation tests do with an input.
#pragma once

#include "core/error.h"
#include "formats/stored_tensor.h"

namespace godwit {

/// False if `action` throws an Error. Any other exception is a fault, and escapes.
template <class Action>
bool succeeds(const Action& action) {
  try {
    action();
    return true;
  } catch (const Error&) {
    return false;
  }
}

/// Reads every byte that the tensors claim, so that a sanitizer sees any outside the file.
inline void read_all(const TensorMap& tensors) {
  for (const auto& entry : tensors) {
    const StoredTensor& tensor = entry.second;
    succeeds([&] { tensor.matrix(tensor.shape); });
    succeeds([&] { tensor.values(tensor.elements()); });
    succeeds([&] { tensor.integers(tensor.elements()); });
  }
}

}  // namespace godwit
