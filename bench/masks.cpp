// `mask_bench PATH` times token masks over a model's vocabulary, along typical replies. Only the
// tokenizer is read. Each token's time is the least of several runs.

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "engine/stopwatch.h"
#include "grammar/constraint_compiler.h"
#include "text/text_assets.h"

namespace godwit::grammar {
namespace {

constexpr int kRuns = 7;

struct Case {
  const char* name;
  std::string schema;
  std::string reply;
  bool as_call = false;
};

const std::string kSentence =
    "The bar-tailed godwit flies 11,000 km from Alaska to New Zealand without once landing. ";

std::string repeated(const std::string& text, int count) {
  std::string result;
  while (count-- > 0) result += text;
  return result;
}

std::vector<Case> cases() {
  const std::string records = R"({"type": "object", "required": ["birds"], "properties": {"birds": {
    "type": "array", "items": {"type": "object", "required": ["name", "seen"], "properties": {
      "name": {"type": "string"}, "seen": {"type": "string", "format": "date-time"},
      "count": {"type": "integer", "minimum": 1, "maximum": 5000},
      "age": {"enum": ["chick", "juvenile", "adult"]},
      "note": {"anyOf": [{"type": "string"}, {"type": "null"}]}}}}}})";
  const std::string bird =
      "\n    {\n      \"name\": \"Limosa lapponica\",\n      \"seen\": \"2022-10-24T06:30:00Z\",\n"
      "      \"count\": 412,\n      \"age\": \"juvenile\",\n      \"note\": \"" +
      kSentence + "\"\n    }";
  const std::string birds = "{\n  \"birds\": [" + repeated(bird + ",", 4) + bird + "\n  ]\n}";
  const std::string code = repeated("def wing(a: int) -> str:\n    return f\"{a < 2}\"\n\n", 20);
  return {
      {"JSON mode", kAnyJsonObject, birds},
      {"records", records, birds},
      {"strict call that writes a file",
       R"({"properties": {"path": {"type": "string"}, "content": {"type": "string"}}})",
       "<tool_call>\n<function=write>\n<parameter=path>\nsrc/wing.py\n</parameter>\n"
       "<parameter=content>\n" +
           code + "\n</parameter>\n</function>\n</tool_call>",
       true},
      {"string with maxLength 300", R"({"type": "string", "maxLength": 300})",
       '"' + repeated(kSentence, 3) + '"'},
      {"pattern ^[\\w ,.-]{1,300}$", R"({"type": "string", "pattern": "^[\\w ,.-]{1,300}$"})",
       '"' + repeated(kSentence, 3) + '"'},
  };
}

/// Lowers each of `times` to what finding the mask and taking the token cost this time.
void follow(Constraint& constraint, const std::vector<int32_t>& tokens, size_t words,
            std::vector<double>& times) {
  std::vector<uint32_t> mask(words);
  for (size_t i = 0; i < tokens.size(); ++i) {
    std::fill(mask.begin(), mask.end(), 0);
    const Stopwatch watch;
    constraint.fill_mask(mask);
    constraint.advance(tokens[i]);
    times[i] = std::min(times[i], 1e6 * watch.seconds());
    require((mask[tokens[i] / 32] >> tokens[i] % 32 & 1) != 0, "token {} is not in its mask", i);
  }
}

std::string summary(std::vector<double> times) {
  std::sort(times.begin(), times.end());
  const double mean = std::accumulate(times.begin(), times.end(), 0.0) / times.size();
  return fmt::format("{:8.1f}{:8.1f}{:8.0f}", times[times.size() / 2], mean, times.back());
}

void run(const TextAssets& text) {
  const ConstraintCompiler compiler(text.tokenizer, text.stop_ids);
  const Stopwatch start;
  compiler.compile({.answer_schema = "true"});
  fmt::print("{} tokens, arranged in {:.2f} s\n", text.tokenizer.size(), start.seconds());
  fmt::print("{:46}{:>26}{:>26}\n", "", "first reply, us a token", "the same again");
  fmt::print("{:32}{:>7}{:>8} {}\n", "", "tokens", "compile",
             repeated("    median    mean   worst", 2));

  for (Case c : cases()) {
    const std::vector<int32_t> tokens = text.tokenizer.encode_fragment(c.reply);
    const size_t words = (text.tokenizer.size() + 31) / 32;
    std::vector<double> first(tokens.size(), 1e9);
    std::vector<double> again = first;
    double compile = 1e9;
    for (int i = 0; i < kRuns; ++i) {
      c.schema += ' ';  // which makes it new to the compiler
      const ReplyRules rules =
          c.as_call ? ReplyRules{.tools = {{"write", c.schema, true}}, .require_call = true}
                    : ReplyRules{.answer_schema = c.schema};
      const Stopwatch watch;
      const std::unique_ptr<Constraint> constraint = compiler.compile(rules);
      compile = std::min(compile, watch.seconds());
      follow(*constraint, tokens, words, first);
      follow(*compiler.compile(rules), tokens, words, again);
    }
    fmt::print("{:32}{:7}{:6.1f} ms  {}  {}\n", c.name, tokens.size(), 1e3 * compile,
               summary(first), summary(again));
  }
}

}  // namespace
}  // namespace godwit::grammar

int main(int argc, char** argv) {
  try {
    godwit::require(argc == 2, "usage: mask_bench CHECKPOINT_FOLDER|FILE.gguf");
    godwit::grammar::run(godwit::load_text_assets(argv[1]));
  } catch (const godwit::Error& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
