// The product of decoding, which memory bounds.
//
// Mapping:  a team of kLanes threads, a power of two from 4 up or whole subgroups, takes kOutputs
//           rows of weights and kTokens rows of the input. Its lanes take consecutive octets of
//           those rows, so loads coalesce, each weight serves every token and each input kOutputs
//           weights. A workgroup's rows of weights are its slots.
// Latency:  a lane fetches kSteps octets of each row before it uses any, and most rows need just
//           one such turn.
// Order:    a lane adds its octets one by one, shuffles add the lanes of a subgroup, and total()
//           adds the subgroups. It depends on kLanes alone.
// Roofline: about 4 instructions for each weight, where an H100 has time for 10 at 8 bits.
//
// The shader has the argument `rows`. It defines weight_row() and input_octet(), calls
// start_product() and later multiply(), and reads total(). A thread takes few octets, so what it
// does only once matters too: a division by a variable costs as much as an octet.

#include "lib/reduce.glsl"
#include "lib/weights.glsl"

layout(constant_id = 3) const int kTokens = 1;
layout(constant_id = 4) const int kEvenFormat = kF32;
layout(constant_id = 5) const int kOddFormat = kF32;
layout(constant_id = 6) const int kLanes = 4;
layout(constant_id = 7) const int kSteps = 1;
layout(constant_id = 8) const bool kIsOneTurn = false;  // exactly
layout(constant_id = 9) const int kOutputs = 4;

const int kSlots = kThreads / kLanes * kOutputs;

Address weight_row(int slot);
mat2x4 input_octet(int token, uint col, bool counts);

// A token's sums are one for each output and, if asked for, that of the input's squares.
const int kSums = kOutputs + 1;
shared float partial_sums[kTokens * kSums][kThreads / 4];

// Neighbouring workgroups take the same weights for different tokens, and share them in the cache.
uint token_groups = uint(args.rows + kTokens - 1) / kTokens;
int weight_group = int(group_index() / token_groups);
int first_row = int(group_index() - weight_group * token_groups) * kTokens;
int token_count = min(args.rows - first_row, kTokens);

// A token past the last stands for that one.
int row_of(int token) { return first_row + min(token, token_count - 1); }

// The sum of the squares of the input. A shader that wants it adds each octet that `counts`.
float squares[kTokens];

// Which columns of the weights take part, and the codebooks of the even and the odd slots.
struct Product {
  uint first_col, cols;
  Address even_codebook, odd_codebook;
};

Address weight_rows[kOutputs];
Fetched fetched[kSteps * kOutputs];

int format_of(int slot) {
  return kEvenFormat != kOddFormat && slot % 2 == 1 ? kOddFormat : kEvenFormat;
}

Address codebook_of(Product product, int slot) {
  return slot % 2 == 1 ? product.odd_codebook : product.even_codebook;
}

uint col_of(uint turn, int step) {
  return ((turn * kSteps + step) * kLanes + uint(thread_by_subgroup()) % kLanes) * 8;
}

// An octet past the last stands for that one, and does not count.
uint clamped(Product product, uint col) { return kIsOneTurn ? col : min(col, product.cols - 8); }

void fetch_turn(Product product, uint turn) {
  [[unroll]] for (int i = 0; i < kSteps * kOutputs; ++i) {
    const int slot = i % kOutputs;
    const uint col = kIsOneTurn ? col_of(0, 0) : clamped(product, col_of(turn, i / kOutputs));
    const uint ahead = kIsOneTurn ? i / kOutputs * kLanes * 8 : 0;
    fetched[i] = fetch_octet(format_of(slot), weight_rows[slot], product.first_col + col, ahead,
                             codebook_of(product, slot));
  }
}

// Sends for the first weights, and does not wait for them.
void start_product(Product product) {
  [[unroll]] for (int i = 0; i < kOutputs; ++i)
    weight_rows[i] = weight_row(int(uint(thread_by_subgroup()) / kLanes) * kOutputs + i);
  fetch_turn(product, 0);
}

float sums[kTokens * kSums];

// To save registers, a compiler would put off each load until its use, and the thread would wait
// for memory again and again. So a turn's arithmetic is made to depend on all of its weights.
void await_turn() {
  uint bits = 0;
  [[unroll]] for (int i = 0; i < kSteps * kOutputs; ++i)
    bits |= fetched[i].low.x | fetched[i].low.z | fetched[i].high.x;
  hidden_zero &= bits;
}

void add_step(Product product, uint turn, int step) {
  const uint col = col_of(turn, step);
  const bool counts = kIsOneTurn || col < product.cols;
  mat2x4 x[kTokens];
  [[unroll]] for (int t = 0; t < kTokens; ++t)
    x[t] = input_octet(t, clamped(product, col), counts);
  [[unroll]] for (int i = 0; i < kOutputs; ++i) {
    const Levels weights =
        levels_of(format_of(i), fetched[step * kOutputs + i], codebook_of(product, i));
    [[unroll]] for (int t = 0; t < kTokens; ++t) {
      const float sum = add_products(sums[t * kSums + i], weights, x[t]);
      sums[t * kSums + i] = counts ? sum : sums[t * kSums + i];
    }
  }
}

void multiply(Product product, bool with_squares) {
  [[unroll]] for (int i = 0; i < kTokens * kSums; ++i)
    sums[i] = 0;
  [[unroll]] for (int t = 0; t < kTokens; ++t)
    squares[t] = 0;
  for (uint turn = 0;; fetch_turn(product, turn)) {
    await_turn();
    [[unroll]] for (int step = 0; step < kSteps; ++step)
      add_step(product, turn, step);
    if (kIsOneTurn || ++turn * kSteps * kLanes * 8 >= product.cols) break;
  }

  [[unroll]] for (int t = 0; t < kTokens; ++t)
    sums[t * kSums + kOutputs] = squares[t];
  const uint thread = thread_by_subgroup();
  const uint span = min(kLanes, gl_SubgroupSize);
  [[unroll]] for (int step = 1; step < span; step *= 2) {
    [[unroll]] for (int i = 0; i < kTokens * kSums; ++i) {
      if (with_squares || i % kSums < kOutputs) sums[i] += subgroupShuffleXor(sums[i], step);
    }
  }
  if (thread % span == 0) {
    [[unroll]] for (int i = 0; i < kTokens * kSums; ++i) {
      if (with_squares || i % kSums < kOutputs) partial_sums[i][thread / span] = sums[i];
    }
  }
  barrier();
}

float team_total(int team, int sum) {
  const int parts = max(kLanes / int(gl_SubgroupSize), 1);
  precise float result = 0;
  [[unroll]] for (int i = 0; i < parts; ++i)
    result += partial_sums[sum][team * parts + i];
  return result;
}

float total(int slot, int token) {
  return team_total(slot / kOutputs, token * kSums + slot % kOutputs);
}

float total_squares(int token) { return team_total(0, token * kSums + kOutputs); }
