#include "engine/layer_check.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "engine/random_tokens.h"
#include "engine/squared_norms.h"
#include "engine/trail.h"

namespace godwit {
namespace {

constexpr int kSlots = 32;
constexpr int kDecodeSteps = kCheckedContext - kCheckedPrefillRows;
constexpr double kMaxRowError = 0.25;

/// The tokens of a step, by slot.
struct StepTokens {
  Phase phase;
  std::vector<std::vector<int32_t>> slots;

  std::vector<Feed> feeds() const {
    std::vector<Feed> all;
    for (int slot = 0; slot < std::ssize(slots); ++slot) {
      if (!slots[slot].empty()) all.push_back({slot, slots[slot]});
    }
    return all;
  }
};

/// Slot 0 holds the long sequence, and is in every decode step. The others fit in a page each.
std::vector<StepTokens> choose_steps(int vocabulary, int context) {
  RandomTokens tokens(vocabulary);
  const int longest = std::min(context, kCheckedContext) - kDecodeSteps;
  std::vector<StepTokens> steps = {{Phase::kPrefill, {tokens.take(longest)}},
                                   {Phase::kPrefill, {{}}}};
  for (int slot = 1; slot < kSlots; ++slot) {
    steps.back().slots.push_back(tokens.take(std::min(slot, longest)));
  }
  for (const int rows : {1, 4, kSlots}) {
    steps.push_back({Phase::kDecode});
    for (int slot = 0; slot < rows; ++slot) steps.back().slots.push_back(tokens.take(1));
  }
  return steps;
}

/// Every layer's state, all in the same memory.
std::vector<LayerState> place_overlapping_state(const ModelConfig& config, const StateShape& shape,
                                                Pieces& memory) {
  size_t bytes = 0;
  for (int layer = 0; layer < std::ssize(config.layers); ++layer) {
    Pieces counter;
    place_layer_state(config, layer, shape, counter);
    bytes = std::max(bytes, counter.used());
  }
  const Pieces shared(memory.take(bytes), bytes);
  std::vector<LayerState> layers(config.layers.size());
  for (int layer = 0; LayerState& state : layers) {
    Pieces own = shared;
    state = place_layer_state(config, layer++, shape, own);
  }
  return layers;
}

/// A step at one precision, cut into stages: the embedding, each layer, then the head.
struct Recording {
  std::vector<std::vector<Op>> stages;
  Tensor residual, experts, blocks, logits;
  size_t scratch_bytes = 0;
};

Recording record_pass(const Model& model, Numerics numerics, const RowTable& table,
                      const StatePositions* positions, std::span<const LayerState> state,
                      const int32_t* row_numbers, Arena scratch) {
  Program program(numerics, scratch);
  Forward forward(program, model, table, positions);
  Recording pass{{}, forward.residual(), forward.chosen_experts(), forward.chosen_blocks()};
  const auto end_stage = [&] { pass.stages.push_back(std::exchange(program.ops(), {})); };

  forward.embed();
  end_stage();
  for (size_t layer = 0; layer < state.size(); ++layer) {
    forward.layer(model.layers[layer], state[layer]);
    end_stage();
  }
  pass.logits = forward.logits(row_numbers, std::min(table.row_count, Capacity::kLogitRows));
  end_stage();
  pass.scratch_bytes = program.scratch_bytes();
  return pass;
}

/// Starts each fast stage from f32's residual, and has f32 use the fast stage's choices. It still
/// makes its own, which are only compared.
void tie_together(Recording& fast, Recording& exact, const int32_t* row_numbers) {
  for (size_t stage = 1; stage < fast.stages.size(); ++stage) {
    std::vector<Op>& fast_ops = fast.stages[stage];
    for (size_t i = 0; i < fast_ops.size(); ++i) {
      Op& op = exact.stages[stage][i];
      if (auto* experts = std::get_if<Experts>(&op)) {
        experts->ids = std::get<Experts>(fast_ops[i]).ids;
        experts->weights = std::get<Experts>(fast_ops[i]).weights;
      } else if (auto* attention = std::get_if<Attention>(&op)) {
        attention->selection = std::get<Attention>(fast_ops[i]).selection;
      }
    }
    fast_ops.insert(fast_ops.begin(), GatherRows{exact.residual, row_numbers, fast.residual});
  }
}

struct Trial {
  StepShape shape;
  std::byte* inputs = nullptr;
  Recording fast, exact;
};

/// All that the check keeps on the device.
struct Layout {
  int32_t* page_table = nullptr;
  int32_t* row_numbers = nullptr;  ///< 0, 1, 2 and so on
  std::vector<Trial> trials;
  std::byte* workspace = nullptr;
};

int check_pages(int context) { return pages_for(std::min(context, kCheckedContext)) + kSlots - 1; }

Layout lay_out(const Backend& backend, const Model& model, std::span<const StepTokens> steps,
               int context, Pieces& memory) {
  Layout layout{memory.take<int32_t>(size_t{kSlots} * pages_for(context)),
                memory.take<int32_t>(kCheckedPrefillRows)};
  const Numerics fast = backend.numerics(Precision::kFast);
  const Numerics exact = backend.numerics(Precision::kF32);
  const auto state_for = [&](Numerics numerics) {
    return place_overlapping_state(model.config, {kSlots, check_pages(context), numerics.cache},
                                   memory);
  };
  const std::vector<LayerState> fast_state = state_for(fast);
  const std::vector<LayerState> exact_state = state_for(exact);

  size_t workspace = 0;
  for (const StepTokens& step : steps) {
    Trial trial{StepShape::of(step.phase, step.feeds())};
    trial.inputs = memory.take(StepInputs(trial.shape, Arena()).bytes);
    const StepInputs inputs(trial.shape, Arena(trial.inputs));
    const RowTable table = row_table(trial.shape, inputs, layout.page_table, context);
    const auto place_pass = [&](Numerics numerics, std::span<const LayerState> state) {
      const auto record = [&](Arena scratch) {
        return record_pass(model, numerics, table, inputs.state_positions, state,
                           layout.row_numbers, scratch);
      };
      return record(Arena(memory.take(record(Arena()).scratch_bytes)));
    };
    trial.fast = place_pass(fast, fast_state);
    trial.exact = place_pass(exact, exact_state);
    tie_together(trial.fast, trial.exact, layout.row_numbers);
    for (const Recording* pass : {&trial.fast, &trial.exact}) {
      for (const std::vector<Op>& ops : pass->stages) {
        workspace = std::max(workspace, backend.workspace_bytes(ops));
      }
    }
    layout.trials.push_back(std::move(trial));
  }
  layout.workspace = memory.take(workspace);
  return layout;
}

SquaredNorms sum(std::span<const SquaredNorms> rows) {
  SquaredNorms total;
  for (const SquaredNorms& row : rows) {
    total.difference += row.difference;
    total.reference += row.reference;
  }
  return total;
}

/// Runs a trial's stages in order, and compares their results on the host.
class TrialRun {
 public:
  TrialRun(Backend& backend, ThreadPool& pool, const Trial& trial, std::byte* workspace)
      : backend_(backend),
        pool_(pool),
        trial_(trial),
        workspace_(workspace),
        result_{trial.shape.phase, trial.shape.rows, trial.shape.runs},
        input_(host_buffer()),
        fast_(host_buffer()),
        exact_(host_buffer()) {
    run(trial.exact, 0, trial.exact.residual, input_);
  }

