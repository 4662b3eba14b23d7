#include "backends/cuda/executable.h"

#include <utility>
#include <vector>

#include "backends/cuda/schedule.h"

namespace godwit::cuda {
namespace {

/// Launches its kernels one by one the first time, which is all that a prompt's last, odd-sized
/// piece needs, and from then on replays them as one graph.
class GraphExecutable final : public Executable {
 public:
  GraphExecutable(std::span<const Op> ops, const Queue& queue, void* workspace, Buffer pinned)
      : ops_(ops.begin(), ops.end()),
        queue_(queue),
        workspace_(workspace),
        pinned_(std::move(pinned)) {}
  GraphExecutable(const GraphExecutable&) = delete;
  GraphExecutable& operator=(const GraphExecutable&) = delete;

  ~GraphExecutable() override {
    if (pinned_) cudaStreamSynchronize(queue_.stream);
    if (graph_) cudaGraphExecDestroy(graph_);
  }

  void run() override {
    if (!std::exchange(has_run_, true)) {
      queue_kernels();
      return;
    }
    if (!graph_) capture();
    check(cudaGraphLaunch(graph_, queue_.stream), "launching a step");
  }

 private:
  void queue_kernels() {
    Launcher launcher(queue_, workspace_, pinned_.get());
    queue_program(ops_, launcher);
  }

  void capture() {
    cudaGraph_t captured = nullptr;
    check(cudaStreamBeginCapture(queue_.stream, cudaStreamCaptureModeThreadLocal),
          "recording a step");
    queue_kernels();
    check(cudaStreamEndCapture(queue_.stream, &captured), "recording a step");
    const cudaError_t status = cudaGraphInstantiate(&graph_, captured, 0);
    cudaGraphDestroy(captured);
    check(status, "compiling a step");
  }

  std::vector<Op> ops_;
  Queue queue_;
  void* workspace_;
  Buffer pinned_;
  bool has_run_ = false;
  cudaGraphExec_t graph_ = nullptr;
};

}  // namespace

std::unique_ptr<Executable> make_executable(std::span<const Op> ops, const Queue& queue,
                                            void* workspace, Buffer pinned) {
  return std::make_unique<GraphExecutable>(ops, queue, workspace, std::move(pinned));
}

}  // namespace godwit::cuda
