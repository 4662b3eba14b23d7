// Attention over each type of cache. Compressed caches are not in the public library, so these
// cases drive a back end, and time whole programs of many layers by the host's clock.
#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <ctime>
#include <set>

#include "backends/devices.h"
#include "harness.h"
#include "ops/cache_entry.h"
#include "ops/reference.h"

namespace godwit::bench {
namespace {

constexpr int kPageTokens = 64;
constexpr int kBlockTokens = 4;
constexpr int kTopBlocks = 512;
constexpr Window kWindow{.first = 4, .span = 128, .grain = 64, .ring = 128};
/// Twice the rounding of a bf16 output.
constexpr double kTolerance = 0x1p-8;

/// One sequence's last rows.
struct Shape {
  const char* name;
  int heads, cached, dim, context;
  int layers;  ///< enough to keep each other out of the processor's caches
  bool is_sparse = false;
  int rows = 1;
};

/// A layer's attention over random contents, in host memory.
class Problem {
 public:
  Problem(const Shape& shape, KvType type, Numerics numerics) {
    const int rows = shape.rows;
    const int first = shape.context - rows;
    const int pages = ceil_div(shape.context, kPageTokens);
    op.table = {.rows = array<Row>(rows, [&](int r) { return Row{.position = first + r}; }),
                .runs = array<Run>(1, [&](int) { return Run{0, rows, first, 0}; }),
                .pages = array<int32_t>(pages, [&](int i) { return int64_t{i} * 1021 % pages; }),
                .row_count = rows,
                .run_count = 1,
                .pages_per_slot = pages,
                .max_context = shape.context,
                .phase = rows > 1 ? Phase::kPrefill : Phase::kDecode};
    const RecordFormats formats = formats_of(type);
    op.q = noise(numerics.activation, rows, shape.heads * formats.keys.features(shape.dim));
    op.out = noise(numerics.activation, rows, shape.heads * shape.dim);
    op.keys = plane(shape, pages, formats.keys);
    op.values = plane(shape, pages, formats.values);
    const auto exact = [&] {
      const int cols = shape.cached * shape.dim;
      return ExactEntries{noise(DType::kF16, rows, cols),
                          noise(DType::kF16, kWindow.first + kWindow.ring, cols).data};
    };
    if (formats.keys) op.exact = {kWindow, exact(), exact()};
    if (!shape.is_sparse) return;
    // One block from each of 512 stretches, which neighbouring rows mostly agree on.
    const auto block = [&](int i) {
      const int stretch = first / kBlockTokens / kTopBlocks;
      const int rank = i % kTopBlocks;
      return rank * stretch +
             static_cast<int>(hash64(rank, (i / kTopBlocks + rank) / 10) % stretch);
    };
    op.selection = {{array<int32_t>(rows * kTopBlocks, block), DType::kI32, rows, kTopBlocks},
                    kBlockTokens};
  }

  /// The op over a copy of its memory on `backend`, which `buffers` keeps alive.
  Attention copied_to(Backend& backend, std::vector<Buffer>& buffers) const {
    Attention copy = op;
    const auto move = [&]<class T>(T*& pointer) {
      for (const std::vector<std::byte>& bytes : memory_) {
        if (static_cast<const void*>(pointer) != bytes.data()) continue;
        pointer = reinterpret_cast<T*>(buffers.emplace_back(backend.allocate(bytes.size())).get());
        return backend.upload(buffers.back().get(), bytes.data(), bytes.size());
      }
    };
    move(copy.table.rows);
    move(copy.table.runs);
    move(copy.table.pages);
    for (void** data :
         {&copy.q.data, &copy.out.data, &copy.keys.data, &copy.values.data,
          &copy.selection.blocks.data, &copy.exact.keys.fresh.data, &copy.exact.keys.kept,
          &copy.exact.values.fresh.data, &copy.exact.values.kept}) {
      move(*data);
    }
    return copy;
  }

  /// A row's first head. The CPU's kernels check a GPU's, and the slow reference the CPU's.
  std::vector<float> expected_head(int row, bool by_reference) const {
    std::vector<float> q(size_t{1} * op.keys.heads * op.keys.features());
    std::vector<float> out(size_t{1} * op.keys.heads * op.keys.dim);
    for (int i = 0; i < std::ssize(q); ++i) q[i] = op.q.load(row, i);
    Attention one = op;
    one.table.rows += row;
    one.table.row_count = 1;
    one.table.phase = Phase::kDecode;
    if (op.selection.blocks) one.selection.blocks.data = op.selection.blocks.row<int32_t>(row);
    one.q = {q.data(), DType::kF32, 1, static_cast<int>(q.size())};
    one.out = {out.data(), DType::kF32, 1, static_cast<int>(out.size())};
    if (by_reference) {
      reference::run(one);
    } else {
      const auto cpu = open_backend({.device = DeviceKind::kCpu, .threads = 4});
      const std::vector<Op> ops = {one};
      const Buffer workspace = cpu->allocate(cpu->workspace_bytes(ops));
      cpu->compile(ops, workspace.get())->run();
    }
    out.resize(op.keys.dim);
    return out;
  }

  Attention op;

 private:
  template <class T, class Make>
  T* array(int count, const Make& make) {
    T* values = reinterpret_cast<T*>(memory_.emplace_back(count * sizeof(T)).data());
    for (int i = 0; i < count; ++i) values[i] = static_cast<T>(make(i));
    return values;
  }