  void check_layer(int layer) {
    run(trial_.fast, layer + 1, trial_.fast.residual, fast_);
    run(trial_.exact, layer + 1, trial_.exact.residual, exact_);
    const std::vector<SquaredNorms> rows = compare(trial_.exact.residual, floats(input_));
    std::swap(input_, exact_);

    const auto keep_worst = [layer](LayerError& worst, const SquaredNorms& norms) {
      if (norms.relative_error() > worst.value) worst = {norms.relative_error(), layer};
    };
    keep_worst(result_.error, sum(rows));
    for (const SquaredNorms& row : rows) keep_worst(result_.row_error, row);

    for (const Op& op : trial_.exact.stages[layer + 1]) {
      if (std::holds_alternative<Route>(op)) {
        result_.experts += agreement(&Recording::experts, [](const Row&) { return true; });
      } else if (const auto* select = std::get_if<SelectBlocks>(&op)) {
        result_.blocks += agreement(&Recording::blocks, [&](const Row& row) {
          return select->selection.is_sparse(row.position);
        });
      }
    }
  }

  CheckedStep finish() {
    const size_t head = trial_.fast.stages.size() - 1;
    run(trial_.fast, head, trial_.fast.logits, fast_);
    run(trial_.exact, head, trial_.exact.logits, exact_);
    result_.logits_error = sum(compare(trial_.exact.logits, nullptr)).relative_error();
    return result_;
  }

