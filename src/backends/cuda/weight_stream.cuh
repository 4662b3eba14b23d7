// The core of every decode product: one warp multiplies part of a strip by up to 8 tokens.
//
// Weights take the tensor core's M side and tokens its N side, so 8 tokens cost what one does and
// each token's sum has the same order whatever its neighbours.
//
// A step is a chain of short kernels, and memory must stay busy while they wait for each other. So
// a warp asks for its first weights before it waits for its input, and then lets the next kernel
// start. It asks about as fast as memory delivers: a backlog would stall every load of the kernel
// that is running until it had drained.
//
// With so few warps, and code that runs once, an instruction takes about 3 ns. So the host works
// out what it can, and the kernels the rest before they wait.
#pragma once

#include "backends/cuda/cluster.cuh"
#include "backends/cuda/matvec_plan.h"
#include "backends/cuda/shrunk_tile.cuh"

namespace godwit::cuda {

/// What a thread may take: few, to leave room for the kernels before and after, but no spills.
template <class Formats>
inline constexpr int kRegisters = Formats::kUsual ? 64 : 80;

/// Whether a launch can take its kernel's form for these formats, which also needs bulk copies.
template <class Formats>
bool suits(const Fetching& fetching, std::span<Slicing* const> slicings) {
  return fetching.bulk && std::ranges::all_of(slicings, [](const Slicing* slicing) {
           return slicing->bytes == 0 || Formats::has(slicing->type);
         });
}

/// One of `runs` equal runs of a strip's columns, in `parts`.
inline Slicing slice(const Strips& weight, int parts, int runs = 1) {
  const int gaps = weight.type == WeightType::kF32;  // see packing::Plain
  Slicing slicing(weight.span_tiles, weight.span_bytes >> gaps, weight.spans / runs,
                  gaps ? WeightType::kBF16 : weight.type, parts);
  slicing.gaps = gaps;
  slicing.tiles = weight.tiles() / runs;  // the last span may end in padding
  return slicing;
}

// The compiler would rather compute a value where it is used. These make it keep a register.

__device__ inline int settled(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <class T>
__device__ T* settled_shared(T* shared) {
  return static_cast<T*>(__cvta_shared_to_generic(uint32_t(settled(shared_address(shared)))));
}

template <class T>
__device__ T* settled_global(T* global) {
  asm volatile("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

// Dynamic shared memory holds barriers and a buffer for each warp, then the tokens.

__device__ inline std::byte* warp_buffer(const Fetching& fetching, int warp) {
  return dynamic_shared<std::byte>() + warp * fetching.warp_stride + Fetching::kBarrierBytes;
}

__device__ inline BFloat16* token_space(const Fetching& fetching) {
  return reinterpret_cast<BFloat16*>(dynamic_shared<std::byte>() + fetching.shared_bytes);
}

/// Rows of bf16 on their way to shared memory, where zeros pad them to whole tiles.
class TokenCopy {
 public:
  /// For `count` rows of `x`, and `threads` threads of which the caller is number `thread`.
  __device__ TokenCopy(BFloat16* to, const Tensor& x, int first_row, int count, int thread,
                       int threads)
      : to_(settled_shared(to)),
        from_(settled_global(x.row<BFloat16>(first_row))),
        cols_(x.cols),
        count_(count),
        first_(8 * thread),
        step_(8 * threads) {}

  __device__ void start() const {
    const int stride = token_stride(cols_);
#pragma unroll 1
    for (int col = first_; col < stride - 8; col += step_) {
      const BFloat16* from = from_ + min(col, cols_ - 8);
      BFloat16* to = to_ + col;
      int left = count_;
#pragma unroll 1
      do {
        copy_async(to, from, col < cols_);
        to += stride;
        from += cols_;
      } while (--left > 0);
    }
    commit_copies();
  }

 private:
  BFloat16* to_;
  const BFloat16* from_;
  int cols_, count_, first_, step_;
};

/// One part of a strip on its way through the calling warp's buffer, a ring of chunks.
template <class Formats>
class WeightStream {
 public:
  /// A part past the strip's last is empty.
  __device__ WeightStream(const Fetching& fetching, const Slicing& slicing, int warp, int part,
                          bool has_buffer = true)
      : fetching_(fetching),
        buffer_(settled_shared(warp_buffer(fetching, warp))),
        warp_(warp),
        type_(settled(static_cast<int>(slicing.type))),
        first_tile_(part * slicing.part_tiles),
        tiles_(settled(min(slicing.tiles - first_tile_, slicing.part_tiles))),
        offset_(part * slicing.part_bytes),
        unrequested_(min(slicing.bytes - offset_, slicing.part_bytes)),
        gaps_(slicing.gaps),
        chunk_tiles_(settled(slicing.chunk_tiles)),
        chunk_bytes_(settled(slicing.chunk_bytes)),
        ring_bytes_(settled(slicing.ring_bytes)) {
    if (!bulk() || !has_buffer) return;
    if (lane_id() < fetching.barriers) barriers()[lane_id()].reset(1);
    // Weights that no other block reads should not push activations and code out of L2.
    uint64_t soon = 0;
    GODWIT_SM90("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(soon));
    GODWIT_SM90("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(eviction_));
    if (fetching.read_once) eviction_ = soon;
    asm volatile("" : "+l"(eviction_));
    __syncwarp();
  }

  /// Says where the `count` tokens will be, which have `cols` columns.
  __device__ void aim(const BFloat16* tokens, int cols, int count) {
    // Absent tokens repeat the last one.
    x_ = settled_shared(tokens + min(lane_id() % 8, count - 1) * token_stride(cols) +
                        first_tile_ * kTileCols + lane_id() / 8 * 8);
  }

  /// Fills the ring, with one request of the block every `turn_cycles`.
  __device__ void start(const std::byte* strip, int turn_cycles = 0) {
    source_ = strip + (offset_ << gaps_);
    uint32_t due = uint32_t(clock()) + turn_cycles * warp_;
    Barrier* barrier = barriers();
#pragma unroll 1
    for (int at = 0; at < ring_bytes_; at += chunk_bytes_) {
      while (unrequested_ > 0 && int(due - uint32_t(clock())) > 0) __nanosleep(32);
      due += turn_cycles * fetching_.warps;
      request(buffer_ + at, *barrier++);
    }
    if (warp_ == 0) let_next_kernel_start();
  }

  /// The same before the wait.
  __device__ void start_early(const std::byte* strip) { start(strip, fetching_.turn_cycles); }

  /// Leaves the product in the warp's buffer: see StripSums.
  __device__ void multiply() {
    Sums chains[2] = {};
    float growth = 1;
    Formats::with(static_cast<WeightType>(type_), [&]<class F>(F) {
      growth = 1 / kShrink<F>;
      multiply_chunks<F>(chains);
    });
    __syncwarp();
    float* to = reinterpret_cast<float*>(buffer_) + sum_col(0) * kStripRows + sum_row(0);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      to[j % 2 * kStripRows + j / 2 * 8] = (chains[0][j] + chains[1][j]) * growth;
    }
  }

  /// Comes before another stream takes the same buffer.
  __device__ void close() const {
    if (bulk()) {
      if (lane_id() < fetching_.barriers) {
        GODWIT_SM90("mbarrier.inval.shared.b64 [%0];" ::"r"(
            shared_address(barriers() + lane_id())) : "memory");
      }
      GODWIT_SM90("fence.proxy.async.shared::cta;" :: : "memory");
    }
    __syncwarp();
  }

 private:
  __device__ bool bulk() const { return Formats::kUsual || fetching_.bulk; }

  __device__ Barrier* barriers() const {
    return reinterpret_cast<Barrier*>(buffer_ - Fetching::kBarrierBytes);
  }

  template <class F>
  __device__ void multiply_chunks(Sums (&chains)[2]) {
    Barrier* barrier = barriers();
    int at = 0;
    int lap = 0;
    // Or what every format derives from the lane would be worked out ahead of the switch.
    const int lane = settled(lane_id());
#pragma unroll 1
    while (tiles_ > 0) {
      await(*barrier, lap);
      const int tiles = min(tiles_, chunk_tiles_);
      for_each_tile<F>(buffer_ + at, tiles, lane, [&](auto shrink) {
        const Fragment b[2] = {load_matrices(x_), load_matrices(x_ + 32)};
        TileSteps a;
        shrink(a);
#pragma unroll
        for (int step = 0; step < 4; ++step) {
          mma_bf16(chains[step % 2], a[step], b[step / 2][step % 2 * 2],
                   b[step / 2][step % 2 * 2 + 1]);
        }
        x_ += kTileCols;
      });
      tiles_ -= tiles;
      if (tiles_ == 0) break;
      if (unrequested_ > 0 || !bulk()) {
        __syncwarp();
        request(buffer_ + at, *barrier);
      }
      ++barrier;
      at += chunk_bytes_;
      if (at == ring_bytes_) at = 0, barrier = barriers(), ++lap;
    }
  }

  /// Asks for the next chunk, if there is one.
  __device__ void request(std::byte* to, Barrier& barrier) {
    const int bytes = min(unrequested_, chunk_bytes_);
    if (bulk()) [[likely]] {
      if (bytes > 0) {
        GODWIT_SM90(
            "{.reg .pred p; elect.sync _|p, -1;"
            "@p mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;"
            "@p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
            " [%0], [%1], %2, [%3], %4;}" ::"r"(shared_address(to)),
            "l"(source_), "r"(bytes), "r"(shared_address(&barrier)), "l"(eviction_) : "memory");
      }
    } else {
#pragma unroll 1
      for (int i = lane_id() * 16; i < bytes; i += kWarp * 16) copy_async(to + i, source_ + i);
      commit_copies();
    }
    source_ += chunk_bytes_ << gaps_;
    unrequested_ -= chunk_bytes_;
  }

  __device__ void await(Barrier& barrier, int lap) const {
    if (bulk()) [[likely]] {
      return barrier.wait(lap);
    }
    if (ring_bytes_ > chunk_bytes_) {
      await_copies<1>();
    } else {
      await_copies<0>();
    }
    __syncwarp();
  }

  const Fetching& fetching_;
  std::byte* buffer_;
  int warp_, type_, first_tile_, tiles_, offset_, unrequested_, gaps_;
  int chunk_tiles_, chunk_bytes_, ring_bytes_;
  uint64_t eviction_ = 0;
  const std::byte* source_ = nullptr;
  const BFloat16* x_ = nullptr;
};

/// One row of the products that neighbouring warps left, to be read after a barrier.
class StripSums {
 public:
  __device__ StripSums(const Fetching& fetching, int first_warp, int token, int row)
      : stride_(fetching.warp_stride),
        first_(settled_shared(warp_buffer(fetching, first_warp) +
                              (token * kStripRows + row) * sizeof(float))) {}

  __device__ float of(int warp) const {
    return *reinterpret_cast<const float*>(first_ + warp * stride_);
  }

  /// Of `count` warps, which are at most kMost.
  template <int kMost>
  __device__ float total(int count = kMost, int first = 0) const {
    float sum = of(first);
#pragma unroll
    for (int i = 1; i < kMost; ++i) sum += i < count ? of(first + i) : 0;
    return sum;
  }

  __device__ void skip_tokens(int count) { first_ += count * kStripRows * sizeof(float); }

 private:
  int stride_;
  const std::byte* first_;
};

}  // namespace godwit::cuda
