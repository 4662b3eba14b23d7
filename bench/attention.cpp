// Dense and block-sparse attention over a paged cache, when decoding and in prefill.
#include "godwit/attention.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/numeric.h"
#include "harness.h"
#include "inputs.h"
#include "ops/tensor.h"

namespace godwit::bench {
namespace {

constexpr int kPageTokens = 64;
constexpr int kBlockTokens = 4;
constexpr int kTopBlocks = 512;
constexpr int kPrefillRows = 8192;
/// As many as the model has attention layers. Further sets select other blocks of the same caches.
constexpr int kMostSparseCaches = 12;
constexpr int kCheckedRows = 6;
/// Twice the rounding of the bf16 output, which outweighs that of the f16 weights.
constexpr double kTolerance = 0x1p-8;

struct Heads {
  int queries, cached, dim;
};

constexpr Heads kHybrid{24, 2, 256};
constexpr Heads kLlama{32, 8, 128};

struct Shape {
  Heads heads;
  int context;  ///< of each sequence, its new rows included
  /// How many of its blocks a row does not inherit from the row before; none if attention is dense.
  int new_blocks = 0;
  int run_rows = 1;
  int sequences = 1;
  Phase phase = Phase::kDecode;

  int rows() const { return sequences * run_rows; }
  int position(int row) const { return context - run_rows + row % run_rows; }
  int slot_pages() const { return ceil_div(context, kPageTokens); }
  bool is_sparse(int row) const {
    return new_blocks > 0 && (position(row) + 1) / kBlockTokens > kTopBlocks;
  }
  int visible(int row) const {
    const int tokens = position(row) + 1;
    return is_sparse(row) ? kTopBlocks * kBlockTokens + tokens % kBlockTokens : tokens;
  }
};

Array ints(const Device& device, const std::vector<int32_t>& values, int64_t rows = 0) {
  const int64_t count = std::ssize(values);
  return (rows > 0 ? Array(device, DType::kI32, {rows, count / rows})
                   : Array(device, DType::kI32, {count}))
      .set(values);
}

std::vector<int32_t> shuffled_pages(int count, uint64_t seed) {
  std::vector<int32_t> pages(count);
  std::iota(pages.begin(), pages.end(), 0);
  for (int i = 1; i < count; ++i) std::swap(pages[i], pages[hash64(seed, i) % (i + 1)]);
  return pages;
}

/// [rows, kTopBlocks]. Each row of a run swaps `new_blocks` of the last row's for random ones.
std::vector<int32_t> random_blocks(const Shape& shape, uint64_t seed) {
  std::vector<int32_t> all(size_t{1} * shape.rows() * kTopBlocks), kept;
  std::vector<uint8_t> is_kept(shape.context / kBlockTokens);
  auto random = [&, count = 0](size_t limit) mutable { return hash64(seed, count++) % limit; };
  for (int row = 0; row < shape.rows(); ++row) {
    if (!shape.is_sparse(row)) continue;
    const int staying = row % shape.run_rows == 0 ? 0 : kTopBlocks - shape.new_blocks;
    while (std::ssize(kept) > staying) {
      std::swap(kept[random(kept.size())], kept.back());
      is_kept[kept.back()] = 0;
      kept.pop_back();
    }
    while (kept.size() < kTopBlocks) {
      const auto block = static_cast<int32_t>(random((shape.position(row) + 1) / kBlockTokens));
      if (std::exchange(is_kept[block], 1) == 0) kept.push_back(block);
    }
    const auto ids = all.begin() + ptrdiff_t{row} * kTopBlocks;
    std::sort(ids, std::ranges::copy(kept, ids).out);
  }
  return all;
}

struct Inputs {
  Array table, pages, q, gate, keys, values, block_ids;

