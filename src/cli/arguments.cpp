#include "cli/arguments.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <limits>
#include <memory>
#include <sstream>

#include "cli/commands.h"
#include "cli/console.h"
#include "frontend/device_name.h"
#include "models/random_checkpoint.h"
#include "text/sampling_ranges.h"

namespace godwit::cli {
namespace {

using Action = std::function<void()>;

constexpr int kMaxThreads = 1024;
constexpr int kMaxRepeats = 1000;
constexpr int kMaxQueue = 1024;

[[noreturn]] void reject(const std::string& name, std::string_view expected,
                         const std::string& text) {
  throw CLI::ValidationError(name, fmt::format("expected {}, found '{}'", expected, text));
}

/// Numbers are read here because CLI11 takes "010" for 8 and "" for 0, and lets NaN through.
template <class Number>
Number parse_number(const std::string& name, const std::string& text, Number least, Number most) {
  Number value{};
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  if (error != std::errc() || stop != end || !(value >= least && value <= most)) {
    const char* kind = std::is_integral_v<Number> ? "a whole number" : "a number";
    reject(name, fmt::format("{} from {} to {}", kind, least, most), text);
  }
  return value;
}

/// The items between commas, without the spaces around them. There is at least one.
std::vector<std::string> split_list(const std::string& text) {
  std::vector<std::string> items;
  std::istringstream list(text + ",");
  for (std::string item; std::getline(list, item, ',');) items.push_back(CLI::detail::trim(item));
  return items;
}

/// Refuses a key that no header can carry, such as one from a file with CRLF, without showing it.
std::string parse_key(const std::string& name, const std::string& key) {
  if (key.empty()) reject(name, "a key", key);
  if (key.find_first_of("\r\n") != std::string::npos || key.ends_with(' ') || key.ends_with('\t')) {
    throw CLI::ValidationError(
        name, "the key has a line break or ends in white space, so no client could send it");
  }
  return key;
}

size_t parse_size(const std::string& name, const std::string& text) {
  constexpr std::string_view kPrefixes = "kmgt";
  double amount = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, amount);
  std::string unit = CLI::detail::to_lower(CLI::detail::trim_copy(std::string(stop, end)));
  if (const size_t power = kPrefixes.find(unit[0]); power != std::string_view::npos) {
    amount *= static_cast<double>(size_t{1024} << 10 * power);
    unit.erase(0, unit.ends_with("ib") ? 2 : 1);
  }
  if (error != std::errc() || !(unit.empty() || unit == "b") || !(amount >= 1 && amount < 0x1p60)) {
    reject(name, "a size such as 24G or 500M", text);
  }
  return static_cast<size_t>(amount);
}

/// Adds a command's options, under the latest heading.
class Options {
 public:
  Options(CLI::App& app, const std::string& name, const std::string& description)
      : command_(*app.add_subcommand(name, description)) {}

  CLI::App& command() { return command_; }
  void heading(const std::string& text) { heading_ = text; }

  /// `store` takes the option's name, for errors, and its value.
  CLI::Option* add(const std::string& names, const std::string& value_name, const std::string& help,
                   const std::function<void(const std::string&, const std::string&)>& store) {
    const std::string name = names.substr(names.rfind(',') + 1);
    const auto callback = [name, store](const CLI::results_t& values) {
      store(name, values.back());
      return true;
    };
    return command_.add_option(names, callback, help)->type_name(value_name)->group(heading_);
  }

  template <class Target>
  CLI::Option* text(const std::string& names, const std::string& value_name, Target& target,
                    const std::string& help) {
    return add(names, value_name, help,
               [&target](const std::string&, const std::string& value) { target = value; });
  }

  /// Text that may not be empty. `expected` describes it, for the error.
  CLI::Option* word(const std::string& names, const std::string& value_name, const char* expected,
                    auto& target, const std::string& help) {
    return add(names, value_name, help,
               [&target, expected](const auto& name, const std::string& value) {
                 if (value.empty()) reject(name, expected, value);
                 target = value;
               });
  }

  CLI::Option* path(const std::string& names, const std::string& value_name, auto& target,
                    const std::string& help) {
    return word(names, value_name, "a path", target, help);
  }

