// Reads the `tokenizers` library's tokenizer.json. Whatever would change the ids and is not
// implemented is refused by name.

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"
#include "text/tokenizer_spec.h"

namespace godwit {
namespace {

using Json = nlohmann::json;

const Json& member(const Json& object, const char* key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

const Json& array_member(const Json& object, const char* key) {
  const Json& array = member(object, key);
  require(array.is_array() || array.is_null(), "'{}' is not a list", key);
  return array;
}

std::string type_of(const Json& step) { return step.at("type").get<std::string>(); }

bool flag(const Json& object, const char* key, bool fallback = false) {
  const Json& value = member(object, key);
  return value.is_null() ? fallback : value.get<bool>();
}

int32_t token_id(const Json& id) {
  if (id.is_number_unsigned() && id.get<uint64_t>() < kMaxVocabulary) return id.get<int32_t>();
  fail("token id {:.40} is not a whole number below {}", id.dump(), kMaxVocabulary);
}

// Receives the parser's events and builds the document, except for the model's two large tables,
// which go into flat arrays several times faster.
class DocumentBuilder {
 public:
  Json root;
  std::vector<std::pair<std::string, int32_t>> vocabulary;
  std::vector<std::pair<std::string, std::string>> merges;

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*spelling*/) { return add(value); }
  static bool binary(const Json::binary_t& /*never in text*/) { return false; }

  bool key(const std::string& name) {
    key_ = name;
    return true;
  }

  bool string(const std::string& value) {
    if (place_ == Place::kMerges) {
      merges.push_back(split_merge(value));
    } else if (place_ == Place::kPair) {
      auto& [left, right] = merges.back();
      require(right.empty(), "a merge is not two tokens");
      (left.empty() ? left : right) = value;
    } else {
      add(value);
    }
    return true;
  }

  bool start_object(size_t /*size*/) {
    return open(Json::value_t::object, "vocab", Place::kVocabulary);
  }
  bool start_array(size_t /*size*/) {
    if (place_ != Place::kMerges) return open(Json::value_t::array, "merges", Place::kMerges);
    merges.emplace_back();
    place_ = Place::kPair;
    return true;
  }
  bool end_object() { return end_array(); }
  bool end_array() {
    if (place_ == Place::kDocument) open_.pop_back();
    place_ = place_ == Place::kPair ? Place::kMerges : Place::kDocument;
    return true;
  }

  static bool parse_error(size_t at, const std::string& /*token*/,
                          const std::exception& /*cause*/) {
    fail("invalid JSON at byte {}", at);
  }

 private:
  enum class Place { kDocument, kVocabulary, kMerges, kPair };

  bool add(Json value) {
    if (place_ == Place::kVocabulary) {
      vocabulary.emplace_back(key_, token_id(value));
    } else {
      next_slot() = std::move(value);
    }
    return true;
  }

  Json& next_slot() {
    require(place_ == Place::kDocument, "the vocabulary or the merges hold a misplaced value");
    if (open_.empty()) return root;
    return open_.back()->is_array() ? open_.back()->emplace_back() : (*open_.back())[key_];
  }

  // Opens a container, which is `table` if the model calls it `table_key`.
  bool open(Json::value_t type, std::string_view table_key, Place table) {
    require(open_.size() < kMaxJsonDepth, "JSON nested deeper than {}", kMaxJsonDepth);
    Json& container = next_slot() = type;
    if (open_.size() == 2 && open_.back() == &member(root, "model") && key_ == table_key) {
      place_ = table;
    } else {
      open_.push_back(&container);
    }
    return true;
  }

  std::vector<Json*> open_;
  std::string key_;
  Place place_ = Place::kDocument;
};

// The steps of one stage, with any Sequence (whose list is called `list_key`) flattened.
std::vector<const Json*> steps_of(const Json& stage, const char* list_key) {
  if (stage.is_null()) return {};
  if (type_of(stage) != "Sequence") return {&stage};
  std::vector<const Json*> steps;
  for (const Json& child : array_member(stage, list_key)) {
    const std::vector<const Json*> inner = steps_of(child, list_key);
    steps.insert(steps.end(), inner.begin(), inner.end());
  }
  return steps;
}

void require_plain_bpe(const Json& model) {
  require(model.is_object(), "there is no 'model'");
  const std::string type = model.value("type", "BPE");
  require(type == "BPE", "the {:.40} model is not supported, only byte-level BPE", type);
  for (const char* option :
       {"byte_fallback", "dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    const Json& value = member(model, option);
    require(value.is_null() || value == false || value == 0 || value == Json(""),
            "BPE with {} is not supported", option);
  }
}

// Ids may leave gaps, but a stray one must not size the table.
void require_near(int32_t id, size_t count) {
  require(static_cast<size_t>(id) < count + (1 << 16), "token id {} is far above the {} tokens", id,
          count);
}

void read_model(DocumentBuilder& document, TokenizerSpec& spec) {
  const Json& model = member(document.root, "model");
  require(member(model, "vocab").is_object() && member(model, "merges").is_array(),
          "the model lacks its 'vocab' object or its 'merges' list");
  const size_t count = document.vocabulary.size();
  for (auto& [token, id] : document.vocabulary) {
    require_near(id, count);
    spec.vocabulary.resize(std::max(spec.vocabulary.size(), static_cast<size_t>(id) + 1));
    require(spec.vocabulary[id].empty(), "two tokens have the id {}", id);
    spec.vocabulary[id] = std::move(token);
  }
  spec.merges = std::move(document.merges);
  spec.ignore_merges = flag(model, "ignore_merges");
}

void read_added_tokens(const Json& tokens, TokenizerSpec& spec) {
  for (const Json& entry : tokens) {
    const AddedToken& token = spec.added.emplace_back(AddedToken{
        .id = token_id(entry.at("id")),
        .text = entry.at("content").get<std::string>(),
        .control = flag(entry, "special"),
        .normalized = flag(entry, "normalized"),
    });
    require_near(token.id, spec.vocabulary.size() + tokens.size());
    for (const char* option : {"single_word", "lstrip", "rstrip"}) {
      require(!flag(entry, option), "added token '{:.80}': {} is not supported", token.text,
              option);
    }
  }
}

bool read_normalizer(const Json& normalizer) {
  const std::vector<const Json*> steps = steps_of(normalizer, "normalizers");
  for (const Json* step : steps) {
    require(type_of(*step) == "NFC", "the {:.40} normalizer is not supported", type_of(*step));
  }
  return !steps.empty();
}

SplitRule read_split(const Json& split) {
  require(member(split, "behavior") == Json("Isolated") && !flag(split, "invert"),
          "Split is supported only with the behavior Isolated, not inverted");
  const Json& pattern = member(member(split, "pattern"), "Regex");
  const auto rule =
      pattern.is_string() ? find_split_rule(pattern.get<std::string>()) : std::nullopt;
  if (!rule) fail("the Split pattern {:.300} is not supported", member(split, "pattern").dump());
  return *rule;
}

SplitRule read_pre_tokenizer(const Json& pre_tokenizer) {
  const std::vector<const Json*> steps = steps_of(pre_tokenizer, "pretokenizers");
  std::string names;
  for (const Json* step : steps) {
    names += (names.empty() ? "" : " + ") + type_of(*step);
    if (type_of(*step) == "Digits" && !flag(*step, "individual_digits")) names += " (in runs)";
    if (type_of(*step) != "ByteLevel") continue;
    if (!flag(*step, "use_regex", true)) names += " (no regex)";
    require(!flag(*step, "add_prefix_space"), "ByteLevel with add_prefix_space is not supported");
  }
  if (names == "ByteLevel") return SplitRule::kGpt2;
  if (names == "Digits + ByteLevel") return SplitRule::kSmolLm;
  if (names == "Split + ByteLevel (no regex)") return read_split(*steps.front());
  fail("the pre-tokenizer {:.200} is not supported", names.empty() ? "null" : names);
}

void read_post_processor(const Json& post_processor, TokenizerSpec& spec) {
  for (const Json* step : steps_of(post_processor, "processors")) {
    const std::string type = type_of(*step);
    if (type == "ByteLevel") continue;  // it only adjusts offsets
    require(type == "TemplateProcessing", "the {:.40} post-processor is not supported", type);
    std::vector<int32_t>* side = &spec.prefix;
    for (const Json& piece : array_member(*step, "single")) {
      if (piece.contains("Sequence")) {
        side = &spec.suffix;
        continue;
      }
      const auto name = piece.at("SpecialToken").at("id").get<std::string>();
      for (const Json& id : array_member(step->at("special_tokens").at(name), "ids")) {
        require(side->size() < 64, "the post-processor adds more than 64 tokens");
        side->push_back(token_id(id));
      }
    }
  }
}

void require_byte_level_decoder(const Json& decoder) {
  for (const Json* step : steps_of(decoder, "decoders")) {
    require(type_of(*step) == "ByteLevel", "the {:.40} decoder is not supported", type_of(*step));
  }
}

}  // namespace

TokenizerSpec parse_tokenizer_json(std::string_view text, const std::string& origin) {
  reject_placeholder(text, origin);
  TokenizerSpec spec{.origin = origin};
  try {
    DocumentBuilder document;
    Json::sax_parse(text, &document);
    const Json& root = document.root;
    require_plain_bpe(member(root, "model"));
    spec.nfc = read_normalizer(member(root, "normalizer"));
    spec.split = read_pre_tokenizer(member(root, "pre_tokenizer"));
    read_post_processor(member(root, "post_processor"), spec);
    require_byte_level_decoder(member(root, "decoder"));
    read_model(document, spec);
    read_added_tokens(array_member(root, "added_tokens"), spec);
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();
    fail("{}: malformed tokenizer: {:.200}", origin, what.substr(what.find(' ') + 1));
  } catch (const Error& error) {
    fail("{}: {}", origin, error.what());
  }
  return spec;
}

}  // namespace godwit
