// A thread takes one element of the state through the journal's entries. It runs when a reply ends
// or is saved, and is bound by reading and writing the state once.
#include "backends/cuda/device.cuh"
#include "backends/cuda/kernels.h"

namespace godwit::cuda {
namespace {

constexpr int kThreads = 512;

__global__ void replay(const __grid_constant__ ReplayDelta op) {
  await_inputs();
  const DeltaHeads& heads = op.heads;
  const int head = blockIdx.y;
  const int element = blockIdx.x * kThreads + threadIdx.x;
  if (element >= heads.key_dim * heads.value_dim) return;
  const int row = element / heads.value_dim;
  const int col = DeltaJournal::update_column(heads) + element % heads.value_dim;
  const int slot = op.run->slot;
  const auto [from, to] = *op.journal.positions;

  float& stored = op.state[heads.state_offset(slot, head) + element];
  float state = from > 0 ? stored : 0;
  for (int position = from; position < to; ++position) {
    const float* entry = op.journal.at(heads, slot, position, head);
    state = fmaf(entry[row], entry[col], state * entry[DeltaJournal::decay_column(heads)]);
  }
  stored = state;
}

}  // namespace

void run(const ReplayDelta& op, Launcher& launcher) {
  const int elements = op.heads.key_dim * op.heads.value_dim;
  launcher.launch(replay, {blocks(ceil_div(elements, kThreads), op.heads.value_heads), kThreads},
                  op);
}

}  // namespace godwit::cuda
