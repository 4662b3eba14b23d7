#include "text/text_assets.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/file.h"
#include "core/json.h"
#include "formats/gguf.h"
#include "text/sampling_ranges.h"
#include "text/tokenizer_spec.h"

namespace godwit {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

// Some models list only one of their end tokens, so these count wherever they are control tokens.
constexpr std::string_view kCommonEndTokens[] = {"<|im_end|>", "<|endoftext|>", "<|eot_id|>"};

// Ids outside the vocabulary are left out: configs often keep their base class's default.
std::vector<int32_t> stop_ids(const Tokenizer& tokenizer, std::vector<int64_t> listed) {
  for (const std::string_view spelling : kCommonEndTokens) {
    listed.push_back(tokenizer.find_control(spelling).value_or(-1));
  }
  std::erase_if(listed, [&](int64_t id) { return id < 0 || id >= tokenizer.size(); });
  std::sort(listed.begin(), listed.end());
  return {listed.begin(), std::unique(listed.begin(), listed.end())};
}

template <class T>
std::optional<T> in_range(std::optional<double> value, ValidRange<T> range,
                          const std::string& origin, std::string_view key) {
  if (!value) return std::nullopt;
  require(*value >= range.least && *value <= range.most, "{}: {} is {}, not between {} and {}",
          origin, key, *value, range.least, range.most);
  return static_cast<T>(*value);
}

// `number(key)` looks a setting up. A negative top_k is a common way to turn it off.
template <class Lookup>
SamplingDefaults read_sampling(const std::string& origin, const Lookup& number,
                               const char* temperature_key, const char* repetition_key) {
  const auto read = [&](const char* key, ValidRange<float> range) {
    return in_range(number(key), range, origin, key);
  };
  auto top_k = in_range<int32_t>(number("top_k"), {-1, kTopKRange.most}, origin, "top_k");
  if (top_k == -1) top_k = 0;
  return {.temperature = read(temperature_key, kTemperatureRange),
          .top_k = top_k,
          .top_p = read("top_p", kProbabilityRange),
          .min_p = read("min_p", kProbabilityRange),
          .repetition_penalty = read(repetition_key, kRepetitionPenaltyRange),
          .presence_penalty = read("presence_penalty", kLogitPenaltyRange),
          .frequency_penalty = read("frequency_penalty", kLogitPenaltyRange)};
}

// A link that leads nowhere, as an unfinished download leaves, is present and fails when read.
bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

// One of a checkpoint's JSON objects. An absent file has no keys.
class Settings {
 public:
  explicit Settings(const fs::path& path)
      : name_(path.string()), root_(is_present(path) ? read_json_file(path) : Json::object()) {
    require(root_.is_object(), "{}: not a JSON object", name_);
  }

  const std::string& name() const { return name_; }

  // Null where the path of keys leads nowhere.
  Json operator[](const std::string& path) const {
    const Json::json_pointer pointer("/" + path);
    return root_.contains(pointer) ? root_[pointer] : Json();
  }

  std::optional<double> number(const std::string& key) const {
    const Json value = (*this)[key];
    if (value.is_null()) return std::nullopt;
    require(value.is_number(), "{}: {} is not a number", name_, key);
    return value.get<double>();
  }

  // A token is a string, or an object with the string as its `content`.
  std::optional<std::string> token(const std::string& key) const {
    for (const Json& value : {(*this)[key], (*this)[key + "/content"]}) {
      if (value.is_string()) return value.get<std::string>();
    }
    return std::nullopt;
  }

  void append_ids(const std::string& key, std::vector<int64_t>& ids) const {
    for (const Json& id : (*this)[key]) {  // a lone number is a range of one
      require(id.is_number_integer(), "{}: {} is not an id or a list of ids", name_, key);
      ids.push_back(id.get<int64_t>());
    }
  }

