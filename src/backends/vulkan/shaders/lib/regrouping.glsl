// Makes the layout of args/regrouping.h.

// The 16 bits at `place` in a block as files store it. The shader defines it.
uint stored_short(uint block, uint place);

uint stored_codes(uint block, uint word) {
  return stored_short(block, 1 + 2 * word) | stored_short(block, 2 + 2 * word) << 16;
}

uint regrouped_word(Regrouping shape, uint index) {
  const uint row = index / shape.row_words, in_row = index % shape.row_words;
  const uint group_words = kScaleWords + kGroupBlocks * shape.code_words;
  const uint first = row * shape.row_blocks + in_row / group_words * kGroupBlocks;
  const uint place = in_row % group_words;
  if (place < kScaleWords) {
    const uint last = (row + 1) * shape.row_blocks - 1;
    return stored_short(min(first + 2 * place, last), 0) |
           stored_short(min(first + 2 * place + 1, last), 0) << 16;
  }
  const uint block = first + (place - kScaleWords) / shape.code_words;
  const uint word = (place - kScaleWords) % shape.code_words;
  if (shape.code_words == 8) return stored_codes(block, word) ^ 0x80808080u;
  const uvec2 bytes =
      uvec2(stored_codes(block, word % 2 * 2), stored_codes(block, word % 2 * 2 + 1));
  const uvec2 nibbles = bytes >> word / 2 * 4 & 0x0f0f0f0fu;
  return nibbles.x | nibbles.y << 4;
}
