// The part of a prefill product that a workgroup takes: kTileOutputs rows of weights, by
// consecutive tokens or by some of those that chose one expert. Neighbouring workgroups share their
// tokens.

#include "args/linear.h"
#include "lib/weights.glsl"

layout(constant_id = 1) const int kFormat = kF32;
layout(constant_id = 2) const int kOutput = kF32;

ARGUMENTS(MatmulArgs);
ARRAY_OF(ExpertTiles, ExpertTile, 4);

struct Tile {
  Address weights;  // its first row
  int first_output;
  int outputs;
  int first_token;
  int tokens;  // none in a tile that is left over
};

bool is_grouped() { return args.groups.tiles != kAbsent; }

Tile find_tile(int most_tokens, int most_outputs) {
  const int columns = ceil_div(args.weights.rows, most_outputs);
  const int index = group_index() / columns;
  Tile tile;
  tile.first_output = group_index() % columns * most_outputs;
  tile.outputs = min(args.weights.rows - tile.first_output, most_outputs);
  tile.first_token = index * most_tokens;
  tile.tokens = min(args.rows - tile.first_token, most_tokens);
  Address weights = args.weights.data;
  if (is_grouped()) {
    const ExpertTile chosen = ExpertTiles(args.groups.tiles).at[index];
    weights = ConstAddresses(weights).at[chosen.expert];
    tile.first_token = chosen.first;
    tile.tokens = chosen.count;
  }
  tile.weights = advance(weights, tile.first_output, args.weights.row_bytes);
  return tile;
}

Address weight_row(Tile tile, int row) { return tile.weights + uint(row * args.weights.row_bytes); }

// A token past the tile's last stands for that one.
int output_row(Tile tile, int token) {
  const int index = tile.first_token + min(token, tile.tokens - 1);
  return is_grouped() ? ConstInts(args.groups.choices).at[index] : index;
}

int input_row(Tile tile, int token) { return output_row(tile, token) / args.uses; }