  // Either the template itself or a list of named ones.
  std::optional<ChatTemplate> chat_template() const {
    Json source = (*this)["chat_template"];
    if (source.is_null()) return std::nullopt;
    if (source.is_array()) {
      const auto named = std::find_if(source.begin(), source.end(), [](Json& entry) {
        return entry.is_object() && entry["name"] == Json("default");
      });
      require(named != source.end(), "{}: no chat_template is named 'default'", name_);
      source = Json((*named)["template"]);
    }
    require(source.is_string(), "{}: chat_template is not a string", name_);
    return ChatTemplate{.origin = name_, .source = source.get<std::string>()};
  }

 private:
  std::string name_;
  Json root_;
};

std::optional<ChatTemplate> find_chat_template(const fs::path& folder, const Settings& config) {
  if (const fs::path path = folder / "chat_template.jinja"; is_present(path)) {
    std::string source = read_text_file(path, kMaxTemplateBytes);
    reject_placeholder(source, path.string());
    return ChatTemplate{.origin = path.string(), .source = std::move(source)};
  }
  if (auto found = config.chat_template()) return found;
  return Settings(folder / "chat_template.json").chat_template();
}

TextAssets load_from_folder(const fs::path& folder) {
  const fs::path path = folder / "tokenizer.json";
  TextAssets assets{Tokenizer(parse_tokenizer_json(read_text_file(path), path.string()))};

  const Settings config(folder / "config.json");
  const Settings generation(folder / "generation_config.json");
  const Settings tokenizer_config(folder / "tokenizer_config.json");
  const Settings token_map(folder / "special_tokens_map.json");
  const auto spelling_of = [&](const char* key) {
    const auto spelling = tokenizer_config.token(key);
    return spelling ? spelling : token_map.token(key);
  };

  assets.chat_template = find_chat_template(folder, tokenizer_config);
  for (const char* key : {"bos_token", "eos_token", "unk_token", "pad_token"}) {
    if (const auto spelling = spelling_of(key); spelling && assets.chat_template) {
      assets.chat_template->special_tokens.emplace_back(key, *spelling);
    }
  }

  std::vector<int64_t> listed;
  generation.append_ids("eos_token_id", listed);
  config.append_ids("eos_token_id", listed);
  config.append_ids("text_config/eos_token_id", listed);
  const auto eos = assets.tokenizer.encode_fragment(spelling_of("eos_token").value_or(""));
  if (eos.size() == 1) listed.push_back(eos.front());
  assets.stop_ids = stop_ids(assets.tokenizer, std::move(listed));

  assets.sampling = read_sampling(
      generation.name(), [&](const char* key) { return generation.number(key); }, "temperature",
      "repetition_penalty");
  if (generation["do_sample"] == false) assets.sampling.temperature = 0.0F;
  return assets;
}

TextAssets load_from_gguf(const Gguf& file) {
  TextAssets assets{Tokenizer(read_gguf_tokenizer(file))};
  const auto id_of = [&](std::string_view name) {
    const int64_t id = file.integer(fmt::format("tokenizer.ggml.{}_token_id", name)).value_or(-1);
    return static_cast<int32_t>(std::clamp<int64_t>(id, -1, kMaxVocabulary));
  };
  assets.stop_ids = stop_ids(assets.tokenizer, {id_of("eos"), id_of("eot"), id_of("eom")});

  if (const auto source = file.string("tokenizer.chat_template")) {
    assets.chat_template = {.origin = file.name() + ": chat template",
                            .source = std::string(*source)};
    for (const auto& [variable, name] : {std::pair{"bos_token", "bos"},
                                         {"eos_token", "eos"},
                                         {"unk_token", "unknown"},
                                         {"pad_token", "padding"}}) {
      const std::string_view spelling = assets.tokenizer.bytes(id_of(name));
      if (!spelling.empty()) assets.chat_template->special_tokens.emplace_back(variable, spelling);
    }
  }

  assets.sampling = read_sampling(
      file.name(),
      [&](const char* key) { return file.number(fmt::format("general.sampling.{}", key)); }, "temp",
      "penalty_repeat");
  return assets;
}

}  // namespace

TextAssets load_text_assets(const fs::path& path) {
  std::error_code unreadable;  // Gguf::open then gives the cause
  return fs::is_directory(path, unreadable) ? load_from_folder(path)
                                            : load_from_gguf(Gguf::open(path));
}

}  // namespace godwit
