// Runs a case on any back end. A row's inputs depend only on its sequence and position, so results
// can be compared across back ends and across ways of batching. Everything that no op should read
// is NaN: outputs, workspace, and the cache and state that a sequence has not reached.
#pragma once

#include <functional>
#include <tuple>

#include "backends/backend.h"
#include "backends/observations.h"

namespace godwit::test {

/// Consecutive tokens of a sequence. Sequences are numbered from 0.
struct Span {
  int sequence, position, rows;
};

struct Step {
  Phase phase;
  std::vector<Span> spans;
};

using Schedule = std::vector<Step>;

/// Turns a standard normal draw into an input.
using Distribution = float (*)(float);

inline float normal(float x) { return x; }
inline float zero(float /*x*/) { return 0; }

class Rig;

/// Records one step's ops. It is called for every step, and must make the same requests each time.
using Case = std::function<std::vector<Op>(Rig&)>;

class Rig {
 public:
  static constexpr int kVocabulary = 37;

  Rig(Backend& backend, Precision precision, Schedule schedule);

  /// Steps of one shape share an executable, which therefore runs again on new contents.
  Observations observe(const Case& record);

  Backend& backend() const { return backend_; }
  Precision precision() const { return numerics_.precision; }
  Arithmetic arithmetic() const { return {precision(), table_.phase}; }
  DType activation() const { return numerics_.activation; }
  const RowTable& table() const { return table_; }
  int slots() const { return static_cast<int>(extents_.size()) + 1; }
  bool has_cache() const { return has_cache_; }

  // Memory that is filled anew for each step.
  Tensor input(int cols, Distribution distribution = normal);
  Tensor input(DType type, int cols, Distribution distribution = normal);
  /// Distinct integers below `limit(position)`, ascending if `sorted`; all -1 if too few exist.
  Tensor choices(int cols, const std::function<int(int)>& limit, bool sorted);
  Tensor scratch(int cols) { return scratch(activation(), cols); }
  Tensor scratch(DType type, int cols);
  /// Records the rows at `first_position` and later, once the step has run.
  Tensor watch(const std::string& name, const Tensor& tensor, Noise noise, int first_position = 0);
  Tensor output(const std::string& name, int cols, Noise noise) {
    return watch(name, scratch(cols), noise);
  }
  Tensor f32_output(const std::string& name, int cols, Noise noise) {
    return watch(name, scratch(DType::kF32, cols), noise);
  }
  template <class T>
  T* step_array(const std::vector<T>& values) {
    return static_cast<T*>(refilled(std::as_bytes(std::span(values))));
  }

  // Memory that is filled for the first step and then kept.
  template <class T>
  T* array(const std::vector<T>& values) {
    return static_cast<T*>(kept([&] { return uploaded(std::as_bytes(std::span(values))); }));
  }
  const float* floats(int count, Distribution distribution = normal);
  const float* gain(int count);
  /// Random weights that keep the size of their input.
  Weight weight(WeightType type, int rows, int cols);
  /// A few distinct matrices, repeated to make `count`.
  ExpertWeights experts(WeightType type, int count, int rows, int cols);
  /// A pinned table has one shard.
  NgramTable ngram_table(const MatrixShape& shape, int shards, bool pinned);
  /// The `filled` positions before each sequence's first step hold values.
  History history(int length, int width, int filled);
  /// `size` floats for each slot, with values for the sequences that start past position 0.
  float* slot_state(int size);

  enum class Filled : uint8_t { kBeforeSteps, kThroughSteps };
  CachePlane plane(int heads, int dim, int tokens_per_entry, Filled filled,
                   Distribution distribution = normal);
  /// Has random records before each sequence's first step.
  CachePlane records(int heads, int dim, RecordFormat format);
  /// New entries for each step, and what the window keeps from before the first.
  ExactEntries exact_entries(const Window& window, int cols, Distribution distribution);

  /// Records state, once all steps have run.
  void watch_state(const std::string& name, const Tensor& state, Noise noise);
  void watch_state(const std::string& name, const History& history, Noise noise);
  void watch_state(const std::string& name, const CachePlane& plane, Noise noise);

 private:
  struct Extent {
    int begin, end;
  };
  struct Watched {
    Tensor tensor;
    Noise noise;
    int first_position;
  };
  struct Compiled {
    size_t workspace_bytes;
    Buffer workspace;
    std::unique_ptr<Executable> executable;
  };

  void begin(const Step& step);
  Executable& compiled(const std::vector<Op>& ops);
  void record_rows(const Watched& watched, Observed& observed, bool is_state);

  /// In reverse, and leaving slot 0 unused.
  int slot_of(int sequence) const { return slots() - 1 - sequence; }
  uint64_t row_seed(const Row& row) const;
  Buffer allocate(size_t bytes);
  Buffer uploaded(std::span<const std::byte> bytes);
  void* refilled(std::span<const std::byte> bytes);
  void* kept(const std::function<Buffer()>& make);

  Backend& backend_;
  Numerics numerics_;
  Schedule schedule_;
  std::vector<Extent> extents_;  ///< the positions that each sequence's steps cover
  std::vector<int32_t> pages_;
  int page_count_ = 1;
  bool has_cache_ = false;
  Buffer slab_;
  size_t slab_room_ = 0;

  RowTable table_;
  std::vector<Row> rows_;
  uint64_t requests_ = 0;  ///< made so far in this step: a request's number is its name and seed
  std::map<std::pair<uint64_t, size_t>, Buffer> refilled_;
  std::map<uint64_t, Buffer> kept_;
  std::map<std::string, Watched> outputs_, states_;
  std::map<std::tuple<Phase, int, int>, Compiled> compiled_;  ///< by phase, rows and runs
};

}  // namespace godwit::test
