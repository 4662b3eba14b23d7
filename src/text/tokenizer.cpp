#include "text/tokenizer.h"

#include <algorithm>
#include <array>
#include <functional>
#include <map>

#include "core/error.h"
#include "text/bpe.h"
#include "text/nfc.h"
#include "text/tokenizer_spec.h"
#include "text/word_splitter.h"

namespace godwit {
namespace {

// Bounds the work of looking for added tokens at each byte of a text.
constexpr size_t kMaxAddedTokenBytes = 1024;

bool overlaps(std::span<const ByteRange> ranges, size_t begin, size_t end) {
  const auto first = std::partition_point(
      ranges.begin(), ranges.end(), [&](const ByteRange& range) { return range.end <= begin; });
  return first != ranges.end() && first->begin < end;
}

// Finds added tokens in a text: the leftmost first, and there the longest.
class AddedTokenMatcher {
 public:
  using Filter = std::function<bool(const AddedToken& token, size_t at)>;
  using GapVisitor = std::function<void(std::string_view gap, size_t at)>;

  explicit AddedTokenMatcher(std::vector<AddedToken> tokens) : tokens_(std::move(tokens)) {
    std::sort(tokens_.begin(), tokens_.end(),
              [](const AddedToken& a, const AddedToken& b) { return a.text < b.text; });
    for (const AddedToken& token : tokens_) starts_[static_cast<uint8_t>(token.text[0])] = true;
  }

  // Appends the accepted tokens to `ids`, and hands what lies between them to `visit_gap`.
  void cut(std::string_view text, const Filter& accept, const GapVisitor& visit_gap,
           std::vector<int32_t>& ids) const {
    size_t gap = 0;
    for (size_t at = 0; at < text.size();) {
      const AddedToken* token = longest_prefix(text.substr(at));
      if (token == nullptr || !accept(*token, at)) {
        ++at;
        continue;
      }
      if (at > gap) visit_gap(text.substr(gap, at - gap), gap);
      ids.push_back(token->id);
      at += token->text.size();
      gap = at;
    }
    if (text.size() > gap) visit_gap(text.substr(gap), gap);
  }

 private:
  // The last token that sorts no later than `text` is either the answer, or shares with `text` a
  // prefix that holds the answer.
  const AddedToken* longest_prefix(std::string_view text) const {
    while (!text.empty() && starts_[static_cast<uint8_t>(text[0])]) {
      const auto after = std::partition_point(tokens_.begin(), tokens_.end(),
                                              [&](const AddedToken& t) { return t.text <= text; });
      if (after == tokens_.begin()) break;
      const AddedToken& token = *std::prev(after);
      if (text.starts_with(token.text)) return &token;
      const auto differs =
          std::mismatch(text.begin(), text.end(), token.text.begin(), token.text.end()).first;
      text = std::string_view(text.begin(), differs);
    }
    return nullptr;
  }

  std::vector<AddedToken> tokens_;
  std::array<bool, 256> starts_{};
};

// Plain ranges refer to the text as given, so control tokens are found before NFC moves it.
std::vector<AddedToken> added_tokens(const TokenizerSpec& spec, bool normalized) {
  std::vector<AddedToken> tokens;
  for (AddedToken token : spec.added) {
    require(!token.text.empty() && token.text.size() <= kMaxAddedTokenBytes,
            "{}: added token {} has {} bytes, not 1 to {}", spec.origin, token.id,
            token.text.size(), kMaxAddedTokenBytes);
    if ((token.normalized && !(token.control && spec.nfc)) != normalized) continue;
    if (normalized && spec.nfc) token.text = to_nfc(token.text);
    tokens.push_back(std::move(token));
  }
  return tokens;
}

}  // namespace

struct Tokenizer::Pipeline {
  explicit Pipeline(const TokenizerSpec& spec)
      : raw_tokens(added_tokens(spec, false)),
        nfc(spec.nfc),
        normalized_tokens(added_tokens(spec, true)),
        splitter(spec.split),
        bpe(spec),
        prefix(spec.prefix),
        suffix(spec.suffix),
        is_control(bpe.tokens().size()) {
    for (const AddedToken& token : spec.added) {
      if (!token.control) continue;
      is_control[token.id] = true;
      control_ids[token.text] = token.id;
    }
  }

  AddedTokenMatcher raw_tokens;
  bool nfc;
  AddedTokenMatcher normalized_tokens;
  WordSplitter splitter;
  Bpe bpe;
  std::vector<int32_t> prefix;
  std::vector<int32_t> suffix;
  std::vector<bool> is_control;
  std::map<std::string, int32_t, std::less<>> control_ids;
};

Tokenizer::Tokenizer(const TokenizerSpec& spec) : pipeline_(std::make_shared<Pipeline>(spec)) {
  for (const auto* frame : {&spec.prefix, &spec.suffix}) {
    for (const int32_t id : *frame) {
      require(!bytes(id).empty(), "{}: token {}, which frames every text, is not in the vocabulary",
              spec.origin, id);
    }
  }
}

std::vector<int32_t> Tokenizer::encode(std::string_view text) const {
  std::vector<int32_t> ids = encode_fragment(text);
  ids.insert(ids.begin(), pipeline_->prefix.begin(), pipeline_->prefix.end());
  ids.insert(ids.end(), pipeline_->suffix.begin(), pipeline_->suffix.end());
  return ids;
}

std::vector<int32_t> Tokenizer::encode_fragment(std::string_view text,
                                                std::span<const ByteRange> plain_ranges) const {
  std::vector<int32_t> ids;
  Bpe::Encoder encoder(pipeline_->bpe);
  const auto accept_from = [&](size_t offset) {
    return [&, offset](const AddedToken& token, size_t at) {
      return !token.control ||
             !overlaps(plain_ranges, offset + at, offset + at + token.text.size());
    };
  };
  const auto encode_words = [&](std::string_view gap, size_t /*at*/) {
    pipeline_->splitter.split(gap, [&](std::string_view word) { encoder.encode(word, ids); });
  };
  const auto encode_gap = [&](std::string_view gap, size_t at) {
    const std::string normalized = pipeline_->nfc ? to_nfc(gap) : std::string(gap);
    pipeline_->normalized_tokens.cut(normalized, accept_from(at), encode_words, ids);
  };
  pipeline_->raw_tokens.cut(text, accept_from(0), encode_gap, ids);
  return ids;
}

std::string_view Tokenizer::bytes(int32_t id) const {
  if (id < 0 || id >= size()) return {};
  return pipeline_->bpe.tokens()[id];
}

bool Tokenizer::is_control(int32_t id) const {
  return id >= 0 && id < size() && pipeline_->is_control[id];
}

std::optional<int32_t> Tokenizer::find_control(std::string_view spelling) const {
  const auto found = pipeline_->control_ids.find(spelling);
  if (found == pipeline_->control_ids.end()) return std::nullopt;
  return found->second;
}

int32_t Tokenizer::size() const { return static_cast<int32_t>(pipeline_->bpe.tokens().size()); }

}  // namespace godwit
