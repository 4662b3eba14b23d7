#include "engine/batcher.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "core/error.h"

namespace godwit {
namespace {

using Stage = Seat::Stage;

/// A job is seated only if this many pages stay free for each that runs, or it would soon be
/// paused.
constexpr int kHeadroomPages = 2;
constexpr double kRestoreSeconds = 0.05;
/// Short prompts go first, but the oldest waits for them no longer than this between its turns.
constexpr double kOldestPatience = TimeShare::kTurnSeconds;
/// Short pieces share a step up to a quarter of a chunk, or this many rows.
constexpr int kSharedStepRows = 256;
/// Pinning memory for a long prompt's snapshots takes half as long as reading it, so the host does
/// that during a step, for this much of the time that the step should take.
constexpr double kPinningShare = 0.8;

}  // namespace

Batcher::Batcher(Engine& engine, const SchedulerOptions& options)
    : engine_(engine),
      log_(options.log),
      cache_(engine, options.cache, options.warn),
      decoder_(engine),
      by_slot_(engine.capacity().slots) {
  publish();
}

Job Batcher::make_job(TokenRequest request) const {
  const int vocabulary = engine_.config().vocab_size;
  check_request(request, vocabulary, engine_.capacity().context);
  return {std::move(request), vocabulary, engine_.capacity().context};
}

SchedulerMetrics Batcher::metrics() const {
  const std::lock_guard guard(mutex_);
  return published_;
}

void Batcher::add(Job job) {
  seats_.emplace_back(engine_, cache_, std::move(job));
  may_admit_ = true;
}

Batcher::Pace Batcher::step() {
  bool worked = true;
  bool has_chores = false;
  try {
    retire();
    if (std::exchange(may_admit_, false)) admit();
    worked = work();
    retire();
    has_chores = cache_.tend() || (seats_.empty() && cache_.memory().prepare());
  } catch (const std::exception& error) {
    // The device or the host has failed, and nothing under way can be trusted. With no job seated,
    // the waiting ones would only meet the same failure for ever.
    const bool all_waiting = count(Stage::kWaiting) == std::ssize(seats_);
    for (Seat& seat : seats_) {
      if (all_waiting || seat.stage() != Stage::kWaiting) seat.spoil(error.what());
    }
    may_admit_ = true;
  }
  publish();
  if (seats_.empty()) return has_chores ? Pace::kWaiting : Pace::kIdle;
  return worked || may_admit_ ? Pace::kBusy : Pace::kWaiting;
}

void Batcher::cancel_all() {
  for (Seat& seat : seats_) seat.job().end(Finish::kCancelled);
}

void Batcher::drain() {
  for (Pace pace = step(); pace != Pace::kIdle; pace = step()) {
    if (pace == Pace::kWaiting) std::this_thread::sleep_for(kPollTime);
  }
}

void Batcher::retire() {
  for (auto seat = seats_.begin(); seat != seats_.end();) {
    if (!seat->job().is_over()) {
      ++seat;
      continue;
    }
    if (seat->stage() != Stage::kWaiting) unseat(*seat);
    Job job = std::move(seat->job());
    seat = seats_.erase(seat);
    may_admit_ = true;

    const Generation& result = job.result();
    ++metrics_.requests;
    metrics_.cancelled += result.finish == Finish::kCancelled ? 1 : 0;
    metrics_.failed += result.finish == Finish::kFailed ? 1 : 0;
    metrics_.reused_tokens += result.reused;
    publish();
    job.report();
  }
}

void Batcher::unseat(Seat& seat) {
  const int slot = seat.slot();
  decoder_.remove(slot);
  seat.leave();
  by_slot_[slot] = nullptr;
  may_admit_ = true;
}

/// In order of arrival. Only a job that waits for another to read their common prefix is passed.
void Batcher::admit() {
  for (Seat& seat : seats_) {
    const auto free_slot = std::ranges::find(by_slot_, nullptr);
    if (free_slot == by_slot_.end()) return;
    if (seat.stage() != Stage::kWaiting) continue;
    const auto is_awaited = [&](Seat* other) { return other && seat.defers_to(*other); };
    if (seat.has_deferred() && std::ranges::any_of(by_slot_, is_awaited)) continue;
    const int pages = seat.look_up();
    if (std::ranges::any_of(by_slot_, is_awaited)) continue;

    int spare = engine_.capacity().pages - engine_.sequences().pages_in_use();
    for (const Seat* other : by_slot_) spare -= other ? other->pages_due() + kHeadroomPages : 0;
    const bool is_alone = count(Stage::kWaiting) == std::ssize(seats_);
    if (pages > spare && !is_alone) return;
    seat.sit(static_cast<int>(free_slot - by_slot_.begin()));
    *free_slot = &seat;
  }
}

/// Returns false, having paused a job, if the cache could not give up enough.
bool Batcher::make_room(int pages) {
  if (cache_.memory().make_room(pages)) return true;
  pause_newest();
  return false;
}

/// The oldest job is never paused, since the cache holds a whole context, so some job always ends.
void Batcher::pause_newest() {
  const auto is_seated = [](const Seat& seat) { return seat.stage() != Stage::kWaiting; };
  require(std::ranges::count_if(seats_, is_seated) > 1, "the cache has no room for one sequence");
  Seat& seat = *std::find_if(seats_.rbegin(), seats_.rend(), is_seated);
  log(seat, fmt::format("paused at {} tokens, since the cache is full", seat.length()));
  ++metrics_.pauses;
  unseat(seat);
}

bool Batcher::work() {
  const bool shares_time = !decoder_.empty();
  if (!shares_time || count(Stage::kRestoring) + count(Stage::kReading) == 0) share_.reset();
  if (!share_.decoding_is_due()) {
    const Stopwatch watch;
    const bool restored = restore();
    if (read() || restored) {
      metrics_.prefill_seconds += watch.seconds();
      if (shares_time) share_.note_reading(watch.seconds());
      return true;
    }
  }
  if (decoder_.empty()) return false;
  const Stopwatch watch;
  decode();
  metrics_.decode_seconds += watch.seconds();
  share_.note_decoding(watch.seconds());
  return true;
}

/// Returns false if there was nothing to do but wait for the disk.
bool Batcher::restore() {
  bool worked = false;
  const Stopwatch watch;
  for (Seat& seat : seats_) {
    if (seat.stage() != Stage::kRestoring) continue;
    const int length = seat.length();
    const Restorer::Status status = seat.restore(kRestoreSeconds - watch.seconds());
    worked |= status != Restorer::Status::kWaitingForDisk || seat.length() > length;
    if (status == Restorer::Status::kNoRoom) pause_newest();
    if (status != Restorer::Status::kDone) continue;
    log(seat, seat.account());
    join_decoder_if_ready(seat);
    may_admit_ = true;
  }
  return worked;
}

bool Batcher::read() {
  std::vector<Seat*> readers;
  for (Seat& seat : seats_) {
    if (seat.stage() == Stage::kReading && !seat.job().is_over()) readers.push_back(&seat);
  }
  if (readers.empty()) return false;
  const Seat* oldest = readers.front();
  choose_pieces(readers);

  const Stopwatch watch;
  int rows = 0;
  int pages = 0;
  for (const Feed& piece : pieces_) {
    const int length = by_slot_[piece.slot]->length();
    rows += static_cast<int>(piece.tokens.size());
    pages += pages_for(length + std::ssize(piece.tokens)) - pages_for(length);
  }
  if (!make_room(pages)) return true;
  for (Feed& piece : pieces_) by_slot_[piece.slot]->prepare(piece);
  const Seat& leader = *readers.front();
  const double spare =
      leader.rows_per_second > 0 ? kPinningShare * rows / leader.rows_per_second : 0;
  const std::span<const int32_t> drawn = engine_.try_step(leader.next_phase(), pieces_, [&] {
    while (watch.seconds() < spare && cache_.memory().prepare()) continue;
  });
  metrics_.prefilled_tokens += rows;
  const double seconds = watch.seconds();
  oldest_passed_over_ += seconds;

  for (size_t i = 0; i < pieces_.size(); ++i) {
    Seat& seat = *by_slot_[pieces_[i].slot];
    if (&seat == oldest) oldest_passed_over_ = 0;
    if (rows >= kChunkTokens) seat.rows_per_second = rows / seconds;
    const int generated = seat.job().result().generated;
    const std::span<const Logprobs> logprobs = engine_.logprobs();
    seat.note_read(drawn[i], logprobs.empty() ? logprobs : logprobs.subspan(i, 1));
    metrics_.generated_tokens += seat.job().result().generated - generated;
    join_decoder_if_ready(seat);
  }
  may_admit_ = true;
  return true;
}

/// Puts the reader that leads the step first. Others join it with pieces that need no extra cut.
void Batcher::choose_pieces(std::vector<Seat*>& readers) {
  const bool oldest_leads = oldest_passed_over_ >= kOldestPatience;
  std::stable_sort(readers.begin() + (oldest_leads ? 1 : 0), readers.end(), [](Seat* a, Seat* b) {
    return a->tokens_until_useful() < b->tokens_until_useful();
  });
  const Seat& leader = *readers.front();
  const int chunk = engine_.capacity().chunk;
  int most = decoder_.empty() ? chunk : TimeShare::rows_for_turn(leader.rows_per_second, chunk);
  // A step brings nearly every offloaded expert across the link, so a short one saves little time.
  if (engine_.capacity().offloaded_layers > 0) most = std::max(most, chunk / 4);
  pieces_ = {leader.next_piece(most)};

  const Phase phase = leader.next_phase();
  int64_t room = phase == Phase::kDecode ? engine_.capacity().largest_step(phase).rows
                                         : std::min(most, std::max(chunk / 4, kSharedStepRows));
  room -= std::ssize(pieces_.front().tokens);
  for (const Seat* reader : std::span(readers).subspan(1)) {
    const Feed piece = reader->next_piece(chunk);
    if (reader->next_phase() != phase || std::ssize(piece.tokens) > room) continue;
    pieces_.push_back(piece);
    room -= std::ssize(piece.tokens);
  }
}

void Batcher::decode() {
  int decoders = 0;
  int needed = 0;  // pages for a plain step
  int most = 1;
  bool near_new_page = false;
  for (const Seat* seat : by_slot_) {
    if (!seat || seat->stage() != Stage::kDecoding) continue;
    const int length = seat->length();
    ++decoders;
    needed += length % kPageTokens == 0 ? 1 : 0;
    near_new_page |= pages_for(length + 1 + engine_.capacity().drafts) > pages_for(length);
    most = std::max(most, seat->job().request().max_tokens - seat->job().result().generated);
  }
  if (!make_room(needed)) return;
  if (near_new_page) cache_.memory().make_room(decoders);  // without it there are fewer drafts

  const std::span<Feed> feeds = decoder_.propose(most);
  for (Feed& feed : feeds) {
    Job& job = by_slot_[feed.slot]->job();
    feed.masks = job.masks(feed.tokens.subspan(1));
    feed.logprobs = job.request().logprobs.has_value();
  }
  for (size_t i = 0; const auto& [tokens, logprobs] : decoder_.verify()) {
    Seat& seat = *by_slot_[feeds[i++].slot];
    if (tokens.front() == Sample::kBadLogits) {
      seat.spoil(engine_.bad_logits_message());
      continue;
    }
    const int before = seat.job().result().generated;
    seat.job().accept(tokens, logprobs);
    const int generated = seat.job().result().generated - before;
    metrics_.generated_tokens += generated;
    metrics_.drafts_kept += std::max(generated - 1, 0);
  }
}

void Batcher::join_decoder_if_ready(Seat& seat) {
  if (seat.stage() == Stage::kDecoding && !seat.job().is_over()) decoder_.add(seat.lead());
}

int Batcher::count(Stage stage) const {
  return static_cast<int>(std::ranges::count(seats_, stage, &Seat::stage));
}

void Batcher::log(const Seat& seat, std::string_view line) const {
  const std::string& label = seat.job().request().label;
  if (log_) log_(label.empty() ? std::string(line) : fmt::format("{}: {}", label, line));
}

void Batcher::publish() {
  const SequencePool& sequences = engine_.sequences();
  metrics_.waiting = count(Stage::kWaiting);
  metrics_.running = static_cast<int>(seats_.size()) - metrics_.waiting;
  metrics_.pages = engine_.capacity().pages;
  metrics_.pages_in_use = sequences.pages_in_use();
  metrics_.pages_cached = metrics_.pages - metrics_.pages_in_use - sequences.free_pages();
  metrics_.host_bytes = cache_.memory().host_bytes();
  metrics_.disk_bytes = cache_.disk_bytes();
  const std::lock_guard guard(mutex_);
  published_ = metrics_;
}

}  // namespace godwit
