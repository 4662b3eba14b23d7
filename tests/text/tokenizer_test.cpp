// Tokenizers and their files. Ids are compared with the oracle's in tests/system/test_tokenizer.py.

#include <random>

#include "core/file.h"
#include "core/support.h"
#include "formats/builders.h"
#include "formats/exercise.h"
#include "formats/gguf.h"
#include "text/exercise.h"
#include "text/nfc.h"
#include "text/text_assets.h"

namespace godwit {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;
using testing::Pair;

std::string sample_json() { return read_text_file(GODWIT_SEEDS "/tokenizer/tokenizer.json"); }

Tokenizer from_json(const std::string& json) {
  return Tokenizer(parse_tokenizer_json(json, "t.json"));
}

std::string gguf_strings(const std::vector<std::string>& strings) {
  std::string bytes;
  for (const std::string& string : strings) bytes += GgufBuilder::text(string);
  return GgufBuilder::array(GgufBuilder::kString, strings.size(), bytes);
}

GgufBuilder sample_gguf() {
  return {.values = {
              {"tokenizer.ggml.model", GgufBuilder::string("gpt2")},
              {"tokenizer.ggml.pre", GgufBuilder::string("llama-bpe")},
              {"tokenizer.ggml.tokens",
               gguf_strings({"a", "b", "ab", "<s>", "</s>", "<|eot_id|>", "<|im_end|>", "[PAD7]"})},
              {"tokenizer.ggml.token_type", GgufBuilder::u64s({1, 1, 1, 3, 3, 3, 4, 5})},
              {"tokenizer.ggml.merges", gguf_strings({"a b"})},
              {"tokenizer.ggml.bos_token_id", GgufBuilder::u32(3)},
              {"tokenizer.ggml.eos_token_id", GgufBuilder::u32(4)},
              {"tokenizer.chat_template", GgufBuilder::string("{{ bos_token }}a{{ eos_token }}")},
              {"general.sampling.temp", GgufBuilder::f32(0.5F)},
              {"general.sampling.top_k", GgufBuilder::u32(20)},
          }};
}

Tokenizer from_gguf(const std::string& bytes) {
  return Tokenizer(read_gguf_tokenizer(Gguf(in_memory(bytes))));
}

TEST(Tokenizer, AnyBytesSurvive) {
  const std::vector<std::string> pieces = {
      "\0"s,  "\r\n", " ",        "ab",           "7",        "'s",        "é", "🦤",
      "\xff", "\x80", "\xe2\x82", "\xed\xa0\x80", "\xc0\xaf", "<|im_end|>"};
  std::mt19937 random(1);
  for (const SplitRule rule : kSplitRules) {
    const Tokenizer tokenizer(small_spec(rule));
    for (int i = 0; i < 500; ++i) {
      std::string text;
      for (size_t count = random() % 12; count > 0; --count)
        text += pieces[random() % pieces.size()];
      EXPECT_EQ(decode(tokenizer, tokenizer.encode(text)), text);
    }
  }
}

TEST(Tokenizer, NormalisesAroundBrokenBytes) {
  EXPECT_EQ(to_nfc("e\u0301\xff\u0301\r\n\0e\u0301\xcc"s), "é\xff\u0301\r\n\0é\xcc"s);
}

// A quadratic step would take hours here.
TEST(Tokenizer, EncodesMegabyteWords) {
  constexpr size_t kCount = 1 << 19;
  TokenizerSpec spec = small_spec();
  spec.nfc = true;
  const Tokenizer tokenizer(spec);
  const auto repeated = [](std::string text) {
    for (size_t count = 1; count < kCount; count *= 2) text += text;
    return text;
  };
  EXPECT_TRUE(tokenizer.encode(repeated("ab")) == std::vector<int32_t>(kCount, 256));
  EXPECT_TRUE(tokenizer.encode(repeated("  ")) == std::vector<int32_t>(kCount / 2, 258));
  EXPECT_TRUE(to_nfc(repeated("\u0301\u0323")) == repeated("\u0323") + repeated("\u0301"));
}

TEST(Tokenizer, IdsOutsideTheVocabularyAreNothing) {
  const Tokenizer tokenizer(small_spec());
  ASSERT_EQ(tokenizer.size(), 262);
  for (const int32_t id : {-1, 262, 248319}) {
    EXPECT_EQ(tokenizer.bytes(id), "");
    EXPECT_FALSE(tokenizer.is_control(id));
  }
}

TEST(Tokenizer, FramesWholeTextsOnly) {
  const Tokenizer tokenizer = from_json(sample_json());
  EXPECT_THAT(tokenizer.encode("all  "), ElementsAre(6, 5, 4));
  EXPECT_THAT(tokenizer.encode_fragment("alla<s>"), ElementsAre(5, 0, 6));
}

TEST(TokenizerJson, RefusesByName) {
  const std::string cases[][3] = {
      {"\"BPE\"", "\"Unigram\"", "the Unigram model is not supported"},
      {"\"dropout\": null", "\"byte_fallback\": true", "BPE with byte_fallback is not"},
      {"\"NFC\"", "\"NFKC\"", "the NFKC normalizer is not"},
      {"\"Digits\"", "\"Metaspace\"", "the pre-tokenizer Metaspace + ByteLevel is not"},
      {"\"add_prefix_space\": false", "\"add_prefix_space\": true",
       "ByteLevel with add_prefix_space"},
      {R"("Digits", "individual_digits": true}, {)",
       R"("Split", "behavior": "Isolated", "pattern": {"Regex": "(a*)*"}}, {"use_regex": false,)",
       R"(the Split pattern {"Regex":"(a*)*"} is not)"},
      {"\"TemplateProcessing\"", "\"BertProcessing\"", "the BertProcessing post-processor is not"},
      {"\"lstrip\": false", "\"lstrip\": true", "added token '<s>': lstrip is not"},
      {"\"<s>\", \"special\"", "\"\", \"special\"", "added token 6 has 0 bytes"},
      {"\"all\": 5", "\"all\": 4000000", "token id 4000000 is far above"},
      {"\"all\": 5", "\"all\": -5", "token id -5 is not"},
      {"\"all\": 5", "\"all\": 4", "two tokens have the id 4"},
      {"\"al l\"", "\"l l\"", "the merge 'l l' needs a token"},
      {"\"al l\"", R"(["a", "l", "l"])", "a merge is not two tokens"},
      {"\"al l\"", R"([["al"], "l"])", "the vocabulary or the merges hold a misplaced value"},
      {"\"merges\"", "\"rules\"", "the model lacks its"},
      {"[6]", std::string(1000, '['), "JSON nested deeper than 128"},
      {"[6]", "[60]", "token 60, which frames every text, is not"},
      {"\"content\"", "\"text\"", "malformed tokenizer: key 'content' not found"},
  };
  for (const auto& [original, changed, words] : cases) {
    std::string json = sample_json();
    json.replace(json.find(original), original.size(), changed);
    EXPECT_ERROR(from_json(json), "t.json: " + words);
  }
  EXPECT_ERROR(from_json(""), "t.json: the file is empty");
  EXPECT_ERROR(from_json("<!DOCTYPE html>"), "t.json: this is an HTML page");
  EXPECT_ERROR(from_json(sample_json().substr(0, 200)), "t.json: invalid JSON");
}

TEST(TokenizerGguf, RefusesByName) {
  const std::string cases[][3] = {
      {"model", GgufBuilder::string("llama"), "the 'llama' tokenizer is not supported"},
      {"model", GgufBuilder::string("none"), "the file has no tokenizer"},
      {"pre", GgufBuilder::string("tekken"), "the pre-tokenizer 'tekken' is not supported"},
      {"token_type", GgufBuilder::u64s({1}), "1 token types for 8 tokens"},
      {"merges", gguf_strings({"ab"}), "the merge 'ab ' needs a token"},
      {"bos_token_id", GgufBuilder::u32(~0U), "tokenizer.ggml.bos_token_id is missing or out"},
  };
  for (const auto& [key, value, words] : cases) {
    GgufBuilder file = sample_gguf();
    file.values["tokenizer.ggml." + key] = value;
    EXPECT_ERROR(from_gguf(file.bytes()), "file: " + words);
  }
}

TEST(TokenizerFiles, DamageGivesAnErrorOrATokenizer) {
  for (const auto& sample :
       {std::pair{sample_json(), &from_json}, {sample_gguf().bytes(), &from_gguf}}) {
    int loaded = 0;
    for (uint64_t seed = 0; seed < 2000; ++seed) {
      loaded += succeeds([&] { sample.second(mutated(sample.first, seed)).encode(sample.first); });
    }
    EXPECT_GT(loaded, 10);
    EXPECT_LT(loaded, 1990);
  }
}

TEST(TextAssets, FromGguf) {
  const ScratchFolder folder;
  const TextAssets assets = load_text_assets(folder.write("m.gguf", sample_gguf().bytes()));
  EXPECT_THAT(assets.tokenizer.encode("aba"), ElementsAre(3, 2, 0));
  EXPECT_EQ(assets.tokenizer.bytes(7), "");
  EXPECT_THAT(assets.stop_ids, ElementsAre(4, 5));  // its <|im_end|> is not a control token
  EXPECT_THAT(assets.chat_template.value().apply({}, assets.tokenizer).ids, ElementsAre(3, 0, 4));
  EXPECT_EQ(assets.sampling.temperature, 0.5F);
  EXPECT_EQ(assets.sampling.top_k, 20);
  EXPECT_FALSE(assets.sampling.top_p);
}

class TextFolder : public testing::Test {
 protected:
  TextFolder() { folder_.write("tokenizer.json", "\xef\xbb\xbf" + sample_json()); }

