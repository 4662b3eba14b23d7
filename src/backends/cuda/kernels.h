// Every op on CUDA. A call only queues kernels, so it can be captured in a graph. Activations in
// bf16 take the tensor-core paths, and activations in f32 the exact ones.
#pragma once

#include "backends/cuda/launcher.h"
#include "formats/random_weights.h"
#include "ops/attention_ops.h"
#include "ops/linear_ops.h"
#include "ops/ngram_ops.h"
#include "ops/recurrent_ops.h"
#include "ops/residual_ops.h"
#include "ops/sample_op.h"

namespace godwit::cuda {

void run(const Embed& op, Launcher& launcher);
void run(const Linear& op, Launcher& launcher);
void run(const FeedForward& op, Launcher& launcher);
void run(const Route& op, Launcher& launcher);
void run(const Experts& op, Launcher& launcher);
void run(const Accumulate& op, Launcher& launcher);
void run(const GatherRows& op, Launcher& launcher);
void run(const Conv& op, Launcher& launcher);
void run(const GatedDelta& op, Launcher& launcher);
void run(const ReplayDelta& op, Launcher& launcher);
void run(const GatedNorm& op, Launcher& launcher);
void run(const NgramEmbed& op, Launcher& launcher);
void run(const NgramGate& op, Launcher& launcher);
void run(const PrepareAttention& op, Launcher& launcher);
void run(const PrepareIndex& op, Launcher& launcher);
void run(const SelectBlocks& op, Launcher& launcher);
void run(const EnterCodec& op, Launcher& launcher);
void run(const Attention& op, Launcher& launcher);
void run(const LeaveCodec& op, Launcher& launcher);
void run(const Sample& op, Launcher& launcher);

/// These also apply `pending`, if it has an update, to the residual that they read.
void run(const Norm& op, Launcher& launcher, const Accumulate& pending = {});
void run(const MixStreams& op, Launcher& launcher, const Accumulate& pending = {});

/// Either op may be empty.
void prepare_heads(const PrepareAttention& attention, const PrepareIndex& index,
                   Launcher& launcher);

/// Three ops, fused where that gains, with the bits that they give apart. The tensors between them
/// may stay unwritten. No earlier op of the program may touch the state, history or journal.
void run_delta_block(const Conv& conv, const GatedDelta& delta, const GatedNorm& norm,
                     Launcher& launcher);

/// Weights are packed in strips of this many rows, each of which can be packed alone.
inline constexpr int kStripRows = 16;

size_t packed_bytes(const MatrixShape& shape);
/// `stored` is in device memory.
void pack(const MatrixShape& shape, const void* stored, void* packed, Launcher& launcher);
/// Draws rows `first_row` and up of a random matrix, as stored.
void draw_random(const MatrixShape& shape, int64_t first_row, RandomWeights random, void* stored,
                 Launcher& launcher);

/// The compute capability, times 10, that the kernels on this GPU were compiled for.
int compiled_architecture();

inline Tensor workspace_tensor(Launcher& launcher, DType type, int rows, int64_t cols) {
  Tensor tensor{.type = type, .rows = rows, .cols = static_cast<int>(cols)};
  tensor.data = launcher.workspace().take(tensor.bytes());
  return tensor;
}

/// No run of the table has more rows than this.
inline int longest_run(const RowTable& table) { return table.row_count - table.run_count + 1; }

}  // namespace godwit::cuda
