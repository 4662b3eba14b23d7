#version 460
// Makes the rows of f16 queries that rank_blocks_matrices.comp reads. A workgroup takes a row, and
// a thread eight elements. Latency bounds it.

#include "lib/shader.glsl"

#include "args/selector.h"
#include "lib/reduce.glsl"
#include "lib/ranks.glsl"
#include "lib/halved.glsl"

ARGUMENTS(HalveQueriesArgs);

void main() {
  const int row = group_index(), first = 8 * thread_index();
  const int64_t head =
      int64_t(row) * args.row_stride + int64_t(first / kMatrixDim) * args.head_stride;
  const mat2x4 octet = load_octet(args.q.type, advance(args.q.data, head, float_bytes(args.q.type)),
                                  first % kMatrixDim);
  const int exponent = row_exponent(args.q.type, octet);
  WordQuads to = WordQuads(advance(args.halves, row, 2 * kHalvedRowSize));
  to.at[thread_index()] = halved(octet, exponent);
  if (thread_index() == 0) to.at[kThreads] = uvec4(exponent);
}
