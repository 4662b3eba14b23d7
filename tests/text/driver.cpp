// Lets the Python tests compare the text layer with its oracles. `text_driver MODEL` answers each
// line of JSON on stdin with one on stdout, or with {error}:
//   {text}                                                      ->  {ids, decoded}
//   {messages: [{role, content, extra}], variables, template?}  ->  {ids, text}
// `extra` and `variables` are strings of JSON, which the code under test parses.

#include <iostream>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/text_assets.h"

namespace godwit {
namespace {

using Json = nlohmann::json;

Json encode(const Tokenizer& tokenizer, const std::string& text) {
  const std::vector<int32_t> ids = tokenizer.encode(text);
  std::string decoded;
  for (const int32_t id : ids) decoded += tokenizer.bytes(id);
  return {{"ids", ids}, {"decoded", decoded}};
}

Json render(const TextAssets& assets, const Json& request) {
  ChatTemplate chat_template = assets.chat_template.value_or(ChatTemplate{});
  chat_template.source = request.value("template", chat_template.source);
  Chat chat{.extra_json = request.value("variables", "")};
  for (const Json& message : request.at("messages")) {
    chat.messages.push_back({.role = message.at("role").get<std::string>(),
                             .content = message.at("content").get<std::string>(),
                             .extra_json = message.at("extra").get<std::string>()});
  }
  const ChatPrompt prompt = chat_template.apply(chat, assets.tokenizer);
  return {{"ids", prompt.ids}, {"text", prompt.text}};
}

Json answer(const TextAssets& assets, const Json& request) {
  try {
    if (request.contains("messages")) return render(assets, request);
    return encode(assets.tokenizer, request.at("text").get<std::string>());
  } catch (const Error& error) {
    return {{"error", error.what()}};
  }
}

}  // namespace
}  // namespace godwit

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const godwit::TextAssets assets = godwit::load_text_assets(argv[1]);
  std::ios::sync_with_stdio(false);
  for (std::string line; std::getline(std::cin, line);) {
    const nlohmann::json reply = godwit::answer(assets, nlohmann::json::parse(line));
    std::cout << reply.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) << '\n';
  }
}
