// Prefill attention on Hopper over a compressed cache. attention_tile.cuh has its products.
//
// Mapping:  a team of resident blocks takes neighbouring tiles of one run and cache head, and then
//           the next such set. In a block, one warpgroup supplies the keys and another the values.
//           Three of its warps take turns with the whole team's at unpacking rows into the team's
//           relay. The fourth copies each step from there into the block's ring, or half a step
//           into a partner's too. The last steps, in the exact window, differ from tile to tile, so
//           all four warps unpack those straight into the ring.
// Sync:     two counts for each slot of the relay. Blocks start in order and teams never meet, so a
//           team whose last blocks must wait for a multiprocessor holds up no other.
// Roofline: the products', which leave no room for the 1,200 instructions that each scheduler would
//           need to unpack a step. Nor can a cluster share those out: a multiprocessor sends 18
//           bytes in a cycle, and so half a step in 1,800. Through L2 each row is sent once.
#include "backends/cuda/attention_relay.cuh"
#include "backends/cuda/attention_tile.cuh"

namespace godwit::cuda::tiled_attention {
namespace {

constexpr int kThreads = 4 * kWarpgroup;
constexpr int kSideWarps = 4, kUnpackers = 3;
constexpr int kTurnPasses = 4;
constexpr int kFewestMembers = 4;  // which bounds the memory of all the relays
static_assert(kStepKeys == 1 << kRecordPageShift);

/// The steps that hold no token of the exact window, and so look the same from any later position.
__device__ int settled_steps(const Viewer& viewer) {
  return max(viewer.last_coded + 1, 0) / kStepKeys;
}

/// A block's part in one set of tiles.
struct Job {
  Tile tile;
  Viewer own, team;  ///< from their last positions
};

/// Cuts a run's queries into sets of a tile for each member, and deals those out.
struct Teams : WindowTiles<kTileQueries> {
  int members, end_position;

  __host__ __device__ int sets(int rows, int runs) const {
    return WindowTiles::count(rows, runs) / members + runs;
  }
  __device__ int count(int rows, int runs) const { return sets(rows, runs) * members; }

  __device__ int team() const { return blockIdx.x / members; }
  __device__ int member() const { return blockIdx.x % members; }

  /// A run's longest tiles go first, and are dealt to and fro so that the teams end together.
  template <int kPartners, class Visit>
  __device__ void for_each_job(const Attention& op, Visit visit) const {
    const int jobs = used_sets(op.table) * op.keys.heads;
#pragma unroll 1
    for (int round = 0;; ++round) {
      const int teams = gridDim.x / members, heads = op.keys.heads;
      const int job = jobs - 1 - round * teams - (round % 2 == 0 ? team() : teams - 1 - team());
      if (job < 0) return;
      const int first = job / heads * members;
      const RunTiles tiles(op.table, *this, first, end_position);
      const auto viewer = [&](int last) {
        return Viewer(op.exact.window, tiles.run, last, job % heads);
      };
      const Tile tile(tiles, first + member(), job % heads, kPartners);
      visit(Job{tile, viewer(tile.last_position), viewer(tiles.last_position(first, members))});
    }
  }

 private:
  /// Without the last run's spare ones, which would unbalance the deal.
  __device__ int used_sets(const RowTable& table) const {
    const RunTiles last(table, *this, count(table.row_count, table.run_count) - 1, end_position);
    return ceil_div(last.first_tile + (last.queries > 0 ? used(last.run, last.queries) : 0),
                    members);
  }
};

/// A warp unpacks kPasses passes of rows from token `first` on, and again after every `stride`
/// tokens until `end`. Each time it calls claim(step) for where they go, and then publish(step).
template <int kDim, int kPasses, class Claim, class Publish>
__device__ void unpack_turns(const Attention& op, const Viewer& viewer, Side side, int first,
                             int end, int stride, Claim claim, Publish publish) {
  using Share = RowShare<kDim>;
  if (first >= end) return;
  const ChunkReader<kDim> reader(op, side == kKeySide);
  const auto page_of = [&](int token) {
    return viewer.page(op.table, min(token, viewer.position));
  };
  int token = first + Share::row();
  uint32_t page = page_of(token);
  auto chunk = reader.load(viewer, page, token);
#pragma unroll 1
  for (; first < end; first += stride) {
    const int next = token + stride;
    const uint32_t next_page = page_of(next);
    Buffer<kDim>* to;
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      const ChunkPieces made = reader.unpack(viewer, chunk, token);
      const uint32_t row = uint32_t(token) % kStepKeys;
      token += Share::kPassRows;
      if (pass + 1 == kPasses) token = next, page = next_page;
      chunk = reader.load(viewer, page, token);
      if (pass == 0) to = &claim(first / kStepKeys);
#pragma unroll
      for (int i = 0; i < 4; ++i) *to->at(row, Share::piece(i)) = made.pieces[i];
    }
    publish(first / kStepKeys);
  }
}

/// One side's warpgroup.
template <int kDim, int kPartners>
class Supplier {
 public:
  __device__ Supplier(const Attention& op, const Teams& teams, Relay<kDim>* relays,
                      Shared<kDim>& shared, Side side)
      : op_(op),
        teams_(teams),
        relay_(relays[2 * teams.team() + side]),
        side_(side),
        ring_(shared, side) {}

