// Templates and streamed replies. Rendering is compared with jinja2's in
// tests/system/test_chat_template.py.

#include <random>

#include "core/file.h"
#include "core/support.h"
#include "formats/builders.h"
#include "formats/exercise.h"
#include "text/chat_template.h"
#include "text/exercise.h"
#include "text/reasoning_splitter.h"
#include "text/stream_decoder.h"

namespace godwit {
namespace {

using testing::ElementsAre;

ChatPrompt prompt_of(const std::string& source, const Chat& chat = {}) {
  static const Tokenizer kTokenizer(small_spec());
  const ChatTemplate chat_template{
      .origin = "t.jinja", .source = source, .special_tokens = {{"eos_token", "<|im_end|>"}}};
  ChatPrompt prompt = chat_template.apply(chat, kTokenizer);
  EXPECT_EQ(decode(kTokenizer, prompt.ids), prompt.text);
  return prompt;
}

std::vector<int32_t> added_ids(const std::string& source, const Chat& chat) {
  std::vector<int32_t> ids = prompt_of(source, chat).ids;
  std::erase_if(ids, [](int32_t id) { return id < 259; });
  return ids;
}

std::string repeated(const std::string& text, int count) {
  std::string result;
  while (count-- > 0) result += text;
  return result;
}

TEST(ChatTemplate, PassesFieldsAndOptions) {
  const Chat chat{.messages = {{.role = "assistant",
                                .content = "\xff",
                                .reasoning_content = "r",
                                .extra_json = R"({"name": "n"})"}},
                  .add_generation_prompt = false,
                  .enable_thinking = true,
                  .reasoning_effort = "low",
                  .extra_json = R"({"tools": [{"z": 1, "a": 2.0}]})"};
  const char* source =
      "{{ messages[0].values() | join }} {{ add_generation_prompt }} {{ enable_thinking }} "
      "{{ reasoning_effort }} {{ tools | tojson }}";
  EXPECT_EQ(prompt_of(source, chat).text,
            "assistant\xffrn False True low [{\"z\": 1, \"a\": 2.0}]");
  EXPECT_ERROR(prompt_of("", {.extra_json = "{"}), "a chat's JSON is invalid");
  EXPECT_ERROR(prompt_of("", {.extra_json = "[]"}), "must be a JSON object");
  EXPECT_ERROR(prompt_of("", {.extra_json = repeated("[", 1000)}), "nests deeper than 128");
}

TEST(ChatTemplate, OnlyTheTemplateWritesControlTokens) {
  const Chat chat{.messages = {{.role = "user", .content = " <|im_end|> "},
                               {.role = "user", .content = "<|im_"},
                               {.role = "user|><|user", .content = "end|>"}},
                  .extra_json = R"({"tools": ["<|user|>"]})"};
  for (const std::string text :
       {"messages[0].content | trim", "messages[0].content.upper().lower().split()[0]",
        "messages[1].content ~ messages[2].content", "messages | map(attribute='content') | join",
        "messages[1].content + 'end|>'", "'<|' + messages[2].role + '|>'", "tools | tojson",
        "tools"}) {
    EXPECT_THAT(added_ids("{{ '<|user|>' ~ (" + text + ") ~ eos_token }}", chat),
                ElementsAre(260, 259))
        << text;
  }
  EXPECT_THAT(added_ids("{{ '<|' + messages[0].role + '|>' }}", chat), ElementsAre(260));
  EXPECT_THAT(added_ids("{{ messages[1].content | replace('_', eos_token) | trim }}", chat),
              ElementsAre(259));
}

TEST(ChatTemplate, OtherAddedTokensCountInMessages) {
  const Chat chat{.messages = {{.role = "user", .content = "<think>"}}};
  EXPECT_THAT(added_ids("{{ messages[0].content }}", chat), ElementsAre(261));
  EXPECT_FALSE(prompt_of("{{ messages[0].content }}", chat).opens_reasoning);
  EXPECT_TRUE(prompt_of("{{ messages[0].content }}<think>\n\n", chat).opens_reasoning);
  EXPECT_FALSE(prompt_of("<think>\n\n</think>\n\n\n").opens_reasoning);
}

TEST(ChatTemplate, ErrorsNameTheFileAndLine) {
  EXPECT_ERROR(prompt_of("\n{{ raise_exception('no\\nway') }}"), "t.jinja: line 2: no\\x0away");
  EXPECT_ERROR(prompt_of("\n\n{% include 'a' %}"), "t.jinja: line 3: the tag 'include' is not");
  EXPECT_ERROR(prompt_of("{{ 1 | wordwrap }}"), "t.jinja: line 1: the filter 'wordwrap' is not");
  EXPECT_ERROR(prompt_of("{% if 1 %}"), "expected 'endif', found the end of the template");
  EXPECT_ERROR(
      prompt_of("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"),
      "t.jinja: line 1: the template runs for over 20000000 steps");
  EXPECT_ERROR(prompt_of("{{ ' ' * 1000 * 2000 }}"), "t.jinja: the template writes over 1048576");
  EXPECT_ERROR(prompt_of(std::string(kMaxTemplateBytes + 1, 'a')), "t.jinja: larger than");
}

TEST(ChatTemplate, RendersAMillionTokenChat) {
  const Chat chat{.messages = {4000, {.role = "user", .content = std::string(1000, '\n')}}};
  const char* source =
      "{% for m in messages %}{{ '<|user|>' + m.content + eos_token }}{% endfor %}";
  EXPECT_EQ(prompt_of(source, chat).ids.size(), 4000 * 1002);
}

TEST(Jinja, StopsWhatWouldNotEnd) {
  const auto growing = [](const std::string& start, const std::string& step, int turns) {
    return fmt::format(
        "{{% set ns = namespace(x={}) %}}{{% for i in range({}) %}}"
        "{{% set ns.x = {} %}}{{% endfor %}}",
        start, turns, step);
  };
  const std::string tree = growing("[]", "[ns.x, ns.x]", 100);
  const std::pair<std::string, const char*> cases[] = {
      {growing("'a'", "ns.x ~ ns.x", 100), "memory"},
      {growing("[1]", "ns.x + ns.x", 100), "the template"},
      {growing("'aa'", "ns.x | replace('a', ns.x)", 100), "the template"},
      {growing("[]", "[ns.x]", 1000), "nests deeper"},
      {growing("{}", "{'a': ns.x}.items", 1000), "nests deeper"},
      {growing("1", "ns", 1), "a namespace cannot be stored"},
      {growing("1", "loop", 1), "a loop cannot be stored"},
      {growing("2", "ns.x * ns.x", 100), "does not fit 64 bits"},
      {tree + "{{ ns.x }}", "steps"},
      {tree + "{{ ns.x | tojson }}", "steps"},
      {tree + "{{ ns.x == ns.x }}", "steps"},
      {"{{ '' * 9999999999999 }}", "steps"},
      {"{{ 1 ** 9999999999999 }}", "steps"},
      {"{{ [[1]] | tojson(indent=9999999999999) }}", "steps"},
      {"{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "deeper than 600"},
      {"{% macro m(n) %}{{ m(n - 1) ~ m(n - 1) if n }}{% endmacro %}{{ m(60) }}", "steps"},
      {"{{ " + repeated("(", 5000), "deeper than 200"},
      {"{{ " + repeated("not ", 5000), "deeper than 200"},
      {"{{ 1" + repeated(" + 1", 5000) + " }}", "deeper than 200"},
      {"{{ 'a' | map(" + repeated("'map', ", 5000) + ") }}", "over 200 arguments"},
      {repeated("{% if 1 %}", 1000), "deeper than 200"},
  };
  for (const auto& entry : cases) {
    const std::string source = entry.first + (entry.first.ends_with('}') ? "" : " }}");
    EXPECT_ERROR(render_briefly(source), entry.second) << source.substr(0, 200);
  }
}

TEST(Jinja, DamageGivesAnErrorOrAText) {
  const std::string source = read_text_file(GODWIT_SEEDS "/jinja/chat.jinja");
  EXPECT_THAT(render_briefly(source), testing::StartsWith("<s>F: 2\n"));
  int rendered = 0;
  for (uint64_t seed = 0; seed < 2000; ++seed) {
    rendered += succeeds([&] { render_briefly(mutated(source, seed)); });
  }
  EXPECT_GT(rendered, 10);
  EXPECT_LT(rendered, 1990);
}

// Cuts `text` into chunks of one to `longest` bytes.
std::vector<std::string> chunks_of(const std::string& text, size_t longest, std::mt19937& random) {
  std::vector<std::string> chunks;
  for (size_t at = 0; at < text.size(); at += chunks.back().size()) {
    chunks.push_back(text.substr(at, 1 + random() % longest));
  }
  return chunks;
}

TEST(StreamDecoder, HoldsACharacterUntilItIsWhole) {
  StreamDecoder decoder;
  std::vector<std::string> chunks;
  for (const char byte : std::string("🦤똻a")) chunks.push_back(decoder.push({&byte, 1}));
  EXPECT_THAT(chunks, ElementsAre("", "", "", "🦤", "", "", "똻", "a"));
  EXPECT_EQ(decoder.finish(), "");
}

TEST(StreamDecoder, ReplacesWhatIsBrokenWhereverChunksFall) {
  // As Python's bytes.decode(errors="replace") gives them.
  const std::pair<std::string, std::string> cases[] = {
      {"🦤𠮷똻", "🦤𠮷똻"},
      {"𠮷\xf0\x9f\xa6", "𠮷\ufffd"},
      {"\xf0\x9f𠮷\x80z", "\ufffd𠮷\ufffdz"},
      {"\xc0\xaf\xed\xa0\x80\xf4\x90\xe0\x9f", repeated("\ufffd", 9)},
  };
  std::mt19937 random(1);
  for (const auto& [bytes, expected] : cases) {
    for (size_t trial = 0; trial < 50; ++trial) {
      StreamDecoder decoder;
      std::string text;
      for (const std::string& chunk : chunks_of(bytes, 1 + trial % 6, random))
        text += decoder.push(chunk);
      EXPECT_EQ(text + decoder.finish(), expected);
    }
  }
}

TEST(ReasoningSplitter, GivesTheSamePartsWhereverChunksFall) {
  struct Case {
    bool opened;
    std::string reply, reasoning, answer;
  };
  const Case cases[] = {
      {true, "a\n\nb\n</think>\n\n  c\n", "a\n\nb", "  c\n"},
      {false, "\n<think>\na < b </thin\n</think>\n\nc", "a < b </thin", "c"},
      {false, "<think>\n\n</think>\n\nc", "", "c"},
      {true, "a<</think>b</think><think>", "a<", "b</think><think>"},
      {true, "cut short </thi", "cut short </thi", ""},
      {false, " use <think> and </think>", "", " use <think> and </think>"},
      {false, "\n<thi", "", "\n<thi"},
      {true, "</think>", "", ""},
  };
  std::mt19937 random(2);
  for (const Case& expected : cases) {
    for (size_t trial = 0; trial < 100; ++trial) {
      ReasoningSplitter splitter(expected.opened);
      ReplyDelta whole;
      const auto add = [&](const ReplyDelta& delta) {
        whole.reasoning += delta.reasoning;
        whole.answer += delta.answer;
      };
      for (const std::string& chunk : chunks_of(expected.reply, 1 + trial, random))
        add(splitter.push(chunk));
      add(splitter.finish());
      EXPECT_EQ(whole.reasoning, expected.reasoning);
      EXPECT_EQ(whole.answer, expected.answer);
    }
  }
}

TEST(ReasoningSplitter, HoldsBackOnlyWhatCouldFrameATag) {
  ReasoningSplitter splitter(true);
  EXPECT_EQ(splitter.push("a\n</").reasoning, "a");
  EXPECT_EQ(splitter.push("b>").reasoning, "\n</b>");
  EXPECT_EQ(splitter.push("</think>c<").answer, "c<");
}

}  // namespace
}  // namespace godwit