  ops::Attention op(int rows, int sequences, Phase phase, const Array& out) const {
    return {.batch = {table, rows, sequences, phase, pages},
            .q = q,
            .keys = keys,
            .values = values,
            .block_ids = block_ids,
            .block_tokens = kBlockTokens,
            .gate = gate,
            .out = out};
  }
};

/// One row of a host array of any floats, in float32.
Array row_of(const Array& array, int row) {
  const Output& view = array.view();
  std::vector<float> values(view.strides[0]);
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    values[i] = load_element(view.data, view.type, row * view.strides[0] + i);
  }
  return Array(Device::reference(), DType::kF32, {1, view.shape[1], view.shape[2]}).set(values);
}

void check_rows(const std::string& name, const Shape& shape, const Inputs& host, const Array& out) {
  const Device cpu = Device::cpu();
  const Array found = out.copy_to(cpu);
  const int count = shape.visible(0) > kPrefillRows ? 1 : std::min(kCheckedRows, shape.rows());
  for (int i = 0; i < count; ++i) {
    const int row = shape.rows() - 1 - i * (shape.rows() - 1) / count;
    Inputs one = host;
    one.table = batch_table(cpu, {1, 1, shape.position(row), 0, row / shape.run_rows});
    one.q = row_of(host.q, row);
    one.gate = row_of(host.gate, row);
    if (shape.new_blocks > 0) {
      const auto* ids = static_cast<const int32_t*>(host.block_ids.view().data) + row * kTopBlocks;
      one.block_ids = ints(cpu, {ids, ids + kTopBlocks}, 1);
    }
    const Array expected = one.q.copy_to(cpu);
    test::run(cpu, one.op(1, 1, Phase::kDecode, expected));
    require_close(name, row_of(found, row).floats(), expected.floats(), kTolerance);
  }
}

/// Counts each key and value that some row of a sequence sees once.
Work least_work(const Shape& shape, const std::vector<int32_t>& blocks) {
  const auto [heads, cached, dim] = shape.heads;
  Work work;
  std::vector<uint8_t> is_seen(shape.context);
  for (int row = 0; row < shape.rows(); ++row) {
    const int chosen = shape.is_sparse(row) ? kTopBlocks : 0;
    for (int i = 0; i < chosen; ++i) {
      std::fill_n(&is_seen[size_t{1} * blocks[row * kTopBlocks + i] * kBlockTokens], kBlockTokens,
                  1);
    }
    const int latest = shape.visible(row) - chosen * kBlockTokens;
    std::fill_n(is_seen.begin() + (shape.position(row) + 1 - latest), latest, 1);
    work.flops += 4.0 * heads * dim * shape.visible(row);
    work.bytes += 3.0 * heads * dim * sizeof(BFloat16);
    if ((row + 1) % shape.run_rows != 0) continue;
    work.bytes += 2.0 * cached * dim * sizeof(Half) * double(std::ranges::count(is_seen, 1));
    std::ranges::fill(is_seen, 0);
  }
  return work;
}

/// The shapes share their heads, and one pool of pages.
void measure(const Device& gpu, const std::vector<std::pair<std::string, Shape>>& cases,
             double first_target = 0) {
  const Device cpu = Device::reference();
  const auto [heads, cached, dim] = cases[0].second.heads;
  int pool = 0, rows = 0;
  Inputs host;
  for (const auto& [name, shape] : cases)
    pool = std::max(pool, shape.sequences * shape.slot_pages());
  host.keys = noise(cpu, DType::kF16, {pool, cached, kPageTokens, dim}, 1);
  host.values = noise(cpu, DType::kF16, {pool, cached, kPageTokens, dim}, 2);
  std::vector<std::pair<Array, Array>> caches{{host.keys.copy_to(gpu), host.values.copy_to(gpu)}};
  Array q, gate;

  for (const auto& [name, shape] : cases) {
    if (std::exchange(rows, shape.rows()) != shape.rows()) {
      host.q = noise(cpu, activation_type(gpu), {rows, heads, dim}, 3);
      host.gate = noise(cpu, activation_type(gpu), {rows, heads, 2 * dim}, 4);
      q = host.q.copy_to(gpu);
      gate = host.gate.copy_to(gpu);
    }
    const std::vector<int32_t> blocks = random_blocks(shape, 0);
    const Work work = least_work(shape, blocks);
    const Array out = q.copy_to(gpu);
    std::vector<Inputs> sets(sets_for(work.bytes));
    for (size_t i = 0; i < sets.size(); ++i) {
      const size_t cache = shape.new_blocks > 0 ? i % kMostSparseCaches : i;
      if (cache == caches.size()) {
        caches.emplace_back(caches[0].first.copy_to(gpu), caches[0].second.copy_to(gpu));
      }
      host.pages =
          ints(cpu, shuffled_pages(shape.sequences * shape.slot_pages(), i), shape.sequences);
      sets[i] = {batch_table(gpu, {shape.sequences, shape.run_rows, shape.position(0)}),
                 host.pages.copy_to(gpu),
                 q.copy_to(gpu),
                 gate.copy_to(gpu),
                 caches[cache].first,
                 caches[cache].second};
      if (shape.new_blocks == 0) continue;
      const bool is_reused = i == 0 || shape.phase == Phase::kPrefill;
      host.block_ids = ints(cpu, is_reused ? blocks : random_blocks(shape, i), rows);
      sets[i].block_ids = host.block_ids.copy_to(gpu);
    }
    if (shape.new_blocks == 0) host.block_ids = {};

    const auto op = [&, &shape = shape](int set) {
      return sets[set].op(rows, shape.sequences, shape.phase, out);
    };
    const Array workspace = test::workspace_for(gpu, op(0));
    const int count = static_cast<int>(sets.size());
    time_on_gpu(gpu, name, work, std::exchange(first_target, 0), count,
                [&](int set, const Stream& stream) {
                  gpu.run(op(set), test::as_workspace(workspace), stream);
                });
    check_rows(name, shape, host, out);
  }
}

/// The last token leaves a tail of three.
constexpr int kFar = 131071;
constexpr int kTenth = kTopBlocks / 10;

const GpuCase sparse_decode("attention/decode/sparse/one", [](const Device& gpu) {
  measure(gpu,
          {{"Sparse decode, 24/2 x 256, 2,051 of 131,072", {kHybrid, kFar, kTopBlocks}},
           {"Sparse decode, 2 draft rows", {kHybrid, kFar, kTenth, 2}},
           {"Sparse decode, 4 draft rows", {kHybrid, kFar, kTenth, 4}}},
          8);
});

const GpuCase sparse_batch("attention/decode/sparse/batch", [](const Device& gpu) {
  measure(gpu, {{"Sparse decode, 8 sequences of 8,192", {kHybrid, 8191, kTopBlocks, 1, 8}},
                {"Sparse decode, 32 sequences of 8,192", {kHybrid, 8191, kTopBlocks, 1, 32}}});
});

const GpuCase dense_short("attention/decode/dense/short", [](const Device& gpu) {
  measure(gpu, {{"Dense decode, 24/2 x 256, 2,048", {kHybrid, 2048}},
                {"Dense decode, 24/2 x 256, 2,048, 4 draft rows", {kHybrid, 2048, 0, 4}}});
  measure(gpu, {{"Dense decode, 32/8 x 128, 2,048", {kLlama, 2048}}});
});

const GpuCase dense_long("attention/decode/dense/long", [](const Device& gpu) {
  measure(gpu, {{"Dense decode, 24/2 x 256, 131,072", {kHybrid, 131072}},
                {"Dense decode, 24/2 x 256, 131,072, 4 draft rows", {kHybrid, 131072, 0, 4}},
                {"Dense decode, 24/2 x 256, 32 sequences of 2,048", {kHybrid, 2048, 0, 1, 32}}});
  measure(gpu, {{"Dense decode, 32/8 x 128, 131,072", {kLlama, 131072}},
                {"Dense decode, 32/8 x 128, 32 sequences of 2,048", {kLlama, 2048, 0, 1, 32}}});
});

Shape prefill(Heads heads, int depth, int new_blocks) {
  return {heads, depth + kPrefillRows, new_blocks, kPrefillRows, 1, Phase::kPrefill};
}

const GpuCase sparse_prefill("attention/prefill/sparse", [](const Device& gpu) {
  std::vector<std::pair<std::string, Shape>> cases;
  for (const int depth : {0, 24576, 122880}) {
    for (const int new_blocks : {kTopBlocks, kTenth}) {
      cases.emplace_back(fmt::format("Sparse prefill, 8,192 rows at {}, {}", depth,
                                     new_blocks == kTenth ? "90% shared" : "independent"),
                         prefill(kHybrid, depth, new_blocks));
    }
  }
  measure(gpu, cases);
});

const GpuCase dense_prefill("attention/prefill/dense", [](const Device& gpu) {
  measure(gpu, {{"Dense prefill, 24/2 x 256, 8,192 rows at 0", prefill(kHybrid, 0, 0)},
                {"Dense prefill, 24/2 x 256, 8,192 rows at 24576", prefill(kHybrid, 24576, 0)}});
  measure(gpu, {{"Dense prefill, 32/8 x 128, 8,192 rows at 0", prefill(kLlama, 0, 0)}});
});

/// Norms, turns and caches the heads of one sequence's rows, and checks all three outputs.
void measure_preparation(const Device& gpu, const std::string& name, int rows, Phase phase) {
  constexpr int kPairs = 32;
  const auto [heads, cached, dim] = kHybrid;
  const int pages = ceil_div(rows, kPageTokens);
  std::vector<float> frequencies(kPairs);
  for (int i = 0; i < kPairs; ++i) frequencies[i] = std::pow(1e7f, -float(i) / kPairs);

  const Device host = Device::reference();
  std::vector<Array> arrays;
  const auto make = [&, heads = heads, cached = cached, dim = dim](const Device& device) {
    const auto keep = [&](const Array& array) {
      return arrays.emplace_back(array.copy_to(device));
    };
    const auto cache = [&] {
      return keep(noise(host, DType::kF16, {pages, cached, kPageTokens, dim}, 1));
    };
    return ops::PrepareAttention{
        .batch = {keep(batch_table(device, {1, rows, 0})), rows, 1, phase,
                  keep(ints(device, shuffled_pages(pages, 0), 1))},
        .q = keep(noise(host, activation_type(gpu), {rows, heads, 2 * dim}, 2)),
        .k = keep(noise(host, activation_type(gpu), {rows, cached, dim}, 3)),
        .v = keep(noise(host, activation_type(gpu), {rows, cached, dim}, 4)),
        .q_gain = keep(Array(device, DType::kF32, {dim}).randomize(5)),
        .k_gain = keep(Array(device, DType::kF32, {dim}).randomize(6)),
        .rope = {keep(Array(device, DType::kF32, {kPairs}).set(frequencies))},
        .keys = cache(),
        .values = cache(),
        .q_out = keep(Array(device, activation_type(gpu), {rows, heads, dim}))};
  };
  // A decode step's inputs come from L2, and a prefill step's push each other out of it.
  const ops::PrepareAttention op = make(gpu);
  const std::vector<Array> found(arrays.end() - 3, arrays.end());
  const Work work{.bytes = 2.0 * rows * (heads + 2 * cached) * dim * sizeof(BFloat16)};
  const Array workspace = test::workspace_for(gpu, op);
  time_on_gpu(
      gpu, name, work, 0, phase == Phase::kDecode ? 16 : 1,
      [&](int /*set*/, const Stream& stream) {
        gpu.run(op, test::as_workspace(workspace), stream);
      },
      true);
  test::run(host, make(host));
  for (int i = 0; i < 3; ++i) {
    require_close(name, found[i].floats(), arrays.end()[i - 3].floats(), kTolerance);
  }
}

const GpuCase preparation("attention/prepare", [](const Device& gpu) {
  measure_preparation(gpu, "Prepare attention, 24/2 x 256, 1 row", 1, Phase::kDecode);
  measure_preparation(gpu, "Prepare attention, 24/2 x 256, 4,096 rows", 4096, Phase::kPrefill);
});

}  // namespace
}  // namespace godwit::bench
