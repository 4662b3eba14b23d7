#include "backends/vulkan/executable.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <utility>

#include "backends/vulkan/fusions.h"
#include "backends/vulkan/recorder.h"
#include "core/error.h"
#include "ops/cost.h"

namespace godwit::vulkan {

template <>
void queue_op(const Op& op, Launcher& launcher) {
  std::visit([&](const auto& args) { queue_op(args, launcher); }, op);
}

namespace {

// A desktop resets a GPU that spends about two seconds on one submission. Each of ours is meant to
// take a quarter of a second on a small integrated GPU.
constexpr double kSlowFlopsPerSecond = 1e12;
constexpr double kSlowBytesPerSecond = 5e10;
constexpr double kSubmissionSeconds = 0.25;
constexpr int64_t kFewestGroupsInPart = 512;  // fewer would leave a large GPU idle

/// Every cut drains the device, so a card with matrix units is taken to be this much faster.
double least_speed(const Adapter& adapter) {
  const bool is_card = adapter.type == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
  return is_card && adapter.traits.cooperative_matrices ? 4 : 1;
}

/// An op's time on a slow device at its deepest position, in submissions.
double worst_share(const Op& op) {
  const auto* attention = std::get_if<Attention>(&op);
  const auto* selection = std::get_if<SelectBlocks>(&op);
  const RowTable* table = attention ? &attention->table : selection ? &selection->table : nullptr;
  const int depth = table ? table->max_context - table->row_count / table->run_count : 0;
  const Cost cost = cost_of(op, std::max(depth, 0));
  return std::max(cost.flops / kSlowFlopsPerSecond, cost.bytes / kSlowBytesPerSecond) /
         kSubmissionSeconds;
}

/// A way to queue the ops at the front of a list.
struct Rule {
  size_t count;
  bool (*applies)(const Op* ops);
  void (*queue)(const Op* ops, Launcher& launcher);
};

template <class... Kinds, size_t... kPlaces>
constexpr Rule fusion(std::index_sequence<kPlaces...> /*places*/) {
  return {sizeof...(Kinds),
          [](const Op* ops) {
            return (std::holds_alternative<Kinds>(ops[kPlaces]) && ...) &&
                   can_fuse(std::get<Kinds>(ops[kPlaces])...);
          },
          [](const Op* ops, Launcher& launcher) {
            queue_fused(std::get<Kinds>(ops[kPlaces])..., launcher);
          }};
}

template <class... Kinds>
constexpr Rule kFusion = fusion<Kinds...>(std::index_sequence_for<Kinds...>());

constexpr Rule kRules[] = {kFusion<Accumulate, MixStreams>,
                           kFusion<Linear, Route, Experts>,
                           kFusion<Route, Experts>,
                           kFusion<Conv, GatedDelta, GatedNorm>,
                           kFusion<PrepareAttention, PrepareIndex>,
                           {1, [](const Op* /*ops*/) { return true; },
                            [](const Op* ops, Launcher& launcher) { queue_op(*ops, launcher); }}};

/// Ops that are queued together, and get the whole workspace.
struct Unit {
  std::span<const Op> ops;
  const Rule* rule;

  void queue(Launcher& launcher) const {
    try {
      rule->queue(ops.data(), launcher);
    } catch (const Error& error) {
      fail("{}: {}", op_name(ops.back()), error.what());
    }
    launcher.workspace().rewind(0);
  }
};

/// Removes the first unit from `ops`.
Unit take_front(std::span<const Op>& ops) {
  const Rule* rule = std::ranges::find_if(kRules, [&](const Rule& each) {
    return each.count <= ops.size() && each.applies(ops.data());
  });
  return {std::exchange(ops, ops.subspan(rule->count)).first(rule->count), rule};
}

class ProgramMeasurer final : public Measurer {
 public:
  ProgramMeasurer(std::span<const Op> ops, Gpu& gpu) : Measurer(gpu, false) {
    while (!ops.empty()) take_front(ops).queue(*this);
  }

  size_t pinned_bytes() const { return pinned_.used(); }
  size_t stash_bytes() const { return stash_.used(); }
  const std::set<Kernel>& kernels() const { return kernels_; }

  std::byte* pinned(size_t bytes) override { return pinned_.take(bytes); }
  Address address_of(const void* pinned) const override { return pinned; }
  void ask_host(const Question& question, const Answer& /*answer*/) override { question(*this); }

 private:
  void record(const Kernel& kernel, int64_t groups, std::span<const std::byte> args,
              Order order) override {
    Measurer::record(kernel, groups, args, order);
    if (groups > 0) kernels_.insert(kernel);
  }

  Address store(std::span<const std::byte> bytes) override { return stash_.take(bytes.size()); }

  Arena pinned_, stash_;
  std::set<Kernel> kernels_;
};

/// One submission, and what the host must do for the next.
struct Segment {
  explicit Segment(const Gpu& gpu) : commands(gpu) { commands.begin(Commands::Use::kReplayed); }

