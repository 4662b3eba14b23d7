#include "engine/seat.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "engine/prefill.h"

namespace godwit {
namespace {

/// Fewer shared tokens than this are quicker to read than to wait for.
constexpr int kWorthWaitingFor = 256;

}  // namespace

Seat::Seat(Engine& engine, PrefixCache& cache, Job job)
    : engine_(engine), cache_(cache), job_(std::move(job)) {
  if (job_.request().repeatable) lineage_ = Lineage{job_.prompt_length()};
}

int Seat::pages_due() const {
  return stage_ == Stage::kDecoding ? 0 : pages_for(goal()) - pages_for(length());
}

/// The last token is always fed, since logits are not kept.
int Seat::look_up() {
  match_ = find(job_.length() - 1);
  return pages_for(job_.length()) - cache_.pages_in_use(match_);
}

PrefixMatch Seat::find(int longest) const {
  return cache_.find(job_.tokens().first(longest), lineage_ ? &*lineage_ : nullptr);
}

bool Seat::defers_to(Seat& other) {
  if (!cache_.enabled() || other.stage_ == Stage::kDecoding) return false;
  const auto own = job_.tokens().first(job_.prompt_length() - 1);
  const auto others = other.job_.tokens().first(other.job_.prompt_length() - 1);
  const auto common = static_cast<int>(std::ranges::mismatch(own, others).in1 - own.begin());
  const int shared = common / kPageTokens * kPageTokens;
  if (shared - std::max(other.length(), match_.length) < (has_deferred_ ? 1 : kWorthWaitingFor))
    return false;
  other.saves_.emplace(shared, false);
  other.awaited_ = std::max(other.awaited_, shared);
  return has_deferred_ = true;
}

void Seat::sit(int slot) {
  slot_ = slot;
  stage_ = Stage::kRestoring;
  job_.leave_queue();
  restorer_.emplace(engine_, cache_, slot_, job_.tokens(), match_);
}

Restorer::Status Seat::restore(double seconds) {
  const Restorer::Status status = restorer_->advance(seconds);
  if (status == Restorer::Status::kDone) begin_reading();
  if (status != Restorer::Status::kLost) return status;
  match_ = find(restorer_->longest_sound());
  engine_.rewind(slot_, 0);
  restorer_.emplace(engine_, cache_, slot_, job_.tokens(), match_);
  return Restorer::Status::kUnfinished;
}

void Seat::begin_reading() {
  stage_ = Stage::kReading;
  account_ = describe_match();
  restorer_.reset();
  cached_.emplace(engine_, cache_, slot_, match_, job_.prompt_length());
  lineage_ = cached_->lineage();
  if (cache_.enabled() && cache_.needs_snapshots() && length() < job_.prompt_length()) {
    const PromptOutline prompt{job_.prompt_length(), job_.request().boundaries, length(),
                               match_.matched};
    for (const auto& [at, lasting] : plan_saves(prompt, cache_.snapshot_interval())) {
      saves_[at] |= lasting;
    }
  }
  engine_.set_sampler(slot_, {});
  job_.start(length());
  save_if_planned();
  decode_if_ready();
}

std::string Seat::describe_match() const {
  const auto [device, host, disk] = restorer_->sources();
  std::string line =
      fmt::format("{} {} of {} tokens", job_.result().generated > 0 ? "resuming with" : "reusing",
                  match_.length, job_.length());
  if (device + host + disk > 0) {
    line += disk > 0 ? " from disk" : (host > 0 ? " from host memory" : " in place");
  }
  const int fork = std::max(match_.length, match_.matched);
  if (fork == 0 || job_.result().generated > 0) return line;
  line += fmt::format("; the prompt leaves the cached prefix within {} tokens after token {}",
                      kPageTokens, fork);
  if (const std::vector<int>& boundaries = job_.request().boundaries; !boundaries.empty()) {
    const auto is_passed = [&](int boundary) { return boundary > 0 && boundary <= fork; };
    line +=
        fmt::format(", which is in message {}", 1 + std::ranges::count_if(boundaries, is_passed));
  }
  return line;
}

int Seat::tokens_until_useful() const {
  return (awaited_ > length() ? awaited_ : goal()) - length();
}

Phase Seat::next_phase() const {
  if (length() >= job_.prompt_length()) return Phase::kDecode;
  return next_chunk(engine_.capacity(), length(), 1).phase;
}

int Seat::next_stop() const {
  if (length() >= job_.prompt_length()) {
    return std::min(goal(), length() + 1 + engine_.capacity().drafts);
  }
  const auto save = saves_.upper_bound(length());
  const int stop = save == saves_.end() ? job_.prompt_length() : save->first;
  return length() + next_chunk(engine_.capacity(), length(), stop - length()).rows;
}

/// Every piece draws a token, if only to show that its logits are finite before it is cached.
Feed Seat::next_piece(int most) const {
  int end = next_stop();
  if (next_phase() == Phase::kPrefill && end > length() + most) {
    end = (length() + most) / kChunkTokens * kChunkTokens;
  }
  return {slot_, job_.tokens().subspan(length(), end - length()), true};
}

void Seat::prepare(Feed& piece) {
  if (length() + std::ssize(piece.tokens) < job_.length()) return;
  set_sampler();
  piece.masks = job_.masks({});
  piece.logprobs = job_.request().logprobs.has_value();
}

void Seat::note_read(int32_t token, std::span<const Logprobs> logprobs) {
  if (token == Sample::kBadLogits) return spoil(engine_.bad_logits_message());
  job_.note_read(length());
  if (length() == job_.length()) {
    job_.accept({&token, 1}, logprobs);
    stage_ = Stage::kDecoding;
  } else {
    engine_.expect({slot_, job_.tokens()[length()]});
  }
  save_if_planned();
  decode_if_ready();
}

void Seat::save_if_planned() {
  if (length() > job_.prompt_length()) return;
  if (!cache_.needs_snapshots()) return cached_->save(true);
  if (const auto save = saves_.find(length()); save != saves_.end()) cached_->save(save->second);
}

void Seat::decode_if_ready() {
  if (stage_ != Stage::kReading || length() < goal()) return;
  set_sampler();
  stage_ = Stage::kDecoding;
}

void Seat::set_sampler() {
  engine_.set_sampler(slot_, job_.request().sampler, job_.tokens().first(job_.prompt_length()),
                      job_.tokens().subspan(job_.prompt_length()));
}

void Seat::spoil(std::string error) {
  is_spoilt_ = true;
  job_.end(Finish::kFailed, std::move(error));
}

void Seat::leave() {
  restorer_.reset();
  saves_.clear();
  awaited_ = 0;
  if (cached_ && is_spoilt_) {
    cached_->forget();
  } else if (cached_) {
    engine_.rewind(slot_, goal());  // past it are drafts that were kept after the reply ended
    // A retry of a cancelled prompt may come after a restart.
    cached_->save(stage_ == Stage::kReading && job_.is_over() && length() < job_.prompt_length());
    cached_->touch();
  }
  cached_.reset();
  engine_.rewind(slot_, 0);
  stage_ = Stage::kWaiting;
}

}  // namespace godwit
