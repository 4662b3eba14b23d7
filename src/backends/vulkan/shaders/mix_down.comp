#version 460
// MixStreams in decoding, first half: the products with `down` or `inject`, mapped as
// lib/matvec.glsl says. These matrices have few rows, so a workgroup takes the columns of one
// stream. It also finds that stream's norm as it goes, and applies it to the sums.

#include "lib/shader.glsl"

#include "args/mix_streams.h"

ARGUMENTS(MixDownArgs);

#include "lib/matvec.glsl"
#include "lib/streams.glsl"

int stream = weight_group % kStreams;
int first_col = stream * args.streams.width;
int first_output = weight_group / kStreams * kSlots;

Address weight_row(int slot) {
  const int row = min(first_output + slot, args.weights.rows - 1);
  return advance(args.weights.data, row, args.weights.row_bytes);
}

mat2x4 input_octet(int token, uint col, bool counts) {
  const int row = row_of(token);
  precise mat2x4 x = load_octet(kF32, stream_address(row, stream), col);
  if (kHasUpdate) x += load_octet(kF32, update_address(row), col) * update_weight(row, stream);
  if (counts) squares[token] = add_products(squares[token], x, x);
  return matrixCompMult(x, load_octet(kF32, args.streams.gain, first_col + col));
}

void main() {
  const Address codebook = args.weights.codebook;
  const Product product = Product(first_col, args.streams.width, codebook, codebook);
  start_product(product);
  multiply(product, true);

  for (int i = thread_index(); i < token_count * kSlots; i += kThreads) {
    const int token = i / kSlots;
    const int slot = i % kSlots;
    const int term = first_output + slot;
    if (term >= args.weights.rows) continue;
    precise const float mean = total_squares(token) / args.streams.width + args.streams.epsilon;
    const float scale = inversesqrt(mean);
    Floats terms = Floats(row_address(args.terms, (first_row + token) * kStreams + stream));
    terms.at[args.first_term + term] = scale * total(slot, token);
    if (args.first_term + term == 0) terms.at[args.terms.cols - 1] = scale;
  }
}
