#version 460
// The gated delta rule, token by token in both phases. Without tensor cores, chunks would cost as
// many multiplications as this does.
// Mapping:  a workgroup owns 32 columns of one head's state for a whole run. A team of lanes keeps
//           two of them in registers, so a token's sums are shuffles and need no barrier.
// Staging:  16 tokens at a time pass through shared memory. Each team normalises one, and fetches
//           its next while the workgroup steps through these.
// Roofline: decoding is bound by the state's bytes, and a lone sequence of 48 heads makes 192
//           workgroups. Prefill is bound by four instructions for each element of state and token.

#include "lib/shader.glsl"

#include "lib/optional.glsl"
#include "lib/quads.glsl"
#include "lib/reduce.glsl"

layout(constant_id = 2) const int kKeyDim = 128;
layout(constant_id = 3) const int kValueDim = 128;
layout(constant_id = 4) const int kLanes = 8;  // of a team
layout(constant_id = 5) const bool kSnapshots = false;
layout(constant_id = 6) const int kJournalRows = 0;
layout(constant_id = 7) const int kKeyHeads = 1;
layout(constant_id = 8) const int kValueHeads = 1;
layout(constant_id = 9) const bool kIsTiled = false;

#include "lib/delta.glsl"

const int kColumns = 2 * kDeltaTeams;
const int kKeyQuads = (kKeyDim + 4 * kLanes - 1) / (4 * kLanes);  // of a lane
const int kValueQuads = kColumns / 4 / kLanes;

ARGUMENTS(GatedDeltaArgs);
ARRAY_OF(FloatPairs, vec2, 8);

shared vec4 queries[kDeltaTeams][kKeyQuads * kLanes];
shared vec4 keys[kDeltaTeams][kKeyQuads * kLanes];
shared vec2 values[kDeltaTeams][kDeltaTeams];
shared vec4 gates[kDeltaTeams];  // the decay, the share of the error that is written, and q . k
shared int snapshot_slots[kDeltaTeams];

int team, lane, head, first_column;
vec2 state[4 * kKeyQuads];

// This lane's part of its team's next token, as stored.
vec4 next_query[kKeyQuads], next_key[kKeyQuads], next_value[kValueQuads];
vec2 next_gates;
int next_snapshot_slot;

int quad_of(int i) { return i * kLanes + lane; }

vec2 load_pair(Address vector) {
  const int col = first_column + 2 * team;
  if (kWholeQuads) return FloatPairs(vector).at[min(col, kValueDim - 2) >> 1];
  return vec2(Floats(vector).at[min(col, kValueDim - 1)],
              Floats(vector).at[min(col + 1, kValueDim - 1)]);
}

void store_pair(Address vector, vec2 pair) {
  const int col = first_column + 2 * team;
  if (kValueDim % kColumns != 0 && col >= kValueDim) return;
  if (kWholeQuads) {
    FloatPairs(vector).at[col >> 1] = pair;
  } else {
    Floats(vector).at[col] = pair.x;
    if (col + 1 < kValueDim) Floats(vector).at[col + 1] = pair.y;
  }
}

int key_of(int i) { return 4 * quad_of(i / 4) + i % 4; }
bool has_key(int i) { return kKeyDim % (4 * kLanes) == 0 || key_of(i) < kKeyDim; }

Address state_row(int slot, int i) {
  const Address rows =
      advance(args.rule.state, int64_t(slot) * kValueHeads + head, 4 * kKeyDim * kValueDim);
  return advance(rows, key_of(i), 4 * kValueDim);
}

void store_state(int slot) {
  [[unroll]] for (int i = 0; i < 4 * kKeyQuads; ++i) {
    if (has_key(i)) store_pair(state_row(slot, i), state[i]);
  }
}

void fetch(int row) {
  const int key_head = kIsTiled ? head % kKeyHeads : head / (kValueHeads / kKeyHeads);
  const Address query = address_at(args.qkv, row, key_head * kKeyDim);
  const Address key = advance(query, kKeyHeads, 4 * kKeyDim);
  const Address value = address_at(args.qkv, row, 2 * kKeyHeads * kKeyDim + head * kValueDim);
  [[unroll]] for (int i = 0; i < kKeyQuads; ++i) {
    next_query[i] = load_quad(query, kKeyDim, 4 * quad_of(i));
    next_key[i] = load_quad(key, kKeyDim, 4 * quad_of(i));
  }
  [[unroll]] for (int i = 0; i < kValueQuads; ++i) {
    next_value[i] = load_quad(value, kValueDim, first_column + 4 * quad_of(i));
  }
  const int gate = row * kValueHeads + head;
  next_gates = vec2(Floats(args.rule.a).at[gate], Floats(args.rule.b).at[gate]);
  if (kSnapshots) next_snapshot_slot = Ints(args.snapshot_slots).at[row];
}

void stage(float decay_rate, float a_bias) {
  vec2 squares = vec2(0);
  float overlap = 0;
  [[unroll]] for (int i = 0; i < kKeyQuads; ++i) {
    squares += vec2(dot(next_query[i], next_query[i]), dot(next_key[i], next_key[i]));
    overlap += dot(next_query[i], next_key[i]);
  }
  overlap = team_sum(overlap, kLanes);
  const vec2 scales = inversesqrt((team_sum(squares, kLanes) + kLengthEpsilon) * vec2(kKeyDim, 1));
  [[unroll]] for (int i = 0; i < kKeyQuads; ++i) {
    queries[team][quad_of(i)] = next_query[i] * scales.x;
    keys[team][quad_of(i)] = next_key[i] * scales.y;
  }
  [[unroll]] for (int i = 0; i < kValueQuads; ++i) {
    values[team][2 * quad_of(i)] = next_value[i].xy;
    values[team][2 * quad_of(i) + 1] = next_value[i].zw;
  }
  if (lane != 0) return;
  gates[team] = vec4(delta_gates(next_gates.x + a_bias, next_gates.y, decay_rate),
                     overlap * scales.x * scales.y, 0);
  if (kSnapshots) snapshot_slots[team] = next_snapshot_slot;
}