  /// Repeats with a prime period, since drawing it all would take seconds.
  Tensor noise(DType type, int rows, int cols) {
    Tensor x{nullptr, type, rows, cols};
    std::vector<std::byte>& bytes = memory_.emplace_back(x.bytes());
    const size_t period = std::min<size_t>(100003, bytes.size() / element_bytes(type));
    for (size_t i = 0; i < period; ++i) {
      store_element(bytes.data(), type, static_cast<int64_t>(i),
                    static_cast<float>(hash64(memory_.size(), i) >> 48) / 16384 - 2);
    }
    for (size_t done = period * element_bytes(type); done < bytes.size(); done *= 2) {
      std::copy_n(bytes.begin(), std::min(done, bytes.size() - done), &bytes[done]);
    }
    x.data = bytes.data();
    return x;
  }

  CachePlane plane(const Shape& shape, int pages, RecordFormat format) {
    CachePlane made{nullptr, DType::kF16, shape.cached, shape.dim, 6, format};
    const int entries = pages * shape.cached * kPageTokens;
    made.data = noise(DType::kF16, entries, static_cast<int>(made.entry_bytes()) / 2).data;
    for (int entry = 0; format && entry < entries; ++entry) {
      const RecordPlace place(made, entry);
      const float scale = format.coding == KvCoding::kBytes ? 0.01f : 0.05f;
      std::fill_n(place.tag, place.tag_halves, Half(scale).bits);
    }
    return made;
  }

  std::vector<std::vector<std::byte>> memory_;
};

/// The shortest of several runs, in microseconds for each layer.
double time_attention(Backend& backend, const Shape& shape, KvType type) {
  const Problem problem(shape, type, backend.numerics(Precision::kFast));
  std::vector<Buffer> buffers;
  std::vector<Attention> layers;
  layers.reserve(shape.layers);
  for (int i = 0; i < shape.layers; ++i) layers.push_back(problem.copied_to(backend, buffers));
  // A long program hides the time that the host takes to start it and to see its end.
  std::vector<Op> ops(backend.is_host() || shape.rows > 1 ? shape.layers : 120);
  for (size_t i = 0; i < ops.size(); ++i) ops[i] = layers[i % layers.size()];
  const Buffer workspace = backend.allocate(backend.workspace_bytes(ops) + 1);
  const auto executable = backend.compile(ops, workspace.get());

  const Tensor& out = layers.front().out;
  std::vector<std::byte> head(size_t{1} * shape.dim * element_bytes(out.type));
  // One thread's processor time is less disturbed by other work than the clock is.
  const auto now_us = [&] {
    if (backend.is_host()) return static_cast<double>(std::clock()) * 1e6 / CLOCKS_PER_SEC;
    const auto now = std::chrono::steady_clock::now().time_since_epoch();
    return std::chrono::duration<double, std::micro>(now).count();
  };
  double best = INFINITY;
  for (int i = 0; i < 10; ++i) {
    const double start = now_us();
    executable->run();
    backend.download(head.data(), out.data, head.size());
    best = std::min(best, now_us() - start);
  }
  for (const int row : std::set{0, shape.rows / 2, shape.rows - 1}) {
    backend.download(head.data(), static_cast<std::byte*>(out.data) + out.bytes() / out.rows * row,
                     head.size());
    std::vector<float> found(shape.dim);
    for (int i = 0; i < shape.dim; ++i) found[i] = load_element(head.data(), out.type, i);
    require_close(fmt::format("{}, {}, row {}", shape.name, name_of(type), row), found,
                  problem.expected_head(row, backend.is_host()), kTolerance);
  }
  return best / static_cast<double>(ops.size());
}

void measure(const DeviceOptions& device, const Shape& shape) {
  const auto backend = open_backend(device);
  for (const KvType type : {KvType::kF16, KvType::kK4V4, KvType::kK3V2, KvType::kQ8}) {
    fmt::print("{:58}{:9.1f}\n", fmt::format("{}, {}", shape.name, name_of(type)),
               time_attention(*backend, shape, type));
    std::fflush(stdout);
  }
}

DeviceOptions options_for(const Device& gpu) {
  return {test::is_vulkan(gpu) ? DeviceKind::kVulkan : DeviceKind::kCuda};
}

constexpr DeviceOptions kOneThread{.device = DeviceKind::kCpu, .threads = 1};

const CpuCase cpu_decode("kv/decode", [] {
  measure(kOneThread, {"Decode, one thread, 9/3 x 64, 16,384", 9, 3, 64, 16384, 30});
  measure(kOneThread, {"Decode, one thread, 16/8 x 128, 16,384", 16, 8, 128, 16384, 6});
  measure(kOneThread, {"Decode, one thread, 8/2 x 256, 16,384", 8, 2, 256, 16384, 12});
  measure(kOneThread,
          {"Sparse decode, one thread, 24/2 x 256, 16,384", 24, 2, 256, 16384, 12, true});
});

const GpuCase gpu_decode("kv/decode", [](const Device& gpu) {
  measure(options_for(gpu), {"Dense decode, 24/2 x 256, 131,072", 24, 2, 256, 131072, 4});
});

const GpuCase gpu_sparse("kv/sparse", [](const Device& gpu) {
  measure(options_for(gpu), {"Sparse decode, 24/2 x 256, 32,768", 24, 2, 256, 32768, 12, true});
  measure(options_for(gpu),
          {"Sparse prefill, 8,192 rows at 24,576", 24, 2, 256, 32768, 1, true, 8192});
});

const GpuCase gpu_prefill("kv/prefill", [](const Device& gpu) {
  measure(options_for(gpu),
          {"Dense prefill, 24/2 x 256, 8,192 rows at 0", 24, 2, 256, 8192, 1, false, 8192});
  measure(options_for(gpu),
          {"Dense prefill, 24/2 x 256, 4,096 rows at 28,672", 24, 2, 256, 32768, 1, false, 4096});
});

}  // namespace
}  // namespace godwit::bench