  TextAssets load_with(const std::string& name, const std::string& contents) const {
    folder_.write(name, contents);
    return load_text_assets(folder_.path());
  }

  ScratchFolder folder_;
};

TEST_F(TextFolder, NeedsOnlyTheTokenizer) {
  const TextAssets assets = load_text_assets(folder_.path());
  EXPECT_FALSE(assets.chat_template);
  EXPECT_FALSE(assets.sampling.temperature);
  EXPECT_TRUE(assets.stop_ids.empty());
}

TEST_F(TextFolder, UnitesStopTokens) {
  folder_.write("config.json", R"({"eos_token_id": 2, "text_config": {"eos_token_id": [1, 99]}})");
  folder_.write("generation_config.json", R"({"eos_token_id": [4, 2]})");
  const auto assets = load_with("tokenizer_config.json", R"({"eos_token": {"content": "<s>"}})");
  EXPECT_THAT(assets.stop_ids, ElementsAre(1, 2, 4, 6));
}

TEST_F(TextFolder, PrefersTheNewestPlaceForTheTemplate) {
  const auto source_with = [&](const char* name, const char* contents) {
    return load_with(name, contents).chat_template.value().source;
  };
  EXPECT_EQ(source_with("chat_template.json", R"({"chat_template": "1"})"), "1");
  EXPECT_EQ(source_with("tokenizer_config.json", R"({"chat_template": [
      {"name": "rag", "template": "x"}, {"name": "default", "template": "2"}]})"),
            "2");
  EXPECT_EQ(source_with("chat_template.jinja",
                        "\xef\xbb\xbf"
                        "3"),
            "3");
  const auto assets = load_with("special_tokens_map.json", R"({"bos_token": "<s>"})");
  EXPECT_THAT(assets.chat_template->special_tokens, ElementsAre(Pair("bos_token", "<s>")));
}