 private:
  static const float* floats(const Buffer& buffer) {
    return reinterpret_cast<const float*>(buffer.get());
  }

  Buffer host_buffer() {
    return backend_.allocate_pinned(
        std::max(trial_.exact.residual.bytes(), trial_.exact.logits.bytes()));
  }

  void run(const Recording& pass, size_t stage, const Tensor& output, const Buffer& to) {
    const auto executable = backend_.compile(pass.stages[stage], workspace_);
    executable->run();
    backend_.download(to.get(), output.data, output.bytes());
  }

  template <class T>
  std::vector<T> download(const void* from, size_t count) {
    std::vector<T> values(count);
    backend_.download(values.data(), from, count * sizeof(T));
    return values;
  }

  /// Each row's difference, and how far f32 moved from `input` or else from zero.
  std::vector<SquaredNorms> compare(const Tensor& shape, const float* input) {
    const float* fast = floats(fast_);
    const float* exact = floats(exact_);
    std::vector<SquaredNorms> rows(shape.rows);
    pool_.for_each(shape.rows, [&](int64_t row, int /*thread*/) {
      SquaredNorms norms;
      for (int64_t i = row * shape.cols; i < (row + 1) * shape.cols; ++i) {
        const double difference = fast[i] - exact[i];
        const double update = exact[i] - (input ? input[i] : 0);
        norms.difference += difference * difference;
        norms.reference += update * update;
      }
      rows[row] = norms;
    });
    return rows;
  }

  template <class Filter>
  Agreement agreement(Tensor Recording::* choices, const Filter& chooses) {
    const Tensor& shape = trial_.fast.*choices;
    const size_t count = size_t{1} * shape.rows * shape.cols;
    const auto rows = download<Row>(trial_.inputs, shape.rows);
    const auto fast = download<int32_t>(shape.data, count);
    auto exact = download<int32_t>((trial_.exact.*choices).data, count);

    std::vector<Agreement> each(shape.rows);
    pool_.for_each(shape.rows, [&](int64_t row, int /*thread*/) {
      if (!chooses(rows[row])) return;
      const auto theirs = std::span(exact).subspan(row * shape.cols, shape.cols);
      std::ranges::sort(theirs);
      const auto same =
          std::ranges::count_if(std::span(fast).subspan(row * shape.cols, shape.cols),
                                [&](int32_t id) { return std::ranges::binary_search(theirs, id); });
      each[row] = {same, shape.cols};
    });
    Agreement total;
    for (const Agreement& row : each) total += row;
    return total;
  }

