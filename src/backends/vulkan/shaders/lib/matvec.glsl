// The product of decoding, which memory bounds.
//
// Mapping:  a team of kLanes threads, a power of two from 4 up or whole subgroups, takes kOutputs
//           rows of weights and kTokens rows of the input. Its lanes take consecutive octets of
//           those rows, so loads coalesce, each weight serves every token and each input kOutputs
//           weights. It may go on to more rows of weights in later rounds, and then keeps the
//           input in registers. A workgroup's rows of weights are its slots.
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
layout(constant_id = 10) const int kRows = 0;    // args.rows, or 0 if it varies
layout(constant_id = 11) const int kRounds = 1;  // more only for one token and one turn
layout(constant_id = 12) const int kSpan = 4;    // the lanes of a team that share a subgroup

const int kTeamSlots = kRounds * kOutputs;
const int kSlots = kThreads / kLanes * kTeamSlots;

Address weight_row(int slot);
mat2x4 input_octet(int token, uint col, bool counts);

shared float partial_sums[kTokens * kTeamSlots][kThreads / kSpan];
shared float partial_squares[kTokens][kThreads / kSpan];

// Neighbouring workgroups take the same weights for different tokens, and share them in the cache.
int row_count = kRows > 0 ? kRows : args.rows;
uint token_groups = uint(row_count + kTokens - 1) / kTokens;
int weight_group = int(group_index() / token_groups);
int first_row = kRows == 1 ? 0 : int(group_index() - weight_group * token_groups) * kTokens;
int token_count = kTokens == 1 ? 1 : min(row_count - first_row, kTokens);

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

void start_round(Product product, int round) {
  const uint team = uint(thread_by_subgroup()) / kLanes;
  [[unroll]] for (int i = 0; i < kOutputs; ++i)
    weight_rows[i] = weight_row(int(team * kRounds + round) * kOutputs + i);
  fetch_turn(product, 0);
}

// Sends for the first weights, and does not wait for them.
void start_product(Product product) { start_round(product, 0); }

const int kSums = kTokens * kOutputs;

Fetched arrived[kSteps * kOutputs];
mat2x4 kept_input[kSteps];
float sums[kSums];

// To save registers, a compiler would put off each load until its use, and the thread would wait
// for memory again and again. So a turn's arithmetic is made to depend on all of its weights.
void await_turn() {
  uint bits = 0;
  [[unroll]] for (int i = 0; i < kSteps * kOutputs; ++i) {
    arrived[i] = fetched[i];
    bits |= fetched[i].low.x | fetched[i].low.z | fetched[i].high.x;
  }
  hidden_zero &= bits;
}

void add_step(Product product, uint turn, int step) {
  const uint col = col_of(turn, step);
  const bool counts = kIsOneTurn || col < product.cols;
  mat2x4 x[kTokens];
  [[unroll]] for (int t = 0; t < kTokens; ++t)
    x[t] = kRounds > 1 ? kept_input[step] : input_octet(t, clamped(product, col), counts);
  [[unroll]] for (int i = 0; i < kOutputs; ++i) {
    const Levels weights =
        levels_of(format_of(i), arrived[step * kOutputs + i], codebook_of(product, i));
    [[unroll]] for (int t = 0; t < kTokens; ++t) {
      const float sum = add_products(sums[t * kOutputs + i], weights, x[t]);
      sums[t * kOutputs + i] = counts ? sum : sums[t * kOutputs + i];
    }
  }
}

// Adds each sum over the lanes of a span. While a lane has several, it trades half of them for its
// partner's part of the rest, so it ends with sums of its own after few shuffles.
void share_sums(int round) {
  const uint thread = thread_by_subgroup();
  [[unroll]] for (int step = 1; step < kSpan; step *= 2) {
    const bool is_high = (thread & step) != 0;
    if (step >= kSums) sums[0] += subgroupShuffleXor(sums[0], step);
    [[unroll]] for (int i = 0; i < kSums / 2; ++i) {
      if (2 * i * step >= kSums || step >= kSums) continue;
      const float low = sums[2 * i], high = sums[min(2 * i + 1, kSums - 1)];
      sums[i] = (is_high ? high : low) + subgroupShuffleXor(is_high ? low : high, step);
    }
  }
  [[unroll]] for (int i = 0; i * kSpan < kSums; ++i) {
    const uint sum = i * kSpan + thread % kSpan;
    const uint place = sum / kOutputs * kTeamSlots + round * kOutputs + sum % kOutputs;
    if (sum < kSums) partial_sums[place][thread / kSpan] = sums[i];
  }
}

void clear_sums() {
  [[unroll]] for (int i = 0; i < kSums; ++i)
    sums[i] = 0;
}

void add_turn(Product product, uint turn) {
  [[unroll]] for (int step = 0; step < kSteps; ++step)
    add_step(product, turn, step);
}

void take_turns(Product product) {
  clear_sums();
  for (uint turn = 0;; fetch_turn(product, turn)) {
    await_turn();
    add_turn(product, turn);
    if (kIsOneTurn || ++turn * kSteps * kLanes * 8 >= product.cols) break;
  }
  share_sums(0);
}

// The last round fetches its own weights again, as a condition there costs a quarter more
// registers.
void take_rounds(Product product) {
  [[unroll]] for (int step = 0; step < kSteps; ++step)
    kept_input[step] = input_octet(0, col_of(0, step), true);
  await_turn();
  [[dont_unroll]] for (int round = 0; round < kRounds; ++round) {
    start_round(product, min(round + 1, kRounds - 1));
    clear_sums();
    add_turn(product, 0);
    share_sums(round);
    await_turn();
  }
}

void multiply(Product product, bool with_squares) {
  [[unroll]] for (int t = 0; t < kTokens; ++t)
    squares[t] = 0;
  if (kRounds > 1) {
    take_rounds(product);
  } else {
    take_turns(product);
  }
  if (with_squares) {
    const uint thread = thread_by_subgroup();
    [[unroll]] for (int t = 0; t < kTokens; ++t) {
      const float sum = team_sum(squares[t], kSpan);
      if (thread % kSpan == 0) partial_squares[t][thread / kSpan] = sum;
    }
  }
  barrier();
}

const int kSpans = kLanes / kSpan;

// `index` counts the team's slots for each token in turn.
float team_total(uint team, uint index) {
  precise float result = 0;
  [[unroll]] for (int i = 0; i < kSpans; ++i)
    result += partial_sums[index][team * kSpans + i];
  return result;
}

float total(uint slot, uint token) {
  return team_total(slot / kTeamSlots, token * kTeamSlots + slot % kTeamSlots);
}

float total_squares(int token) {
  precise float result = 0;
  [[unroll]] for (int i = 0; i < kSpans; ++i)
    result += partial_squares[token][i];
  return result;
}