TEST_F(TextFolder, ReadsSamplingDefaults) {
  const SamplingDefaults sampling = load_with("generation_config.json", R"({
      "temperature": 1, "top_k": -1, "top_p": 0.95, "min_p": null, "repetition_penalty": 1.5})")
                                        .sampling;
  EXPECT_EQ(sampling.temperature, 1.0F);
  EXPECT_EQ(sampling.top_k, 0);
  EXPECT_EQ(sampling.top_p, 0.95F);
  EXPECT_FALSE(sampling.min_p);
  EXPECT_EQ(sampling.repetition_penalty, 1.5F);
  const char* greedy = R"({"do_sample": false, "temperature": 0.6})";
  EXPECT_EQ(load_with("generation_config.json", greedy).sampling.temperature, 0.0F);
}

TEST_F(TextFolder, NamesTheBadFile) {
  const std::string name = "generation_config.json";
  EXPECT_ERROR(load_with(name, R"({"top_p": 7})"), name + ": top_p is 7, not between 0 and 1");
  EXPECT_ERROR(load_with(name, R"({"top_k": "x"})"), name + ": top_k is not a number");
  EXPECT_ERROR(load_with(name, R"({"eos_token_id": "x"})"), name + ": eos_token_id is not an id");
  EXPECT_ERROR(load_with(name, "[]"), name + ": not a JSON object");
  std::filesystem::create_symlink("absent", folder_.path() / "chat_template.jinja");
  EXPECT_ERROR(load_with(name, "{}"), "chat_template.jinja: No such file");
}

}  // namespace
}  // namespace godwit