  template <class Target, class Number>
  CLI::Option* number(const std::string& names, Target& target, Number least, Number most,
                      const std::string& help) {
    return add(names, std::is_integral_v<Number> ? "N" : "X", help,
               [&target, least, most](const std::string& name, const std::string& value) {
                 target = parse_number(name, value, least, most);
               });
  }

  template <class Number>
  CLI::Option* number(const std::string& names, auto& target, ValidRange<Number> range,
                      const std::string& help) {
    return number(names, target, range.least, range.most, help);
  }

  CLI::Option* size(const std::string& name, auto& target, const std::string& help) {
    return add(name, "SIZE", help, [&target](const std::string& option, const std::string& value) {
      target = parse_size(option, value);
    });
  }

  template <class Value, class Target>
  CLI::Option* choice(const std::string& names, Target& target,
                      const std::vector<std::pair<std::string, Value>>& choices,
                      const std::string& help) {
    std::string all;
    for (const auto& [spelling, value] : choices) all += (all.empty() ? "" : "|") + spelling;
    return add(names, all, help, [&target, choices, all](const auto& name, const auto& text) {
      const auto found = std::ranges::find(choices, CLI::detail::to_lower(text),
                                           &std::pair<std::string, Value>::first);
      if (found == choices.end()) reject(name, all, text);
      target = found->second;
    });
  }

  CLI::Option* flag(const std::string& name, bool& target, const std::string& help) {
    return command_.add_flag(name, target, help)->group(heading_);
  }