  __device__ void supply(const Job& job) {
    const int relayed = settled_steps(job.team), copied = settled_steps(job.own);
    // The two warps that copy have different schedulers.
    const int role = uniform((warp_id() + 2 * side_) % kSideWarps);
    if (role < kUnpackers) {
      unpack_into_relay(job.team, relayed, role);
      ring_.advance(copied);
    } else {
      copy_from_relay(copied, relayed);
    }
    relayed_before_ += relayed;
    // A wait for a buffer can be no more than a lap ahead of the copies.
    asm volatile("bar.sync %0, %1;" ::"r"(3 + side_), "n"(kWarpgroup) : "memory");
    unpack_into_ring(job.own, copied, job.tile.steps(), role);
  }

 private:
  static constexpr int kTurnRows = kTurnPasses * RowShare<kDim>::kPassRows;
  static constexpr int kStepTurns = kStepKeys / kTurnRows;

  __device__ uint32_t slot_of(int step) const { return (relayed_before_ + step) % relay_.kSlots; }
  __device__ uint32_t lap_of(int step) const { return (relayed_before_ + step) / relay_.kSlots; }

  __device__ void unpack_into_relay(const Viewer& viewer, int steps, int role) const {
    const int members = teams_.members;
    const auto claim = [&](int step) -> Buffer<kDim>& {
      const Progress& copied = relay_.counts.copied[slot_of(step)];
      for (int due; (due = lap_of(step) * members - copied.read()) > 0;) {
        __nanosleep(due > members ? 2000 : 200);  // longer while it is more than a lap away
      }
      return relay_.slots[slot_of(step)];
    };
    unpack_turns<kDim, kTurnPasses>(
        op_, viewer, side_, (role * members + teams_.member()) * kTurnRows, steps * kStepKeys,
        kUnpackers * members * kTurnRows, claim,
        [&](int step) { relay_.counts.written[slot_of(step)].add_after_writes(); });
  }

  /// For one warp, which lets the steps after `copied` go by. Lane i looks after slot i, so that
  /// one trip to L2 can find several steps written.
  __device__ void copy_from_relay(int copied, int steps) {
    uint32_t written = 0;
    Cursor<kDim> last = ring_;
    const auto give_back = [&](int step) {
      if (step < copied) last.await_filled();
      if (lane_id() == slot_of(step)) relay_.counts.copied[lane_id()].add();
    };
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const uint32_t slot = slot_of(step);
      while (__shfl_sync(kAllLanes, written, slot) < (lap_of(step) + 1) * kStepTurns) {
        written = relay_.counts.written[lane_id()].read();
      }
      if (step < copied) start_copy(slot);
      if (step > 0) give_back(step - 1);
      last = ring_;
      if (step < copied) ring_.advance();
    }
    if (steps > 0) give_back(steps - 1);
  }

  __device__ void start_copy(uint32_t slot) {
    ring_.await_drained();
    if (lane_id() < kSideWarps) ring_.filled().arrive_expecting(sizeof(Buffer<kDim>) / kSideWarps);
    if (lane_id() != slot) return;
    GODWIT_SM90("fence.proxy.async.global;" :: : "memory");
    constexpr int kSlabs = kDim / 64 / kPartners;
    const int first = blockIdx.x % kPartners * kSlabs;
    (kPartners > 1 ? copy_to_pair : copy_bulk)(ring_.buffer().slabs[first],
                                               relay_.slots[slot].slabs[first],
                                               sizeof(Buffer<kDim>) / kPartners, ring_.filled());
  }

