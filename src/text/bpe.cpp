#include "text/bpe.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <optional>

#include "core/error.h"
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

uint64_t pair_key(int32_t left, int32_t right) {
  return static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right);
}

}  // namespace

Bpe::Bpe(const TokenizerSpec& spec) : tokens_(spec.vocabulary), ignore_merges_(spec.ignore_merges) {
  for (const AddedToken& token : spec.added) {
    tokens_.resize(std::max(tokens_.size(), static_cast<size_t>(token.id) + 1));
    tokens_[token.id] = token.text;
  }
  std::vector<bool> is_added(tokens_.size());
  for (const AddedToken& token : spec.added) is_added[token.id] = true;

  // An added token may also be an ordinary one, such as a run of spaces that merges lead to.
  ids_.reserve(spec.vocabulary.size());
  for (int32_t id = 0; id < std::ssize(spec.vocabulary); ++id) {
    std::optional<std::string> bytes = spelled_bytes(spec.vocabulary[id]);
    if (!bytes || bytes->empty() || (is_added[id] && *bytes != tokens_[id])) continue;
    tokens_[id] = std::move(*bytes);
    ids_.insert_or_assign(tokens_[id], id);
  }
  require(!ids_.empty(), "{}: the vocabulary is empty", spec.origin);
  for (size_t byte = 0; byte < byte_ids_.size(); ++byte) {
    byte_ids_[byte] = find(std::string(1, static_cast<char>(byte)));
  }

  merges_.reserve(spec.merges.size());
  ranks_.reserve(spec.merges.size());
  for (const auto& [left_spelling, right_spelling] : spec.merges) {
    const std::string left = spelled_bytes(left_spelling).value_or("");
    const std::string right = spelled_bytes(right_spelling).value_or("");
    const Merge merge{.left = find(left), .right = find(right), .result = find(left + right)};
    require(merge.left != kNone && merge.right != kNone && merge.result != kNone,
            "{}: the merge '{:.80} {:.80}' needs a token that is not in the vocabulary",
            spec.origin, left_spelling, right_spelling);
    ranks_[pair_key(merge.left, merge.right)] = static_cast<int32_t>(merges_.size());
    merges_.push_back(merge);
  }
}

int32_t Bpe::find(std::string_view bytes) const {
  const auto found = ids_.find(bytes);
  return found == ids_.end() ? kNone : found->second;
}

void Bpe::Encoder::propose(int32_t left) {
  if (left == kNone || symbols_[left].next == kNone) return;
  const auto found =
      bpe_->ranks_.find(pair_key(symbols_[left].id, symbols_[symbols_[left].next].id));
  if (found == bpe_->ranks_.end()) return;
  heap_.push_back({.rank = found->second, .left = left});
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
    const bool stale =
        left.id != merge.left || left.next == kNone || symbols_[left.next].id != merge.right;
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
