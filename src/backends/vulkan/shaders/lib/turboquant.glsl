// The TurboQuant cache of formats/turboquant.h.

#include "lib/optional.glsl"

const int kKeys = 0, kValues = 1;     // turboquant::Side
const int kPolar = 0, kResidual = 1;  // the two rotations

const int kCodesPerWord = 16;

const float kLowest = -3e38;  // the score of a token that is not seen

// The addresses of a token's three parts. Only keys have signs.
struct Record {
  Address codes, signs, norms;
};

Record record_at(Packing packing, Address cache, int side, int head, int token) {
  const int64_t records = int64_t(packing.heads) * packing.capacity;
  const int64_t slot = int64_t(head) * packing.capacity + token;
  const Address signs = advance(cache, records, packing.dim / 4);
  const Address norms = side == kKeys ? advance(signs, records, packing.dim / 8) : signs;
  return Record(advance(cache, slot, packing.dim / 4), advance(signs, slot, packing.dim / 8),
                advance(norms, slot, 4));
}

// The vector's, then its residual's.
vec2 norms_of(Record record) { return unpackHalf2x16(Words(record.norms).at[0]); }

// Of code `i` of a word. A code whose two bits are equal is an outer one.
float centroid_of(Packing packing, uint codes, int i) {
  const float magnitude = ((codes ^ codes >> 1) & 1u << 2 * i) == 0 ? packing.high : packing.low;
  return (codes & 2u << 2 * i) == 0 ? -magnitude : magnitude;
}

int visible_tokens(Packing packing, Sight sight, int row) {
  const int tokens =
      sight.tokens_at == kAbsent ? sight.tokens : Ints(guarded(sight.tokens_at)).at[0];
  return max(clamp(tokens, 0, packing.capacity) - max(sight.hidden - row, 0), 0);
}

int span_start(int span, int short_spans) {
  return min(span, short_spans) * kShortSpanTokens + max(span - short_spans, 0) * kSpanTokens;
}

int count_spans(int tokens, int short_spans) {
  const int early = min(tokens, short_spans * kShortSpanTokens);
  return int(uint(early + kShortSpanTokens - 1) / kShortSpanTokens +
             uint(tokens - early + kSpanTokens - 1) / kSpanTokens);
}
