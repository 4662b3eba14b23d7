#include "server/apis/common.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "server/api_error.h"
#include "server/json_writer.h"
#include "text/sampling_ranges.h"

namespace godwit::server {
namespace {

bool is_space(char c) { return c == ' ' || c == '\n' || c == '\t' || c == '\r'; }

const std::string& bounded_string(const Field& field, size_t most) {
  const std::string& text = field.string();
  if (text.size() > most) {
    field.reject(fmt::format("{} bytes, and the limit is {}", text.size(), most));
  }
  return text;
}

}  // namespace

ApiRequest read_common_fields(const Field& body) {
  if (!body.is_object()) body.reject("expected a JSON object");
  body.reject_unsupported({"logit_bias", "allowed_token_ids", "bad_words", "min_tokens",
                           "use_beam_search", "prompt_logprobs", "truncate_prompt_tokens",
                           "include_stop_str_in_output", "grammar", "json_schema", "regex", "ebnf",
                           "guided_json", "guided_regex", "guided_choice", "guided_grammar",
                           "structured_outputs", "chat_template", "mirostat"});
  for (const Field& count : {body["n"], body["best_of"]}) {
    if (count.integer(1) > 1) count.reject("only 1 is supported; send a request for each reply");
  }

  ApiRequest request;
  if (const Field model = body["model"]) request.model = bounded_string(model, kMaxModelNameBytes);
  request.stream = body["stream"].boolean().value_or(false);
  request.seed = body["seed"].bits();
  request.stop_tokens = body["stop_token_ids"].token_ids();
  if (request.stop_tokens.size() > kMaxStops) {
    body["stop_token_ids"].reject(fmt::format("the limit is {} tokens", kMaxStops));
  }
  request.ignore_eos = body["ignore_eos"].boolean().value_or(false);
  const auto within = [](const Field& field, ValidRange<float> range) {
    return field.number(range.least, range.most);
  };
  // OpenAI's API allows less of the temperature and its two penalties than the sampler does.
  request.sampling = {
      .temperature = body["temperature"].number(0, 2),
      .top_k = body["top_k"].integer(-1),
      .top_p = within(body["top_p"], kProbabilityRange),
      .min_p = within(body["min_p"], kProbabilityRange),
      .repetition_penalty = within(body["repetition_penalty"].otherwise(body["repeat_penalty"]),
                                   kRepetitionPenaltyRange),
      .presence_penalty = body["presence_penalty"].number(-2, 2),
      .frequency_penalty = body["frequency_penalty"].number(-2, 2)};
  if (request.sampling.top_k == -1) request.sampling.top_k = 0;
  // This cold, a draw is the greedy one unless logits tie.
  if (request.sampling.temperature.value_or(1) < 1e-5f) request.sampling.temperature = 0;
  return request;
}

std::vector<std::string> read_stops(const Field& stops) {
  std::vector<std::string> strings;
  for (const Field& stop : stops.is_string() ? std::vector{stops} : stops.items(kMaxStops)) {
    if (!bounded_string(stop, kMaxStopBytes).empty()) strings.push_back(stop.string());
  }
  return strings;
}

void read_effort(const Field& effort, Conversation& conversation) {
  if (!effort) return;
  const std::string level =
      effort.one_of({"none", "minimal", "low", "medium", "high", "xhigh", "max"});
  if (!conversation.thinking) conversation.thinking = level != "none";
  if (level == "none" || level == "minimal" || level == "low") {
    conversation.effort = Effort::kLow;
  } else {
    conversation.effort = level == "medium" ? Effort::kMedium : Effort::kHigh;
  }
}

void append_block(std::string& text, std::string_view block) {
  if (block.empty()) return;
  if (!text.empty() && !is_space(text.back()) && !is_space(block.front())) text += '\n';
  text += block;
}

void append_attachment(Message& message, const Field& part, std::string_view kind) {
  append_block(message.text, fmt::format("[{} omitted: this model reads only text]\n", kind));
  if (message.attachment.empty()) message.attachment = part.path();
}

std::string read_past_arguments(const Field& arguments) {
  if (arguments.is_object()) return arguments.text();
  const std::string text = arguments.string_or("");
  if (std::ranges::all_of(text, is_space)) return "{}";
  try {
    return JsonDocument(text).root().object_text();
  } catch (const ApiError&) {
    return object({{"invalid_arguments", text}}).text();
  }
}

const std::string& read_tool_name(const Field& name) {
  const std::string& text = bounded_string(name, kMaxToolNameBytes);
  const auto breaks_a_call = [](unsigned char c) {
    return c <= ' ' || c == '<' || c == '>' || c == '"' || c == '\\';
  };
  if (text.empty() || std::ranges::any_of(text, breaks_a_call)) {
    name.reject("expected a name without white space, quotes, backslashes or angle brackets");
  }
  return text;
}

OfferedTool make_tool(const std::string& name, const std::string& description,
                      const std::string& parameters, bool strict) {
  const Json function = object({{"name", name},
                                {"description", description.empty() ? Json() : description},
                                {"parameters", Json::verbatim(parameters)}});
  return {.tool = {.name = name, .parameters = parameters, .strict = strict},
          .definition = object({{"type", "function"}, {"function", function}}).text(),
          .own_name = name};
}

OfferedTool read_tool(const Field& tool, const std::string& name, std::string_view schema_key) {
  const Field schema = tool[schema_key];
  return make_tool(name, tool["description"].string_or(""), schema ? schema.object_text() : "",
                   tool["strict"].boolean().value_or(false));
}

void check_tools(const std::vector<OfferedTool>& tools) {
  if (tools.size() > kMaxTools) {
    reject("tools", fmt::format("{} tools, and the limit is {}", tools.size(), kMaxTools));
  }
  std::set<std::string_view> names;
  for (const OfferedTool& offered : tools) {
    const std::string& name = offered.tool.name;
    if (!names.insert(name).second) reject("tools", fmt::format("two are named '{}'", name));
  }
}

void allow_only(const std::vector<std::string>& names, const Field& choice,
                Conversation& conversation) {
  std::set<std::string_view> unmatched(names.begin(), names.end());
  for (OfferedTool& offered : conversation.tools) {
    offered.allowed = unmatched.erase(offered.tool.name) > 0;
  }
  if (!unmatched.empty()) choice.reject(fmt::format("no tool is named '{}'", *unmatched.begin()));
}

void require_tool(const std::string& name, const Field& choice, Conversation& conversation) {
  allow_only({name}, choice, conversation);
  conversation.require_call = true;
  conversation.parallel_calls = false;
}

}  // namespace godwit::server
