#include "text/bpe.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <optional>

#include "core/error.h"
#include "core/numeric.h"
#include "text/tokenizer_spec.h"
#include "text/utf8.h"

namespace godwit {
namespace {

// GPT-2 spells a printable Latin-1 byte as itself, and the other 68 as U+0100 onwards.
constexpr auto kByteOfCharacter = [] {
  std::array<int, 256 + 68> bytes{};
  bytes.fill(-1);
  size_t next_unused = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
    bytes[printable ? static_cast<size_t>(byte) : next_unused++] = byte;
  }
  return bytes;
}();

std::optional<std::string> spelled_bytes(std::string_view spelling) {
  std::string bytes;
  for (size_t at = 0; at < spelling.size();) {
    const Utf8Char next = decode_utf8(spelling, at);
    if (next.code >= kByteOfCharacter.size() || kByteOfCharacter[next.code] < 0) return {};
    bytes += static_cast<char>(kByteOfCharacter[next.code]);
    at += next.size;
  }
  return bytes;
}

uint64_t hash_of(std::string_view bytes) { return std::hash<std::string_view>()(bytes); }

uint64_t hash_of(int32_t left, int32_t right) {
  return hash64(0, static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right));
}

}  // namespace

Bpe::Bpe(const TokenizerSpec& spec)
    : tokens_(spec.vocabulary),
      ids_(spec.vocabulary.size()),
      ranks_(spec.merges.size()),
      ignore_merges_(spec.ignore_merges) {
  read_vocabulary(spec);
  read_merges(spec);
}

void Bpe::read_vocabulary(const TokenizerSpec& spec) {
  for (const AddedToken& token : spec.added) {
    tokens_.resize(std::max(tokens_.size(), static_cast<size_t>(token.id) + 1));
    tokens_[token.id] = token.text;
  }
  std::vector<bool> is_added(tokens_.size());
  for (const AddedToken& token : spec.added) is_added[token.id] = true;

  // An added token may also be an ordinary one, such as a run of spaces that merges lead to.
  for (int32_t id = 0; id < std::ssize(spec.vocabulary); ++id) {
    std::optional<std::string> bytes = spelled_bytes(spec.vocabulary[id]);
    if (!bytes || bytes->empty() || (is_added[id] && *bytes != tokens_[id])) continue;
    tokens_[id] = std::move(*bytes);
    ids_.insert(
        hash_of(tokens_[id]), [&](int32_t other) { return tokens_[other] == tokens_[id]; }, id);
  }
  for (size_t byte = 0; byte < byte_ids_.size(); ++byte) {
    byte_ids_[byte] = find(std::string(1, static_cast<char>(byte)));
  }
  require(*std::max_element(byte_ids_.begin(), byte_ids_.end()) != kNone,
          "{}: the vocabulary has no single bytes", spec.origin);
}

void Bpe::read_merges(const TokenizerSpec& spec) {
  merges_.reserve(spec.merges.size());
  for (const auto& [left_spelling, right_spelling] : spec.merges) {
    const std::string left = spelled_bytes(left_spelling).value_or("");
    const std::string right = spelled_bytes(right_spelling).value_or("");
    const Merge merge{.left = find(left), .right = find(right), .result = find(left + right)};
    require(merge.left != kNone && merge.right != kNone && merge.result != kNone,
            "{}: the merge '{:.80} {:.80}' needs a token that is not in the vocabulary",
            spec.origin, left_spelling, right_spelling);
    ranks_.insert(
        hash_of(merge.left, merge.right),
        [&](int32_t rank) { return merges_[rank].joins(merge.left, merge.right); },
        static_cast<int32_t>(merges_.size()));
    merges_.push_back(merge);
  }
}

int32_t Bpe::find(std::string_view bytes) const {
  return ids_.find(hash_of(bytes), [&](int32_t id) { return tokens_[id] == bytes; });
}

int32_t Bpe::find_rank(int32_t left, int32_t right) const {
  return ranks_.find(hash_of(left, right),
                     [&](int32_t rank) { return merges_[rank].joins(left, right); });
}

void Bpe::Encoder::propose(int32_t left) {
  if (left == kNone || symbols_[left].next == kNone) return;
  const int32_t rank = bpe_->find_rank(symbols_[left].id, symbols_[symbols_[left].next].id);
  if (rank == kNone) return;
  heap_.push_back({.rank = rank, .left = left});
  std::push_heap(heap_.begin(), heap_.end(), std::greater<>());
}

void Bpe::Encoder::encode(std::string_view word, std::vector<int32_t>& ids) {
  if (const int32_t id = bpe_->ignore_merges_ ? bpe_->find(word) : kNone; id != kNone) {
    ids.push_back(id);
    return;
  }
  require(word.size() < std::numeric_limits<int32_t>::max(), "the text has a word of over 2 GiB");
  symbols_.clear();
  for (const char byte : word) {
    const int32_t id = bpe_->byte_ids_[static_cast<uint8_t>(byte)];
    const auto at = static_cast<int32_t>(symbols_.size());
    if (id != kNone) symbols_.push_back({.id = id, .previous = at - 1, .next = at + 1});
  }
  if (symbols_.empty()) return;
  symbols_.back().next = kNone;
  for (int32_t left = 0; left < std::ssize(symbols_); ++left) propose(left);

  while (!heap_.empty()) {
    std::pop_heap(heap_.begin(), heap_.end(), std::greater<>());
    const Candidate best = heap_.back();
    heap_.pop_back();
    const Merge& merge = bpe_->merges_[best.rank];
    Symbol& left = symbols_[best.left];
    const bool stale = left.next == kNone || !merge.joins(left.id, symbols_[left.next].id);
    if (stale) continue;

    Symbol& right = symbols_[left.next];
    left.id = merge.result;
    left.next = right.next;
    right.id = kNone;
    if (left.next != kNone) symbols_[left.next].previous = best.left;
    propose(left.previous);
    propose(best.left);
  }
  for (int32_t at = 0; at != kNone; at = symbols_[at].next) ids.push_back(symbols_[at].id);
}

}  // namespace godwit