  Commands commands;
  Launcher::Answer then;
};

struct Recording {
  std::unique_ptr<Segment> questions;  ///< null if the host is not asked any
  std::deque<Segment> segments;
};

class ProgramRecorder final : public Recorder {
 public:
  ProgramRecorder(Queue& queue, void* workspace, std::byte* pinned, std::byte* stash)
      : Recorder(queue.gpu(), VK_NULL_HANDLE, workspace),
        queue_(queue),
        pinned_(pinned),
        stash_(stash) {}

  Recording record_all(std::span<const Op> ops) && {
    start_segment();
    while (!ops.empty()) {
      const Unit unit = take_front(ops);
      op_share_ = worst_share(unit.ops.back()) / least_speed(queue_.gpu().adapter());
      if (filled_ > 0 && filled_ + op_share_ > 1) start_segment();
      wait_before_next();
      unit.queue(*this);
      filled_ += op_share_;
    }
    segments_.back().commands.end();
    if (questions_) {
      record_host_barrier(queue_.gpu().api(), questions_->commands.handle());
      questions_->commands.end();
    }
    return {std::move(questions_), std::move(segments_)};
  }

  std::byte* pinned(size_t bytes) override { return pinned_.take(bytes); }
  Address address_of(const void* pinned) const override { return queue_.address_of(pinned); }

  void ask_host(const Question& question, const Answer& answer) override {
    if (!questions_) questions_ = std::make_unique<Segment>(queue_.gpu());
    Recorder ahead(queue_.gpu(), questions_->commands.handle(), nullptr);
    question(ahead);
    segments_.back().then = answer;
    start_segment();
  }

 private:
  // Any one of an op's launches may hold most of its work.
  void record(const Kernel& kernel, int64_t groups, std::span<const std::byte> args,
              Order order) override {
    const auto parts = std::max<int64_t>(
        1, std::min(static_cast<int64_t>(std::ceil(op_share_)), groups / kFewestGroupsInPart));
    for (int64_t part = 0; part < parts; ++part) {
      if (part > 0) start_segment();
      record_part(kernel, groups * part / parts, groups * (part + 1) / parts, args,
                  std::exchange(order, Order::kAlongside));
    }
  }

  Address store(std::span<const std::byte> bytes) override {
    std::byte* const copy = stash_.take(bytes.size());
    std::ranges::copy(bytes, copy);
    return queue_.address_of(copy);
  }

  void start_segment() {
    if (!segments_.empty()) segments_.back().commands.end();
    continue_in(segments_.emplace_back(queue_.gpu()).commands.handle());
    filled_ = 0;
  }

  Queue& queue_;
  Arena pinned_, stash_;
  std::unique_ptr<Segment> questions_;
  std::deque<Segment> segments_;
  double op_share_ = 0;
  double filled_ = 0;  ///< of the last segment
};

class RecordedProgram final : public Executable {
 public:
  RecordedProgram(std::span<const Op> ops, std::shared_ptr<Queue> queue, ThreadPool& host_threads,
                  void* workspace)
      : queue_(std::move(queue)), host_threads_(host_threads) {
    const ProgramMeasurer needs(ops, queue_->gpu());
    queue_->gpu().prepare(needs.kernels());
    if (needs.pinned_bytes() > 0) pinned_ = queue_->allocate(needs.pinned_bytes(), Where::kHost);
    if (needs.stash_bytes() > 0) stash_ = queue_->allocate(needs.stash_bytes(), Where::kWindow);
    recording_ = ProgramRecorder(*queue_, workspace, pinned_.get(), stash_.get()).record_all(ops);
  }
  RecordedProgram(const RecordedProgram&) = delete;
  RecordedProgram& operator=(const RecordedProgram&) = delete;
  ~RecordedProgram() override { queue_->settle(); }

  void run() override {
    const auto& [questions, segments] = recording_;
    const Queue::Ticket asked = questions ? queue_->submit(questions->commands) : 0;
    for (const Segment& segment : segments) {
      queue_->submit(segment.commands);
      if (!segment.then) continue;
      queue_->wait_for(asked);
      segment.then(host_threads_);
    }
  }

 private:
  std::shared_ptr<Queue> queue_;
  ThreadPool& host_threads_;
  Buffer pinned_, stash_;
  Recording recording_;
};

}  // namespace

size_t workspace_bytes(std::span<const Op> ops, Gpu& gpu) {
  return ProgramMeasurer(ops, gpu).workspace().peak();
}

std::unique_ptr<Executable> make_executable(std::span<const Op> ops, std::shared_ptr<Queue> queue,
                                            ThreadPool& host_threads, void* workspace) {
  return std::make_unique<RecordedProgram>(ops, std::move(queue), host_threads, workspace);
}

}  // namespace godwit::vulkan
