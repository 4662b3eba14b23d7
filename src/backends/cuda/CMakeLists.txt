godwit_library(cuda
  attention.cu
  attention_decode.cu
  attention_f32.cu
  attention_prefill.cu
  attention_prefill_wgmma.cu
  attention_records.cu
  attention_teams.cu
  codec.cu
  conv.cu
  cuda_backend.cpp
  delta_chunks.cu
  delta_plan.cu
  delta_replay.cu
  delta_steps.cu
  executable.cpp
  experts.cu
  gated_norm.cu
  history.cu
  launcher.cpp
  linear.cu
  matmul.cu
  matmul_f32.cu
  matmul_warpgroups.cu
  matmul_warps.cu
  matvec.cu
  matvec_experts.cu
  matvec_plan.cpp
  mix_streams.cu
  mix_streams_decode.cu
  mix_streams_prefill.cu
  ngram.cu
  pack.cu
  pinned_memory.cpp
  prepare_attention.cu
  qjl_encode.cu
  qjl_projection.cu
  qjl_scores.cu
  rank_blocks.cu
  rank_blocks_f32.cu
  residual.cu
  route.cu
  sample.cu
  schedule.cpp
  side_queue.cpp
  standalone.cu
  tensor_map.cpp
  transfer.cu
  select_blocks.cu
  turboquant_attention.cu
  turboquant_codec.cu
  weight_stage.cpp)
target_link_libraries(godwit_cuda PUBLIC godwit_ops PRIVATE CUDA::cudart_static)
target_compile_definitions(godwit_cuda INTERFACE GODWIT_HAS_CUDA)
target_compile_options(godwit_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;${GODWIT_CUDA_TARGETS}>")
set_target_properties(godwit_cuda PROPERTIES CUDA_ARCHITECTURES OFF)
# A compressed cache has the same bytes on every device.
set_source_files_properties(codec.cu prepare_attention.cu PROPERTIES COMPILE_OPTIONS --fmad=false)
