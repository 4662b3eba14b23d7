// Row-wise work on the residual. A block owns one stream of one row; all of it is memory bound.
#include "backends/cuda/residual.cuh"

namespace godwit::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void accumulate(Accumulate op) {
  await_inputs();
  const int row = blockIdx.x;
  const int stream = blockIdx.y;
  const int width = op.update.cols;
  for (int col = threadIdx.x * 4; col < width; col += blockDim.x * 4) {
    store_quad(op.residual, row, stream * width + col,
               updated_quad(op.residual, op, row, stream, width, col));
  }
}

__global__ void norm(Norm op, Accumulate pending, int streams) {
  Quad* kept = dynamic_shared<Quad>();
  const int row = blockIdx.x / streams;
  const int stream = blockIdx.x % streams;
  const int width = op.x.cols / streams;
  const int first = stream * width;
  const int first_col = threadIdx.x * 4;
  let_next_kernel_start();
  Quad gain = load_quad(op.gain + first + min(first_col, width - 4));
  await_earlier_kernels();

  float squares = 0;
#pragma unroll 1
  for (int col = first_col; col < width; col += blockDim.x * 4) {
    const Quad x = updated_quad(op.x, pending, row, stream, width, col);
    kept[col / 4] = x;
    squares += x.squares();
  }
  const float scale = inverse_rms(block_sum(squares), width, op.epsilon);
#pragma unroll 1
  for (int col = first_col; col < width; col += blockDim.x * 4) {
    Quad x = kept[col / 4];
    if (col != first_col) gain = load_quad(op.gain + first + col);
    if (pending.update) store_quad(op.x, row, first + col, x);
    for (int i = 0; i < 4; ++i) x[i] *= scale * gain[i];
    store_quad(op.out, row, first + col, x);
  }
}

__global__ void gather_rows(GatherRows op) {
  await_inputs();
  const int col = blockIdx.y * kThreads + threadIdx.x;
  if (col >= op.x.cols) return;
  op.out.row<float>(blockIdx.x)[col] = op.x.row<float>(op.indices[blockIdx.x])[col];
}

}  // namespace

int quad_threads(int width) {
  need(width % 4 == 0, "a hidden size that is a multiple of 4");
  return std::min<int>(round_up(width / 4, kWarp), 1024);
}

int compiled_architecture() {
  cudaFuncAttributes any_kernel{};
  check(cudaFuncGetAttributes(&any_kernel, accumulate), "loading kernels for this GPU");
  return any_kernel.ptxVersion;
}

void run(const Accumulate& op, Launcher& launcher) {
  const int width = op.update.cols;
  launcher.launch(accumulate,
                  {blocks(op.update.rows, op.residual.cols / width), quad_threads(width)}, op);
}

void norm_streams(const Norm& op, int streams, const Accumulate& pending, Launcher& launcher) {
  const int width = op.x.cols / streams;
  const Grid grid{blocks(int64_t{op.x.rows} * streams), quad_threads(width), width * sizeof(float)};
  launcher.launch(norm, grid, op, pending, streams);
}

void run(const Norm& op, Launcher& launcher, const Accumulate& pending) {
  norm_streams(op, 1, pending, launcher);
}

void run(const GatherRows& op, Launcher& launcher) {
  launcher.launch(gather_rows, {blocks(op.out.rows, ceil_div(op.out.cols, kThreads)), kThreads},
                  op);
}

}  // namespace godwit::cuda