Address journal_at(Run run, int position) {
  return entry_at(args.rule.journal, run.slot, position, head, kValueHeads, kValueDim);
}

// These three spell out their rounding, since a compiler may unroll the loop over tokens, and a
// token's bits must not depend on its place in it.
vec2 state_times(vec4 vector[kKeyQuads]) {
  precise vec2 even = vec2(0), odd = vec2(0);
  [[unroll]] for (int i = 0; i < 4 * kKeyQuads; i += 2) {
    even = fma(state[i], vec2(vector[i / 4][i % 4]), even);
    odd = fma(state[i + 1], vec2(vector[i / 4][i % 4 + 1]), odd);
  }
  precise const vec2 sum = even + odd;
  return sum;
}

void learn(float decay, vec4 key[kKeyQuads], vec2 update) {
  [[unroll]] for (int i = 0; i < 4 * kKeyQuads; ++i) {
    precise const vec2 updated = fma(vec2(key[i / 4][i % 4]), update, decay * state[i]);
    state[i] = updated;
  }
}

// Returns the output of the team's first column in even lanes, and of its second in odd ones. The
// query meets the state before the update, so that its shuffles and the key's wait together. What
// the token does to the state also goes to `entry`, unless that is absent.
float take_token(int token, Address entry) {
  vec4 key[kKeyQuads], query[kKeyQuads];
  [[unroll]] for (int i = 0; i < kKeyQuads; ++i) {
    key[i] = keys[token][quad_of(i)];
    query[i] = queries[token][quad_of(i)];
  }
  const vec4 gate = gates[token];
  const bool is_odd = lane % 2 == 1;
  const vec2 expected = team_sum(state_times(key), kLanes), parts = state_times(query);
  precise float recalled =
      (is_odd ? parts.y : parts.x) + subgroupShuffleXor(is_odd ? parts.x : parts.y, 1);
  [[unroll]] for (int step = 2; step < kLanes; step *= 2)
    recalled += subgroupShuffleXor(recalled, step);
  precise const vec2 error = gate.y * fma(vec2(-gate.x), expected, values[token][team]);
  learn(gate.x, key, error);
  if (kJournalRows > 0 && entry != kAbsent) {
    if (lane == 0) FloatPairs(entry).at[(kJournalGrain + first_column) / 2 + team] = error;
    if (first_column + team == 0) {
      [[unroll]] for (int i = 0; i < kKeyQuads; ++i)
        FloatQuads(entry).at[quad_of(i)] = key[i];
      if (lane == 0) Floats(entry).at[decay_column(kValueDim)] = gate.x;
    }
  }
  precise const float result = fma(gate.z, is_odd ? error.y : error.x, gate.x * recalled);
  return result;
}

void replay(Address entry) {
  vec4 key[kKeyQuads];
  [[unroll]] for (int i = 0; i < kKeyQuads; ++i)
    key[i] = FloatQuads(entry).at[quad_of(i)];
  learn(Floats(entry).at[decay_column(kValueDim)], key,
        FloatPairs(entry).at[(kJournalGrain + first_column) / 2 + team]);
}

void main() {
  const int across = ceil_div(kValueDim, kColumns);
  const int run_index = group_index() / across / kValueHeads;
  team = thread_by_subgroup() / kLanes;
  lane = thread_by_subgroup() % kLanes;
  head = group_index() / across % kValueHeads;
  first_column = group_index() % across * kColumns;

  const Run run = Runs(args.rule.runs).at[run_index];
  const int source =
      args.source_slots == kAbsent ? run.slot : Ints(guarded(args.source_slots)).at[run_index];
  const ivec2 positions = state_positions(args.rule.positions, run, run_index);
  const bool is_journaled = kJournalRows > 0 && positions.y <= run.position;
  const int end = run.first_row + run.rows;
  const float decay_rate = Floats(args.rule.decay_rate).at[head];
  const float a_bias = Floats(args.rule.a_bias).at[head];
  [[unroll]] for (int i = 0; i < 4 * kKeyQuads; ++i)
    state[i] = vec2(0);
  if (positions.x > 0) {
    [[unroll]] for (int i = 0; i < 4 * kKeyQuads; ++i) {
      if (has_key(i)) state[i] = load_pair(state_row(source, i));
    }
  }
  fetch(min(run.first_row + team, end - 1));
  for (int position = positions.x; kJournalRows > 0 && position < run.position; ++position) {
    replay(journal_at(run, position));
  }
  if (is_journaled && positions.y > positions.x) store_state(run.slot);

  const int col = first_column + 2 * team + lane;
  Address place = address_at(args.y, run.first_row, head * kValueDim + col);
  for (int first = run.first_row; first < end; first += kDeltaTeams) {
    barrier();
    stage(decay_rate, a_bias);
    barrier();
    if (first + kDeltaTeams + team < end) fetch(first + kDeltaTeams + team);
    for (int token = 0; token < min(kDeltaTeams, end - first); ++token) {
      const int position = run.position + first - run.first_row + token;
      const float result = take_token(token, is_journaled ? journal_at(run, position) : kAbsent);
      if (lane < 2 && col < kValueDim) Floats(place).at[0] = result;
      place = advance(place, args.y.cols, 4);
      if (kSnapshots && snapshot_slots[token] >= 0) store_state(snapshot_slots[token]);
    }
  }
  if (!is_journaled) store_state(run.slot);
}
