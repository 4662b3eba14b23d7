#include "models/weight_loader.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/error.h"
#include "core/file.h"
#include "core/format_bytes.h"

namespace godwit {
namespace {

using Role = WeightLoader::Role;

constexpr int64_t kBatchBytes = int64_t{64} << 20;

MatrixShape loaded_shape(const MatrixShape& stored, Role role, std::optional<WeightType> wanted) {
  if (!wanted || role == Role::kExact) return stored;
  const MatrixShape shape{role == Role::kSensitive ? WeightType::kQ8_0 : *wanted, stored.rows,
                          stored.cols};
  const bool helps = shape.row_bytes() < stored.row_bytes();
  return helps && shape.cols % block_weights(shape.type) == 0 ? shape : stored;
}

}  // namespace

StoredMatrix ready_to_pack(const StoredMatrix& stored, WeightType type, ThreadPool& pool) {
  const StoredMatrix matrix = stored.assembled(pool);
  return type == matrix.type ? matrix : quantize(matrix, type, pool);
}

// The check is the first to touch a mapped file, and so it is what reads it.
void check_and_pack(Backend& backend, std::span<const Placement> placements, ThreadPool& pool) {
  constexpr int64_t kPartBytes = 512 << 10;
  std::vector<StoredMatrix> parts;
  for (const auto& [matrix, address] : placements) {
    const int64_t rows = kPartBytes / matrix.row_bytes() + 1;
    for (int64_t first = 0; first < matrix.rows; first += rows) {
      parts.push_back(matrix.slice(first, std::min(rows, matrix.rows - first)));
    }
  }
  pool.for_each(std::ssize(parts), [&](int64_t part, int /*thread*/) {
    ThreadPool this_thread(1);
    require_finite(parts[part], this_thread);
  });
  backend.pack_all(placements, pool);
}

WeightLoader::WeightLoader(const Checkpoint& checkpoint, const Backend& backend,
                           const LoadOptions& options, WeightMemory& memory)
    : checkpoint_(checkpoint), backend_(backend), options_(options), memory_(memory) {}

void WeightLoader::enqueue(Placement placement, Backend& backend, ThreadPool& pool) {
  if (waiting_bytes_ + placement.matrix.bytes() > kBatchBytes) pack_waiting(backend, pool);
  waiting_bytes_ += placement.matrix.bytes();
  waiting_.push_back(std::move(placement));
}

void WeightLoader::pack_waiting(Backend& backend, ThreadPool& pool) {
  check_and_pack(backend, std::exchange(waiting_, {}), pool);
  waiting_bytes_ = 0;
}

std::byte* WeightLoader::pass_through(std::byte* pinned, size_t bytes, Backend& backend,
                                      ThreadPool& pool) {
  if (passage_.used + bytes > passage_.size) send_home(backend, pool);
  if (bytes > passage_.size) {
    const size_t batch =
        std::min({size_t{kBatchBytes}, memory_.pinned.used(), backend.largest_allocation()});
    passage_ = {};
    passage_.size = std::max(bytes, batch);
    passage_.memory = backend.allocate(passage_.size);
  }
  std::byte* address = passage_.memory.get() + passage_.used;
  passage_.used += round_up(bytes, Arena::kAlignment);
  passage_.homeward.push_back({pinned, address, bytes});
  return address;
}

void WeightLoader::send_home(Backend& backend, ThreadPool& pool) {
  pack_waiting(backend, pool);
  if (passage_.used > 0) backend.copy_all(std::exchange(passage_.homeward, {}));
  passage_.used = 0;
}

Weight WeightLoader::place(const StoredMatrix& stored, Role role, bool is_offloaded) {
  const MatrixShape shape = loaded_shape(stored, role, options_.quantize);
  const size_t bytes = backend_.packed_bytes(shape);
  require(bytes <= backend_.largest_allocation(),
          "{}: it takes {}, and {} allocates at most {} at once{}", stored.origin,
          format_bytes(bytes), backend_.name(), format_bytes(backend_.largest_allocation()),
          role != Role::kExact && !options_.quantize ? "; --quantize may help" : "");
  std::byte* address = (is_offloaded ? memory_.pinned : memory_.device).take(bytes);
  const auto load = [=, this](Backend& backend, ThreadPool& pool) {
    std::byte* to = is_offloaded ? pass_through(address, bytes, backend, pool) : address;
    if (const auto recipe = checkpoint_.recipe(stored)) {
      return backend.pack_random(shape, *recipe, to);
    }
    enqueue({ready_to_pack(stored, shape.type, pool), to}, backend, pool);
  };
  tasks_.push_back({bytes, load});
  return {shape, address};
}

Weight WeightLoader::matrix(const std::string& name, int64_t rows, int64_t cols, Role role) {
  const Weight weight = place(checkpoint_.matrix(name, rows, cols), role);
  sizes_.bytes_per_token += weight.bytes();
  return weight;
}

Weight WeightLoader::lookup_matrix(const std::string& name, int64_t rows, int64_t cols) {
  const Weight weight =
      place(checkpoint_.matrix(name, rows, cols), Role::kSensitive, options_.offloads_embedding);
  sizes_.bytes_per_token += weight.row_bytes();
  return weight;
}

SwiGlu<ExpertWeights> WeightLoader::experts(const std::string& prefix, int64_t width,
                                            int64_t hidden) {
  auto& [gate, up, down] = layer_experts_.emplace_back().stacks;
  return {expert_stack(prefix + "ffn_gate_exps.weight", width, hidden, gate),
          expert_stack(prefix + "ffn_up_exps.weight", width, hidden, up),
          expert_stack(prefix + "ffn_down_exps.weight", hidden, width, down)};
}

ExpertWeights WeightLoader::expert_stack(const std::string& name, int64_t rows, int64_t cols,
                                         LayerExperts::Stack& stack) {
  const MoeConfig& moe = checkpoint_.config().moe.value();
  const bool is_offloaded = std::ssize(layer_experts_) <= options_.offloaded_layers;
  Weight expert;
  std::vector<const void*> addresses;
  for (const StoredMatrix& stored : checkpoint_.experts(name, moe.experts, rows, cols)) {
    if (is_offloaded && options_.maps_experts) {
      require(!checkpoint_.recipe(stored), "random experts have no file to stay in");
      expert = {loaded_shape(stored, Role::kBulk, options_.quantize)};
      stack.mapped.push_back(stored);
      mapped_bytes_ += round_up(backend_.packed_bytes(expert), Arena::kAlignment);
    } else {
      expert = place(stored, Role::kBulk, is_offloaded);
      if (is_offloaded) stack.pinned.push_back(static_cast<const std::byte*>(expert.data));
    }
    addresses.push_back(expert.data);
  }
  sizes_.bytes_per_token += moe.experts_used * expert.bytes();

  auto* table = memory_.device.take<const void*>(addresses.size());
  const size_t bytes = addresses.size() * sizeof(void*);
  tasks_.push_back({bytes, [=](Backend& backend, ThreadPool& /*pool*/) mutable {
                      for (const void*& address : addresses) {
                        if (is_offloaded && address) address = backend.address_of(address);
                      }
                      backend.upload(static_cast<void*>(table),
                                     static_cast<const void*>(addresses.data()), bytes);
                    }});
  stack.table = table;
  stack.type = expert.type;
  stack.bytes = round_up(backend_.packed_bytes(expert), Arena::kAlignment);
  return {{expert.type, rows, cols}, moe.experts, table};
}

const float* WeightLoader::values(const std::string& name, int64_t count) {
  sizes_.bytes_per_token += count * sizeof(float);
  return constants(checkpoint_.values(name, count));
}

NgramTable WeightLoader::ngram_table() {
  table_->mapped = checkpoint_.ngram_table();
  const StoredMatrix& first = table_->mapped.front();
  MatrixShape whole{first.type, 0, first.cols};
  for (const StoredMatrix& shard : table_->mapped) {
    whole.rows += shard.rows;
    table_->addresses.push_back(shard.data);
  }
  sizes_.ngram_table_bytes = whole.bytes();
  sizes_.bytes_per_token += checkpoint_.config().ple.value().heads() * whole.row_bytes();

  const bool pinned = options_.pin_ngram_table;
  const bool copied = pinned || checkpoint_.recipe(first);
  if (copied) {
    tasks_.push_back({sizes_.ngram_table_bytes, [this, whole](Backend& backend, ThreadPool& pool) {
                        copy_table(backend, pool, whole);
                      }});
  } else {
    for (const StoredMatrix& shard : table_->mapped) {
      advise_random_access({shard.data, static_cast<size_t>(shard.bytes())});
    }
  }
  return {whole, table_->addresses.data(), copied ? whole.rows : first.rows, pinned,
          checkpoint_.config().ple.value().table_scale};
}

void WeightLoader::copy_table(Backend& backend, ThreadPool& pool, const MatrixShape& whole) {
  const size_t bytes = whole.bytes();
  const std::vector<StoredMatrix> shards = std::move(table_->mapped);
  table_->copy = options_.pin_ngram_table
                     ? backend.allocate_pinned(bytes)
                     : Buffer(new std::byte[bytes], std::default_delete<std::byte[]>());
  std::byte* to = table_->copy.get();
  table_->addresses.front() = to;

  if (const auto recipe = checkpoint_.recipe(shards.front())) {
    if (options_.pin_ngram_table) {
      backend.fill_random(whole, *recipe, to);
    } else {
      fill_random(whole, *recipe, to, pool);
    }
    return;
  }
  constexpr int64_t kPieceBytes = 16 << 20;
  for (const StoredMatrix& shard : shards) {
    pool.for_each(ceil_div(shard.bytes(), kPieceBytes), [&](int64_t piece, int /*thread*/) {
      const int64_t at = piece * kPieceBytes;
      std::memcpy(to + at, shard.data + at, std::min(kPieceBytes, shard.bytes() - at));
    });
    to += shard.bytes();
  }
}

WeightSizes WeightLoader::sizes() const {
  WeightSizes sizes = sizes_;
  sizes.device_bytes = memory_.device.used() + memory_.pinned.used() + mapped_bytes_;
  return sizes;
}

std::shared_ptr<const void> WeightLoader::transfer(Backend& backend, const Progress& progress) {
  uint64_t total = 0;
  for (const Task& task : tasks_) total += task.bytes;

  ThreadPool pool(options_.threads);
  uint64_t done = 0;
  for (Task& task : tasks_) {
    std::exchange(task.run, nullptr)(backend, pool);
    done += task.bytes;
    if (progress) progress(done, total);
  }
  send_home(backend, pool);
  return table_;
}

}  // namespace godwit