 private:
  CLI::App& command_;
  std::string heading_ = "Options";
};

CLI::Option* add_model(Options& add, std::string& model, const std::string& names = "-m,--model") {
  return add.word(names, "MODEL", "a path or a hub name", model,
                  "A GGUF file, a checkpoint folder or OWNER/NAME[:QUANT]");
}

CLI::Option* add_random_model(Options& add, ModelOptions& options) {
  CLI::Option* random = add.path("--random", "CONFIG.json", options.random_config,
                                 "Make a model of this shape with random weights");
  std::vector<std::pair<std::string, std::string>> mixes;
  for (const std::string_view name : random_mix_names()) mixes.emplace_back(name, name);
  options.random_mix = mixes.front().first;
  add.choice("--mix", options.random_mix, mixes,
             fmt::format("The weight types of --random [{}]", options.random_mix))
      ->needs(random);
  return random;
}

std::vector<std::pair<std::string, KvType>> kv_choices() {
  std::vector<std::pair<std::string, KvType>> choices;
  choices.reserve(kKvTypeNames.size());
  for (const std::string_view name : kKvTypeNames) {
    choices.emplace_back(name, static_cast<KvType>(choices.size()));
  }
  return choices;
}

std::vector<KvType> parse_kv_types(const std::string& name, const std::string& text) {
  std::vector<KvType> types;
  for (const std::string& item : split_list(CLI::detail::to_lower(text))) {
    const auto* found = std::ranges::find(kKvTypeNames, item);
    if (found == kKvTypeNames.end()) {
      reject(name, "a list of types from " + CLI::detail::join(kKvTypeNames, ", "), text);
    }
    const auto type = static_cast<KvType>(found - kKvTypeNames.begin());
    if (std::ranges::count(types, type) == 0) types.push_back(type);
  }
  return types;
}

void add_engine_options(Options& add, ModelOptions& options) {
  add.heading("Device");
  add.add("--device", kDeviceNames, "auto takes a GPU if there is one: see godwit devices",
          [&options](const std::string& name, const std::string& text) {
            if (!choose_device(text, options.device)) reject(name, kDeviceNames, text);
          });
  add.number("--threads", options.device.threads, 1, kMaxThreads, "CPU threads [every core]");
  add.flag("--portable-kernels", options.device.portable_kernels,
           "Use only the kernels that every supported GPU can run");
  add.choice<Precision>("--precision", options.plan.precision,
                        {{"fast", Precision::kFast}, {"f32", Precision::kF32}},
                        "f32 keeps activations and cache in float32 [fast]");
  add.number("--draft", options.plan.drafts, 0, kMaxDrafts,
             fmt::format("Tokens to draft ahead; 0 is off [{}]",
                         options.plan.drafts ? "0" : "as many as pay"));
  add.path("--draft-model", "FILE", options.draft_model, "A GGUF file with the model's draft head");

  add.heading("Memory and context");
  add.number("--ctx", options.plan.context, 1, kMaxContext,
             "The longest sequence [the trained length, or what fits]");
  add.number("--cache-tokens", options.plan.cache_tokens, 1, kMaxCacheTokens,
             "The cache that all sequences share [up to a context each]");
  add.number("--chunk", options.plan.chunk, 1, kMaxChunk,
             "Prefill rows per step; 1 decodes [GPU 8192, CPU 512]");
  add.number("--yarn", options.yarn_factor, 1.0, 1024.0, "Stretch the trained length X times");
  add.choice<WeightType>("--quantize", options.quantize,
                         {{"q8_0", WeightType::kQ8_0}, {"q4_0", WeightType::kQ4_0}},
                         "Quantise large matrices while loading");
  add.choice("--kv", options.plan.kv.type, kv_choices(), "The cache's type [f16]");
  add.number("--kv-window", options.plan.kv.window, 0, KvOptions::kMaxWindow,
             "The latest tokens that a compressed cache keeps exact [128]");
  add.size("--gpu-memory", options.plan.memory_limit,
           "Use at most this much of the device, such as 24G");
  add.choice<NgramPlacement>("--ngram-table", options.plan.ngram_table,
                             {{"auto", NgramPlacement::kAuto},
                              {"pinned", NgramPlacement::kPinned},
                              {"mapped", NgramPlacement::kMapped}},
                             "auto pins the table for a GPU if there is room");
}

void add_sampling_options(Options& add, SamplingDefaults& sampling) {
  add.heading("Sampling (defaults come from the model)");
  add.number("--temp", sampling.temperature, kTemperatureRange, "Temperature; 0 is greedy");
  add.number("--top-k", sampling.top_k, kTopKRange, "Keep the N likeliest tokens; 0 keeps all");
  add.number("--top-p", sampling.top_p, kProbabilityRange,
             "Keep the likeliest until they sum to X");
  add.number("--min-p", sampling.min_p, kProbabilityRange,
             "Drop tokens under X times the likeliest");
  add.number("--repetition-penalty", sampling.repetition_penalty, kRepetitionPenaltyRange,
             "Shrink logits of prompt and reply tokens; 1 is off");
  add.number("--presence-penalty", sampling.presence_penalty, kLogitPenaltyRange,
             "Subtract X from the logits of reply tokens");
  add.number("--frequency-penalty", sampling.frequency_penalty, kLogitPenaltyRange,
             "Subtract X for each time a token is in the reply");
}

void add_cache_options(Options& add, PrefixCacheOptions& cache) {
  add.heading("Prefix cache");
  add.add("--cache-ram", "SIZE", "Host memory for it [up to a quarter of what is free]",
          [&cache](const std::string& name, const std::string& value) {
            cache.host_bytes = value == "0" ? 0 : parse_size(name, value);
          });
  CLI::Option* folder =
      add.path("--cache-dir", "DIR", cache.folder, "Keep what prompts leave here, for later runs");
  add.size("--cache-dir-size", cache.folder_bytes, "The most that the folder holds [32G]")
      ->needs(folder);
}

/// A command's action runs after parsing, so it shares ownership of the options.
template <class Parsed>
void on_parsed(Options& add, Action& action, const std::shared_ptr<Parsed>& options,
               void (*command)(const Parsed&), const std::vector<CLI::Option*>& one_of = {}) {
  add.command().callback([&action, options, command, one_of] {
    if (!one_of.empty() && one_of.front()->empty() == one_of.back()->empty()) {
      throw CLI::ValidationError(fmt::format("give either {} or {}", one_of.front()->get_name(),
                                             one_of.back()->get_name()));
    }
    action = [options, command] { command(*options); };
  });
}

void add_run(CLI::App& app, Action& action) {
  const auto options = std::make_shared<RunOptions>();
  Options add(app, "run", "Answer a prompt, or chat when there is none");
  add_model(add, options->model.model)->required();
  CLI::Option* prompt = add.text("-p,--prompt", "TEXT", options->prompt, "The prompt");
  add.path("-f,--file", "FILE", options->prompt_file, "Read the prompt from a file; - is stdin")
      ->excludes(prompt);
  add.number("-n,--max-tokens", options->max_tokens, 1, std::numeric_limits<int>::max(),
             "The longest reply [until the context is full]");
  CLI::Option* raw = add.flag("--raw", options->raw, "Continue the prompt, with no chat template");
  add.text("--system", "TEXT", options->system, "The system message")->excludes(raw);
  add.flag("--no-think", options->no_think, "Ask for an answer without reasoning")->excludes(raw);
  add_sampling_options(add, options->sampling);
  add.number("--seed", options->seed, uint64_t{0}, std::numeric_limits<uint64_t>::max(),
             "Makes the reply repeatable [random]");
  add_engine_options(add, options->model);
  add_cache_options(add, options->cache);
  add.command().footer(
      "The answer goes to stdout; reasoning and figures go to stderr.\n"
      "In a chat each line is a turn. Ctrl-C stops a reply, and Ctrl-D leaves.");
  on_parsed(add, action, options, run);
}

void add_network_options(Options& add, ServeOptions& options) {
  add.heading("Network");
  add.word("--host", "HOST", "an address or a host name", options.http.host,
           "The address to listen on [127.0.0.1]");
  add.number("--port", options.http.port, 0, 65535, "0 takes any that is free [8080]");
  add.add("--api-key", "KEY", "What clients must present",
          [&options](const std::string& name, const std::string& key) {
            options.access.api_key = parse_key(name, key);
          })
      ->envname("GODWIT_API_KEY");
  const auto add_list = [&](const char* name, const char* value_name, const char* help,
                            std::vector<std::string>& list) {
    add.add(name, value_name, help,
            [&list](const std::string&, const std::string& text) { list = split_list(text); });
  };
  add_list("--allow-origin", "URL,URL", "Sites whose pages may call; * is any",
           options.access.origins);
  add_list("--allow-host", "NAME,NAME", "Other names of this server; * is any",
           options.access.hosts);
  add.size("--max-body", options.http.max_body_bytes, "The largest request [64M]");
  add.number("--idle-timeout", options.http.idle_seconds, 0.1, 86400.0,
             "Seconds that a client may stall [60]");
  add.number("--grace", options.http.grace_seconds, 0.0, 86400.0,
             "Seconds that replies get to end after a signal [30]");
}

void add_serve(CLI::App& app, Action& action) {
  const auto options = std::make_shared<ServeOptions>();
  Options add(app, "serve", "Serve the OpenAI and Anthropic APIs, and a chat page");
  CLI::Option* model = add_model(add, options->model.model);
  CLI::Option* random = add_random_model(add, options->model);
  options->model.plan.slots = 4;
  add.number("--parallel", options->model.plan.slots, 1, kMaxSlots, "Replies to make at once [4]");
  add.number("--queue", options->max_waiting, 0, kMaxQueue, "Requests that may wait [256]");
  add.flag("--no-think", options->no_think, "Answer without reasoning, unless a request asks");
  add_network_options(add, *options);
  add_sampling_options(add, options->sampling);
  add_engine_options(add, options->model);
  add_cache_options(add, options->cache);
  on_parsed(add, action, options, serve, {model, random});
}

void add_eval(CLI::App& app, Action& action) {
  const auto options = std::make_shared<EvalOptions>();
  Options add(app, "eval", "Measure perplexity, in windows of --ctx tokens");
  add_model(add, options->model.model)->required();
  CLI::Option* ids = add.path("--ids", "FILE", options->ids_file, "A JSON array of token ids");
  CLI::Option* text = add.path("-f,--file", "FILE", options->text_file, "Text; - is stdin");
  CLI::Option* logits = add.path("--save-logits", "FILE", options->logits_file,
                                 "Write f32 logits [tokens, vocabulary] as safetensors");
  CLI::Option* compare =
      add.add("--kv-compare", "A,B", "Compare these types of cache with f16",
              [&types = options->kv_compare](const std::string& name, const std::string& value) {
                types = parse_kv_types(name, value);
              });
  add.flag("--json", options->json, "Print the result as JSON");
  options->model.plan.drafts = 0;
  add_engine_options(add, options->model);
  compare->excludes(logits, add.command().get_option("--kv"));
  on_parsed(add, action, options, eval, {ids, text});
}

void add_bench(CLI::App& app, Action& action) {
  const auto options = std::make_shared<BenchOptions>();
  Options add(app, "bench", "Measure prefill and decode rates");
  CLI::Option* model = add_model(add, options->model.model);
  CLI::Option* random = add_random_model(add, options->model);
  add.number("-p,--prefill", options->prefill_tokens, 0, kMaxContext,
             "Tokens to prefill; 0 skips [GPU 4096, CPU 512]");
  add.number("-n,--decode", options->decode_tokens, 0, kMaxContext,
             "Tokens to decode in each sequence; 0 skips [128]");
  add.add("-d,--depth", "N,N", "Tokens already in each sequence [0]",
          [options](const std::string& name, const std::string& list) {
            options->depths.clear();
            for (const std::string& depth : CLI::detail::split(list, ',')) {
              options->depths.push_back(parse_number(name, depth, 0, kMaxContext));
            }
          });
  add.number("--batch", options->batch, 1, kMaxSlots, "Sequences to decode together [1]");
  add.number("--repeat", options->repeats, 1, kMaxRepeats, "Report the median of N timings [1]");
  add.flag("--check", options->check, "Compare each layer with f32, and attention at each depth");
  add.flag("--profile", options->profile, "Also time each stage of a step, beside its floor");
  add.flag("--skew", options->skew, "Decode with made-up, skewed routing, for offloaded experts");
  add.flag("--json", options->json, "Print a JSON list with an object for each depth");
  options->model.plan.drafts = 0;
  add_engine_options(add, options->model);
  on_parsed(add, action, options, bench, {model, random});
}

void add_tokenize(CLI::App& app, Action& action) {
  const auto model = std::make_shared<std::string>();
  Options add(app, "tokenize", "Turn the text on stdin into a JSON array of token ids");
  add_model(add, *model)->required();
  on_parsed(add, action, model, tokenize);
}

void add_inspect(CLI::App& app, Action& action) {
  const auto options = std::make_shared<ModelOptions>();
  Options add(app, "inspect", "List a model's tensors and its memory plan, without loading it");
  add_model(add, options->model)->required();
  add_engine_options(add, *options);
  on_parsed(add, action, options, inspect);
}

void add_devices(CLI::App& app, Action& action) {
  app.add_subcommand("devices", "List the devices that --device can name")->callback([&action] {
    action = devices;
  });
}

void add_pull(CLI::App& app, Action& action) {
  const auto model = std::make_shared<std::string>();
  Options add(app, "pull", "Download or update a model, and print its local path");
  add_model(add, *model, "MODEL")->type_name("")->required();
  on_parsed(add, action, model, pull);
}

/// A word that was not understood comes first: it is often why something else seems to be missing.
std::string explain(const CLI::App& app, const CLI::ParseError& error) {
  const std::vector<CLI::App*> commands = app.get_subcommands();
  const std::vector<std::string> unknown = app.remaining(true);
  std::string problem = error.what();
  if (!unknown.empty()) {
    problem = fmt::format("'{}' is not {}", unknown.front(),
                          commands.empty() ? "a command" : "an option here");
  }
  return fmt::format("{} (see godwit {}--help)", problem,
                     commands.empty() ? "" : commands.front()->get_name() + " ");
}

}  // namespace

Action parse_arguments(int argc, const char* const* argv) {
  CLI::App app("Runs language models at long context, on one GPU or on the CPU.", "godwit");
  app.set_version_flag("--version", "godwit " GODWIT_VERSION);
  app.require_subcommand(0, 1);
  Action action;
  for (const auto add : {add_run, add_serve, add_eval, add_bench, add_tokenize, add_inspect,
                         add_devices, add_pull}) {
    add(app, action);
  }
  app.footer(
      "Try: godwit run -m Qwen/Qwen3.5-0.8B -p \"Why do godwits fly so far?\"\n"
      "godwit COMMAND --help lists a command's options.");

  try {
    app.parse(argc, argv);
    if (!action) throw CLI::RequiredError("A command");
  } catch (const CLI::Success& request) {
    std::ostringstream text;
    app.exit(request, text);
    return [text = text.str()] { print(text); };
  } catch (const CLI::ParseError& error) {
    throw UsageError(explain(app, error));
  }
  return action;
}

}  // namespace godwit::cli
