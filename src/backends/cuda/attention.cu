// Chooses attention's kernels, by the op's types and each row's own phase and position.
#include "backends/cuda/codec_fusions.h"
#include "backends/cuda/records.cuh"

namespace godwit::cuda {
namespace {

/// On an H100, gathering a key for 16 heads takes as long as multiplying it with this many.
constexpr int kQueriesPerGather = 64;
constexpr int kMostMaskedPositions = 32768;

/// Below this position a sparse row is faster if it shares every key with its neighbours, and
/// masks those that it did not select.
int masked_positions(const Attention& op) {
  const int64_t gathered = int64_t{dense_positions(op)} * ceil_div(op.group(), 16);
  const int64_t even = gathered * kQueriesPerGather / op.group();
  return int(std::min<int64_t>(even, kMostMaskedPositions)) / kChunkTokens * kChunkTokens;
}

void attention_prefill(const Attention& op, Launcher& launcher) {
  int shared_positions = dense_positions(op);
  if (launcher.queue().warpgroup_mma) {
    shared_positions = std::max(shared_positions, masked_positions(op));
    attention_prefill_wgmma(op, std::min(shared_positions, op.table.max_context), launcher);
  } else {
    attention_prefill_causal(op, shared_positions, launcher);
  }
  if (shared_positions >= op.table.max_context) return;
  op.keys.format ? attention_prefill_records(op, shared_positions, launcher)
                 : attention_prefill_gathered(op, shared_positions, launcher);
}

bool suits_tensor_cores(const Attention& op) {
  const int dim = op.keys.dim;
  if (op.keys.format && op.keys.page_shift != kRecordPageShift) return false;
  const DType exact = op.keys.format ? op.exact.keys.fresh.type : op.keys.type;
  return op.q.type == DType::kBF16 && exact == DType::kF16 && op.keys.features() == dim &&
         (dim == 64 || dim == 128 || dim == 256);
}

}  // namespace

void run(const Attention& op, Launcher& launcher) {
  if (!suits_tensor_cores(op)) {
    attention_f32(op, launcher);
  } else if (op.table.phase == Phase::kDecode) {
    op.keys.format ? attention_decode_records(op, {}, launcher) : attention_decode(op, launcher);
  } else {
    attention_prefill(op, launcher);
  }
}

void attend_and_leave(const Attention& op, const LeaveCodec& leave, Launcher& launcher) {
  if (suits_tensor_cores(op) && op.table.phase == Phase::kDecode) {
    return attention_decode_records(op, leave, launcher);
  }
  run(op, launcher);
  run(leave, launcher);
}

}  // namespace godwit::cuda
