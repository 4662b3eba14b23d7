set(shaders
  accumulate
  argmax
  attention
  attention_matrices
  attention_merge
  codec_encode
  codec_leave
  codec_widen
  combine_experts
  conv
  delta_net
  delta_replay
  describe_batch
  embed
  experts_down
  experts_up
  gated_delta
  gated_norm
  gather_rows
  group_experts
  halve_queries
  matmul
  matmul_dot
  matmul_matrices
  matvec
  mix_down
  mix_gates
  mix_up
  ngram_embed
  ngram_gate
  ngram_hash
  norm
  operand
  pack
  pick_blocks
  prepare_attention
  prepare_index
  qjl_encode
  qjl_scores
  qjl_sketch
  random_weights
  rank_blocks
  rank_blocks_matrices
  rank_row_matrices
  regroup
  route
  sample_draw
  sample_logprobs
  sample_spans
  stash
  turboquant_attend
  turboquant_attend_matrices
  turboquant_decode
  turboquant_encode
  turboquant_merge
  turboquant_rotate
  turboquant_scores
  turboquant_weigh)
foreach(suffix IN LISTS GODWIT_UNBUILT_SHADERS)
  list(FILTER shaders EXCLUDE REGEX "${suffix}$")
endforeach()
foreach(name IN LISTS shaders)
  set(compiled ${CMAKE_CURRENT_BINARY_DIR}/${name}.spv)
  godwit_shader(${CMAKE_CURRENT_SOURCE_DIR}/shaders/${name}.comp ${compiled}
    --target-env=vulkan1.2 -I ${CMAKE_CURRENT_SOURCE_DIR}/shaders)
  list(APPEND compiled_shaders ${compiled})
  string(APPEND SHADER_LIST " X(${name})")
endforeach()
configure_file(shaders.cpp.in shaders.cpp @ONLY)
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/shaders.cpp PROPERTIES
  OBJECT_DEPENDS "${compiled_shaders}" COMPILE_OPTIONS -Wa,-I${CMAKE_CURRENT_BINARY_DIR})

godwit_library(vulkan
  adapter.cpp
  allocation.cpp
  api.cpp
  commands.cpp
  executable.cpp
  gpu.cpp
  kernels/attention.cpp
  kernels/codec.cpp
  kernels/decoders.cpp
  kernels/experts.cpp
  kernels/linear.cpp
  kernels/mix_streams.cpp
  kernels/ngram.cpp
  kernels/prepare_attention.cpp
  kernels/products.cpp
  kernels/qjl.cpp
  kernels/random_weights.cpp
  kernels/recurrent.cpp
  kernels/residual.cpp
  kernels/route.cpp
  kernels/sample.cpp
  kernels/selector.cpp
  kernels/standalone.cpp
  kernels/turboquant.cpp
  launcher.cpp
  queue.cpp
  recorder.cpp
  vulkan_backend.cpp
  ${CMAKE_CURRENT_BINARY_DIR}/shaders.cpp)
target_include_directories(godwit_vulkan SYSTEM PUBLIC ${GODWIT_VULKAN_HEADERS})
target_link_libraries(godwit_vulkan PUBLIC godwit_ops PRIVATE ${CMAKE_DL_LIBS})
target_compile_definitions(godwit_vulkan INTERFACE GODWIT_HAS_VULKAN)

# QJL's scores for other programs' pipelines. It is installed, not embedded.
godwit_shader(${CMAKE_CURRENT_SOURCE_DIR}/shaders/standalone/qjl.comp ${PROJECT_BINARY_DIR}/qjl.spv)
add_custom_target(qjl_shader ALL DEPENDS ${PROJECT_BINARY_DIR}/qjl.spv)
