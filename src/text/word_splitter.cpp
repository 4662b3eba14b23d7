#include "text/word_splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <new>
#include <string>

#include "core/error.h"
#include "text/unicode_versions.h"
#include "text/utf8.h"

namespace godwit {
namespace {

// By SplitRule. Each pattern matches at every position, and never the empty string. SmolLM's is
// GPT-2's with the digit step folded in: a run of white space also ends before a digit.
constexpr std::array<std::string_view, 5> kPatterns = {
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)",
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+)",
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|)"
    R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}|)"
    R"( ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|)"
    R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
};

// The text that the pattern sees. It has the offsets of `text`, but each character that PCRE2 would
// reject or misjudge gives way to a stand-in. A broken character counts as punctuation.
std::string with_stand_ins(std::string_view text) {
  std::string subject(text);
  for (size_t at = 0; at < text.size();) {
    const Utf8Char next = decode_utf8(text, at);
    if (!next.valid()) {
      subject.replace(at, next.size, next.size, '?');
    } else if (next.size > 1) {
      const std::string_view stand_in = stand_in_for_splitting(next.code);
      std::copy(stand_in.begin(), stand_in.end(), &subject[at]);
    }
    at += next.size;
  }
  return subject;
}

PCRE2_SPTR code_units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

}  // namespace

std::optional<SplitRule> find_split_rule(std::string_view pattern) {
  for (size_t rule = 0; rule < kPatterns.size(); ++rule) {
    if (kPatterns[rule] == pattern) return static_cast<SplitRule>(rule);
  }
  return std::nullopt;
}

WordSplitter::WordSplitter(SplitRule rule) {
  const std::string_view pattern = kPatterns.at(static_cast<size_t>(rule));
  int error = 0;
  size_t error_offset = 0;
  code_ = {pcre2_compile(code_units(pattern), pattern.size(),
                         PCRE2_UTF | PCRE2_UCP | PCRE2_ANCHORED, &error, &error_offset, nullptr),
           pcre2_code_free};
  require(code_ != nullptr, "PCRE2 cannot compile the tokenizer's pattern (error {})", error);
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);  // where it fails, matching is only slower
}

void WordSplitter::split(std::string_view text,
                         const std::function<void(std::string_view)>& visit) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context(
      pcre2_match_context_create(nullptr), pcre2_match_context_free);
  if (!match || !context) throw std::bad_alloc();
  pcre2_set_match_limit(context.get(), UINT32_MAX);  // a long run of spaces is walked back once

  const std::string subject = with_stand_ins(text);
  for (size_t at = 0; at < text.size();) {
    const int result = pcre2_match(code_.get(), code_units(subject), subject.size(), at,
                                   PCRE2_NO_UTF_CHECK, match.get(), context.get());
    require(result > 0, "cannot split the text into words (PCRE2 error {})", result);
    const size_t end = pcre2_get_ovector_pointer(match.get())[1];
    visit(text.substr(at, end - at));
    at = end;
  }
}

}  // namespace godwit