  __device__ void unpack_into_ring(const Viewer& viewer, int first_step, int end_step, int role) {
    unpack_turns<kDim, RowShare<kDim>::kPasses>(
        op_, viewer, side_, first_step * kStepKeys + role * (kStepKeys / kSideWarps),
        end_step * kStepKeys, kStepKeys,
        [&](int /*step*/) -> Buffer<kDim>& { return ring_.await_drained(), ring_.buffer(); },
        [&](int /*step*/) {
          __syncwarp();
          if (lane_id() == 0) ring_.filled().arrive();
          ring_.advance();
        });
  }

  const Attention& op_;
  const Teams& teams_;
  Relay<kDim>& relay_;
  Side side_;
  Cursor<kDim> ring_;
  uint32_t relayed_before_ = 0;  ///< steps
};

/// For a block per member of a team, team after team, in clusters of kPartners. That is a constant
/// because a kernel without clusters must not hold a copy between blocks, even one that it skips.
template <int kDim, int kPartners>
__global__ void __launch_bounds__(kThreads, 1)
    attend_records(Attention op, Teams teams, Relay<kDim>* relays, Masks masks) {
  auto& shared = Shared<kDim>::open(kSideWarps, kPartners);
  await_inputs();
  kPartners > 1 ? cluster_sync() : __syncthreads();

  const int warpgroup = uniform(threadIdx.x / kWarpgroup);
  if (warpgroup < 2) {
    wgmma::claim_registers<208>();
    Cursor<kDim> keys(shared, kKeySide), values(shared, kValueSide);
    teams.for_each_job<kPartners>(op, [&](const Job& job) {
      if (job.tile.steps() == 0) return;
      attend<true, kPartners>(op, job.tile, masks, warpgroup, shared.own[warpgroup], keys, values);
    });
  } else {
    wgmma::shed_registers<48>();
    Supplier<kDim, kPartners> supplier(op, teams, relays, shared, Side(warpgroup - 2));
    teams.for_each_job<kPartners>(op, [&](const Job& job) { supplier.supply(job); });
  }
  if (kPartners > 1) {  // neither block may end while the other can still reach it
    cluster_arrive_relaxed();
    cluster_wait();
  }
}

/// Large teams unpack least, but may leave blocks idle in the last set of each run.
int choose_members(const Attention& op, const WindowTiles<kTileQueries>& cut, int multiprocessors,
                   int partners) {
  constexpr double kUnpacking = 1;  // beside the products, for a block alone
  const int runs = op.table.run_count;
  const int tiles = ceil_div(op.table.row_count * cut.per_stretch, cut.rows * runs);
  const auto cost = [&](int members) {
    const int sets = ceil_div(tiles, members) * runs * op.keys.heads;
    return ceil_div(sets, multiprocessors / members) * (1 + kUnpacking / members);
  };
  int best = kFewestMembers;
  for (int members = best; members <= multiprocessors / 2; members += partners) {
    if (cost(members) < cost(best)) best = members;
  }
  return best;
}

template <int kDim, int kPartners>
void launch_teams(const Attention& op, const WindowTiles<kTileQueries>& cut, int end_position,
                  const Masks& masks, Launcher& launcher) {
  const int multiprocessors = launcher.queue().multiprocessors;
  const Teams teams{cut, choose_members(op, cut, multiprocessors, kPartners), end_position};
  const int count = std::min(teams.sets(op.table.row_count, op.table.run_count) * op.keys.heads,
                             multiprocessors / teams.members);
  // A smaller step may have more teams, and must need no more workspace.
  auto* relays = launcher.workspace().take<Relay<kDim>>(2 * (multiprocessors / kFewestMembers));
  launcher.launch(reset<kDim>, {blocks(2 * count), kWarp}, relays);
  launcher.launch(attend_records<kDim, kPartners>,
                  {blocks(count * teams.members), kThreads, sizeof(Shared<kDim>), kPartners}, op,
                  teams, relays, masks);
}

}  // namespace

void attend_in_teams(const Attention& op, int end_position, const Masks& masks,
                     Launcher& launcher) {
  const WindowTiles<kTileQueries> cut(op.exact.window, op.group());
  with_head_size(op.keys.dim, [&]<int kDim> {
    // Partners halve the reads from L2, whose power would slow the clock. They must see the same
    // exact window.
    if constexpr (kDim > 64) {
      if (cut.per_stretch % 2 == 0) {
        return launch_teams<kDim, 2>(op, cut, end_position, masks, launcher);
      }
    }
    launch_teams<kDim, 1>(op, cut, end_position, masks, launcher);
  });
}

}  // namespace godwit::cuda::tiled_attention
