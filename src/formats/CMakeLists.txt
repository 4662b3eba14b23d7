godwit_library(formats
  gguf.cpp gguf_name.cpp qjl.cpp random_weights.cpp safetensors.cpp sidecars.cpp stored_matrix.cpp
  stored_tensor.cpp turboquant.cpp)
target_link_libraries(godwit_formats PUBLIC godwit_core)
# Quantised bytes must not depend on whether the processor can fuse a multiply and an add.
target_compile_options(godwit_formats PRIVATE -ffp-contract=off)