  Backend& backend_;
  ThreadPool& pool_;
  const Trial& trial_;
  std::byte* workspace_;
  CheckedStep result_;
  Buffer input_, fast_, exact_;
};

void upload_inputs(Backend& backend, const Layout& layout, std::span<const StepTokens> steps,
                   int context) {
  SequencePool sequences(kSlots, context, check_pages(context));
  std::vector<Trail> trails(kSlots);
  for (size_t i = 0; i < steps.size(); ++i) {
    const Trial& trial = layout.trials[i];
    std::vector<std::byte> block(StepInputs(trial.shape, Arena()).bytes);
    const StepInputs inputs(trial.shape, Arena(block.data()));
    sequences.append(steps[i].feeds(), inputs.rows, inputs.runs);
    for (int index = 0; trial.shape.phase == Phase::kDecode && index < trial.shape.runs; ++index) {
      const Run& run = inputs.runs[index];
      inputs.state_positions[index] = trails[run.slot].advance(run, false, {});
    }
    backend.upload(trial.inputs, block.data(), block.size());
  }
  sequences.upload_changes(backend, layout.page_table);

  std::vector<int32_t> numbers(kCheckedPrefillRows);
  std::iota(numbers.begin(), numbers.end(), 0);
  backend.upload(layout.row_numbers, numbers.data(), numbers.size() * sizeof(int32_t));
}

}  // namespace

std::vector<CheckedStep> check_layers(Backend& backend, const Model& model, const MemoryPlan& plan,
                                      ThreadPool& pool, const Progress& progress) {
  const int context = std::max(plan.capacity.context, kDecodeSteps + 1);
  const std::vector<StepTokens> steps = choose_steps(model.config.vocab_size, context);

  Pieces counter(backend.largest_allocation());
  lay_out(backend, model, steps, context, counter);
  const size_t room = plan.available + plan.leeway - plan.weights - plan.reserve;
  require(counter.used() <= room,
          "--check needs {} besides the weights, and there is {}; a --ctx below {} checks fewer "
          "rows",
          format_bytes(counter.used()), format_bytes(room), std::min(context, kCheckedContext));
  require(counter.largest_piece() <= backend.largest_allocation(),
          "--check needs {} in one piece, and {} allocates at most {} at once; a --ctx below {} "
          "checks fewer rows",
          format_bytes(counter.largest_piece()), backend.name(),
          format_bytes(backend.largest_allocation()), std::min(context, kCheckedContext));
  Pieces memory = counter.allocate(backend);
  const Layout layout = lay_out(backend, model, steps, context, memory);
  upload_inputs(backend, layout, steps, context);

  std::vector<TrialRun> runs;
  runs.reserve(steps.size());
  for (const Trial& trial : layout.trials) {
    runs.emplace_back(backend, pool, trial, layout.workspace);
  }
  for (int layer = 0; layer < std::ssize(model.layers); ++layer) {
    for (TrialRun& run : runs) run.check_layer(layer);
    if (progress) progress(layer + 1, model.layers.size());
  }
  std::vector<CheckedStep> results(runs.size());
  std::ranges::transform(runs, results.begin(), &TrialRun::finish);
  return results;
}

void require_accurate(std::span<const CheckedStep> steps) {
  for (const CheckedStep& step : steps) {
    const auto require_below = [&](double error, double limit, const std::string& what) {
      require(error < limit,
              "check failed: at {} rows, {} differs from f32 by {:.2f}%, and the limit is {:.0f}%",
              step.rows, what, 100 * error, 100 * limit);
    };
    require_below(step.error.value, kMaxCheckedError, fmt::format("layer {}", step.error.layer));
    require_below(step.row_error.value, kMaxRowError,
                  fmt::format("a row of layer {}", step.row_error.layer));
    require_below(step.logits_error, kMaxCheckedError, "the head");
  }
  // One row makes too few choices to be judged alone.
  for (const Phase phase : {Phase::kPrefill, Phase::kDecode}) {
    const auto require_agreement = [&](Agreement CheckedStep::* choices, std::string_view what) {
      Agreement all;
      for (const CheckedStep& step : steps) {
        if (step.phase == phase) all += step.*choices;
      }
      require(all.share() >= kMinAgreement,
              "check failed: in {}, f32 chose {:.1f}% of the same {}, and {:.0f}% is needed",
              phase == Phase::kPrefill ? "prefill" : "decoding", 100 * all.share(), what,
              100 * kMinAgreement);
    };
    require_agreement(&CheckedStep::experts, "experts");
    require_agreement(&CheckedStep::blocks, "blocks");
  }
}

}  // namespace godwit
