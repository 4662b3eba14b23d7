#include "backends/rig.h"

#include <algorithm>
#include <bit>
#include <climits>
#include <cmath>
#include <numbers>
#include <numeric>

#include "core/error.h"
#include "core/thread_pool.h"
#include "ops/cache_entry.h"

namespace godwit::test {
namespace {

using Bytes = std::vector<std::byte>;

constexpr int kPageTokens = 64;
constexpr size_t kDraws = 1 << 16;
/// NaN in every floating-point type.
constexpr std::byte kPoison{0xff};

Bytes poisoned(size_t bytes) { return Bytes(bytes, kPoison); }

/// Random rows are windows on one list of draws, which keeps long contexts cheap to make.
const std::vector<float>& normal_draws() {
  static const std::vector<float> draws = [] {
    std::vector<float> values(kDraws);
    for (size_t i = 0; i < values.size(); ++i) {
      const auto uniform = [i](int which) { return double(hash64(which, i) >> 11) * 0x1p-53; };
      values[i] = static_cast<float>(std::sqrt(-2 * std::log1p(-uniform(1))) *
                                     std::cos(2 * std::numbers::pi * uniform(2)));
    }
    return values;
  }();
  return draws;
}

void fill(void* to, DType type, size_t count, uint64_t seed, Distribution distribution) {
  const std::vector<float>& draws = normal_draws();
  uint64_t start = 0;
  for (size_t i = 0; i < count; ++i) {
    // Each lap starts somewhere else, so that long rows do not repeat.
    if (i % kDraws == 0) start = hash64(seed, i / kDraws);
    store_element(to, type, static_cast<int64_t>(i), distribution(draws[(start + i) % kDraws]));
  }
}

/// The first `count` of the integers below `limit`, in a random order.
std::vector<int32_t> shuffled(int limit, int count, uint64_t seed) {
  std::vector<int32_t> values(limit);
  std::iota(values.begin(), values.end(), 0);
  for (int i = 0; i < count; ++i) std::swap(values[i], values[i + hash64(seed, i) % (limit - i)]);
  values.resize(count);
  return values;
}

/// Fills a record so that its elements are of about size 1.
void fill_record(const RecordPlace& place, RecordFormat format, int dim, uint64_t seed) {
  for (int i = 0; i < format.code_bytes(dim) / 4; ++i) place.codes[i] = uint32_t(hash64(seed, i));
  float size = std::sqrt(float(dim));
  if (format.coding == KvCoding::kBytes) size = 0.014f;
  if (format.coding == KvCoding::kTrellis) size = kv::trellis_levels(format.bits).unit / 2;
  size *= 0.75f + float(seed % 64) / 128;
  for (int i = 0; i < place.tag_halves; ++i) {
    place.tag[i] = format.coding == KvCoding::kQjl
                       ? BFloat16(size / float(1 + i)).bits
                       : Half(i == 0 ? size : float(seed % 7) / 16).bits;
  }
}

int32_t token_at(int sequence, int position) {
  return position < 0 ? -1 : static_cast<int32_t>(hash64(sequence, position) % Rig::kVocabulary);
}

StoredMatrix stored_random(const MatrixShape& shape, RandomWeights random) {
  ThreadPool pool(1);
  return random_matrix(shape, random, pool);
}

}  // namespace

Rig::Rig(Backend& backend, Precision precision, Schedule schedule)
    : backend_(backend), numerics_(backend.numerics(precision)), schedule_(std::move(schedule)) {
  for (const Step& step : schedule_) {
    for (const auto& [sequence, position, rows] : step.spans) {
      if (sequence >= std::ssize(extents_)) extents_.resize(sequence + 1, {INT_MAX, 0});
      extents_[sequence] = {std::min(extents_[sequence].begin, position),
                            std::max(extents_[sequence].end, position + rows)};
      table_.max_context = std::max(table_.max_context, position + rows);
    }
  }
  table_.pages_per_slot = ceil_div(table_.max_context, kPageTokens);
  for (const Extent& extent : extents_) page_count_ += ceil_div(extent.end, kPageTokens);
  // One page is never written, and fills the rest of the table.
  const std::vector<int32_t> order = shuffled(page_count_, page_count_, 1);
  auto next = order.begin();
  pages_.assign(size_t{1} * slots() * table_.pages_per_slot, *next++);
  for (int sequence = 0; const Extent& extent : extents_) {
    const int count = ceil_div(extent.end, kPageTokens);
    std::copy_n(next, count, pages_.begin() + slot_of(sequence++) * table_.pages_per_slot);
    next += count;
  }
}

Observations Rig::observe(const Case& record) {
  Observations observations;
  for (const Step& step : schedule_) {
    begin(step);
    compiled(record(*this)).run();
    for (const auto& [name, output] : outputs_) record_rows(output, observations[name], false);
  }
  for (const auto& [name, state] : states_) record_rows(state, observations[name], true);
  return observations;
}

void Rig::begin(const Step& step) {
  requests_ = 0;
  rows_.clear();
  std::vector<Run> runs;
  for (const auto& [sequence, first, count] : step.spans) {
    const auto run = static_cast<int32_t>(runs.size());
    runs.push_back({static_cast<int32_t>(rows_.size()), count, first, slot_of(sequence)});
    for (int at = first; at < first + count; ++at) {
      Row row{token_at(sequence, at), {}, at, {at, at + 3, at + 7}, slot_of(sequence), run};
      for (int i = 0; i < kMaxNgram - 1; ++i) row.previous[i] = token_at(sequence, at - 1 - i);
      rows_.push_back(row);
    }
  }
  table_.rows = step_array(rows_);
  table_.runs = step_array(runs);
  table_.pages = array(pages_);
  table_.row_count = static_cast<int>(rows_.size());
  table_.run_count = static_cast<int>(runs.size());
  table_.phase = step.phase;
}

Executable& Rig::compiled(const std::vector<Op>& ops) {
  for (const Op& op : ops) check_shapes(op);
  const size_t bytes = backend_.workspace_bytes(ops);
  for (const auto& [shape, other] : compiled_) {
    const auto [phase, rows, runs] = shape;
    if (phase != table_.phase || rows > table_.row_count || runs > table_.run_count) continue;
    require(other.workspace_bytes <= bytes, "{} rows need more workspace than {}", rows,
            table_.row_count);
  }
  Compiled& entry = compiled_[{table_.phase, table_.row_count, table_.run_count}];
  const Bytes poison = poisoned(std::max<size_t>(bytes, 1));
  if (!entry.executable) {
    entry = {bytes, allocate(poison.size())};
    entry.executable = backend_.compile(ops, entry.workspace.get());
  }
  backend_.upload(entry.workspace.get(), poison.data(), poison.size());
  return *entry.executable;
}

void Rig::record_rows(const Watched& watched, Observed& observed, bool is_state) {
  const Tensor& tensor = watched.tensor;
  Bytes bytes(tensor.bytes());
  backend_.download(bytes.data(), tensor.data, bytes.size());
  observed.noise = watched.noise;
  observed.type = tensor.type;
  const ptrdiff_t width = std::ssize(bytes) / tensor.rows;
  for (int r = 0; r < tensor.rows; ++r) {
    const std::pair key =
        is_state ? std::pair(-1, r) : std::pair(slots() - 1 - rows_[r].slot, rows_[r].position);
    if (key.second < watched.first_position) continue;
    observed.rows[key].assign(bytes.begin() + r * width, bytes.begin() + (r + 1) * width);
  }
}

uint64_t Rig::row_seed(const Row& row) const {
  return hash64(hash64(requests_, slots() - row.slot), row.position);
}

// A GPU's Vulkan driver is slow to allocate, and slower when test processes run side by side. The
// other back ends get one for each buffer, since their sanitizers check the bounds of those.
Buffer Rig::allocate(size_t bytes) {
  constexpr size_t kSlabBytes = 8 << 20;
  const size_t padded = round_up(bytes + 1, Arena::kAlignment);
  if (padded > kSlabBytes || !backend_.name().ends_with("(Vulkan)")) {
    return backend_.allocate(bytes);
  }
  if (padded > slab_room_) {
    slab_ = backend_.allocate(kSlabBytes);
    slab_room_ = kSlabBytes;
  }
  slab_room_ -= padded;
  return {slab_, slab_.get() + slab_room_};
}

Buffer Rig::uploaded(std::span<const std::byte> bytes) {
  Buffer buffer = allocate(bytes.size());
  backend_.upload(buffer.get(), bytes.data(), bytes.size());
  return buffer;
}

void* Rig::refilled(std::span<const std::byte> bytes) {
  Buffer& buffer = refilled_[{++requests_, bytes.size()}];
  if (!buffer) buffer = allocate(bytes.size());
  backend_.upload(buffer.get(), bytes.data(), bytes.size());
  return buffer.get();
}

void* Rig::kept(const std::function<Buffer()>& make) {
  Buffer& buffer = kept_[++requests_];
  if (!buffer) buffer = make();
  return buffer.get();
}

Tensor Rig::input(int cols, Distribution distribution) {
  return input(activation(), cols, distribution);
}

Tensor Rig::input(DType type, int cols, Distribution distribution) {
  Tensor tensor{nullptr, type, table_.row_count, cols};
  Bytes bytes(tensor.bytes());
  for (int r = 0; r < tensor.rows; ++r) {
    fill(&bytes[bytes.size() / tensor.rows * r], type, cols, row_seed(rows_[r]), distribution);
  }
  tensor.data = refilled(bytes);
  return tensor;
}

Tensor Rig::choices(int cols, const std::function<int(int)>& limit, bool sorted) {
  std::vector<int32_t> all;
  for (const Row& row : rows_) {
    const int options = limit(row.position);
    auto chosen = options < cols ? std::vector(cols, -1) : shuffled(options, cols, row_seed(row));
    if (sorted) std::sort(chosen.begin(), chosen.end());
    all.insert(all.end(), chosen.begin(), chosen.end());
  }
  return {step_array(all), DType::kI32, table_.row_count, cols};
}

Tensor Rig::scratch(DType type, int cols) {
  Tensor tensor{nullptr, type, table_.row_count, cols};
  tensor.data = refilled(poisoned(tensor.bytes()));
  return tensor;
}

Tensor Rig::watch(const std::string& name, const Tensor& tensor, Noise noise, int first_position) {
  outputs_[name] = {tensor, noise, first_position};
  return tensor;
}

const float* Rig::floats(int count, Distribution distribution) {
  std::vector<float> values(count);
  fill(values.data(), DType::kF32, count, requests_, distribution);
  return array(values);
}

const float* Rig::gain(int count) {
  return floats(count, [](float x) { return 1 + x / 8; });
}

Weight Rig::weight(WeightType type, int rows, int cols) {
  const MatrixShape shape{type, rows, cols};
  return {shape, kept([&] {
            Buffer packed = uploaded(poisoned(backend_.packed_bytes(shape)));
            const RandomWeights random{hash64(requests_, 0), 1 / std::sqrt(float(cols))};
            backend_.pack(stored_random(shape, random), packed.get());
            return packed;
          })};
}

ExpertWeights Rig::experts(WeightType type, int count, int rows, int cols) {
  constexpr int kDistinct = 7;
  std::vector<const void*> table(count);
  for (int id = 0; id < count; ++id) {
    table[id] = id < kDistinct ? weight(type, rows, cols).data : table[id % kDistinct];
  }
  return {{type, rows, cols}, count, array(table)};
}

NgramTable Rig::ngram_table(const MatrixShape& shape, int shards, bool pinned) {
  const auto on_host = [](size_t bytes) {
    return Buffer(new std::byte[bytes], std::default_delete<std::byte[]>());
  };
  const MatrixShape shard{shape.type, ceil_div(shape.rows, shards), shape.cols};
  auto* list = static_cast<void**>(kept([&] { return on_host(shards * sizeof(void*)); }));
  for (int i = 0; i < shards; ++i) {
    list[i] = kept([&] {
      Buffer rows = pinned ? backend_.allocate_pinned(shard.bytes()) : on_host(shard.bytes());
      std::copy_n(stored_random(shard, {hash64(requests_, 0)}).data, shard.bytes(), rows.get());
      return rows;
    });
  }
  return {shape, reinterpret_cast<const std::byte* const*>(list), shard.rows, pinned};
}

History Rig::history(int length, int width, int filled) {
  void* data = kept([&] {
    Bytes bytes = poisoned(sizeof(float) * slots() * length * width);
    const History host{reinterpret_cast<float*>(bytes.data()), length, width};
    for (int sequence = 0; sequence < std::ssize(extents_); ++sequence) {
      const int begin = extents_[sequence].begin;
      for (int at = std::max(0, begin - filled); at < begin; ++at) {
        const Row row{.position = at, .slot = slot_of(sequence)};
        fill(host.at(row.slot, at), DType::kF32, width, row_seed(row), normal);
      }
    }
    return uploaded(bytes);
  });
  return {static_cast<float*>(data), length, width};
}

float* Rig::slot_state(int size) { return history(1, size, 1).data; }

CachePlane Rig::plane(int heads, int dim, int tokens_per_entry, Filled filled,
                      Distribution distribution) {
  has_cache_ = true;
  const auto page_entries = static_cast<unsigned>(kPageTokens / tokens_per_entry);
  CachePlane plane{nullptr, numerics_.cache, heads, dim, std::countr_zero(page_entries)};
  plane.data = kept([&] {
    const size_t element = element_bytes(plane.type);
    Bytes source((kDraws + dim) * element);
    fill(source.data(), plane.type, kDraws + dim, requests_, distribution);
    Bytes bytes = poisoned(element * page_count_ * heads * page_entries * dim);
    const RowTable table{.pages = pages_.data(), .pages_per_slot = table_.pages_per_slot};
    for (int sequence = 0; const Extent& extent : extents_) {
      const int slot = slot_of(sequence++);
      const int tokens = filled == Filled::kBeforeSteps ? extent.begin : extent.end;
      for (int i = 0; i < tokens / tokens_per_entry * heads; ++i) {
        const size_t window = row_seed({.position = i, .slot = slot}) % kDraws;
        std::copy_n(&source[window * element], dim * element,
                    &bytes[plane.offset(table, slot, i % heads, i / heads) * element]);
      }
    }
    return uploaded(bytes);
  });
  return plane;
}

CachePlane Rig::records(int heads, int dim, RecordFormat format) {
  CachePlane plane{nullptr, {}, heads, dim, std::countr_zero(unsigned{kPageTokens}), format};
  plane.data = kept([&] {
    Bytes bytes = poisoned(plane.entry_bytes() * page_count_ * heads * kPageTokens);
    plane.data = bytes.data();
    const RowTable table{.pages = pages_.data(), .pages_per_slot = table_.pages_per_slot};
    for (int sequence = 0; const Extent& extent : extents_) {
      const int slot = slot_of(sequence++);
      for (int i = 0; i < extent.begin * heads; ++i) {
        fill_record({plane, plane.entry(table, slot, i % heads, i / heads)}, format, dim,
                    row_seed({.position = i, .slot = slot}));
      }
    }
    return uploaded(bytes);
  });
  return plane;
}

ExactEntries Rig::exact_entries(const Window& window, int cols, Distribution distribution) {
  has_cache_ = true;
  const Tensor fresh = input(numerics_.cache, cols, distribution);
  return {fresh, kept([&] {
            const size_t row_bytes = fresh.bytes() / fresh.rows;
            Bytes bytes = poisoned(row_bytes * (1 + slots() * (window.first + window.ring)));
            for (int sequence = 0; const Extent& extent : extents_) {
              const int slot = slot_of(sequence++);
              for (int at = 0; at < extent.begin; ++at) {
                if (!window.is_exact(at, extent.begin)) continue;
                fill(&bytes[window.kept_row(slot, at) * row_bytes], fresh.type, cols,
                     row_seed({.position = at, .slot = slot}), distribution);
              }
            }
            return uploaded(bytes);
          })};
}

void Rig::watch_state(const std::string& name, const Tensor& state, Noise noise) {
  states_[name] = {state, noise, 0};
}

void Rig::watch_state(const std::string& name, const History& history, Noise noise) {
  watch_state(name, Tensor{history.data, DType::kF32, slots() * history.length, history.width},
              noise);
}

void Rig::watch_state(const std::string& name, const CachePlane& plane, Noise noise) {
  const int entries = page_count_ * plane.heads << plane.page_shift;
  if (plane.format) {
    const auto words = static_cast<int>(plane.entry_bytes() << plane.page_shift) / 4;
    return watch_state(name, Tensor{plane.data, DType::kI32, page_count_ * plane.heads, words},
                       noise);
  }
  watch_state(name, Tensor{plane.data, plane.type, entries, plane.dim}, noise);
}

}  // namespace godwit::test
