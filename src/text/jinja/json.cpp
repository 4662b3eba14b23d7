#include "text/jinja/json.h"

#include <limits>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"

namespace godwit::jinja {
namespace {

// Receives the parser's events. Keys and values pile up until their container ends.
class ValueBuilder {
 public:
  Value result() const { return open_.front().front(); }

  bool null() { return add(None{}); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) {
    if (value > std::numeric_limits<int64_t>::max()) return add_wide(std::to_string(value));
    return add(static_cast<int64_t>(value));
  }
  bool number_float(double value, const std::string& spelling) {
    return spelling.find_first_of(".eE") == std::string::npos ? add_wide(spelling) : add(value);
  }
  bool string(const std::string& value) { return add(Text(value)); }
  bool key(const std::string& value) { return string(value); }
  static bool binary(const nlohmann::json::binary_t& /*never in text*/) { return false; }

  bool start_array(size_t /*size*/) {
    require(open_.size() <= kMaxJsonDepth, "a chat's JSON nests deeper than {}", kMaxJsonDepth);
    open_.emplace_back();
    return true;
  }
  bool end_array() { return add(Value(close())); }
  bool start_object(size_t size) { return start_array(size); }
  bool end_object() {
    const Items items = close();
    Dict dict;
    for (size_t i = 0; i < items.size(); i += 2) dict.set(items[i], items[i + 1]);
    return add(std::move(dict));
  }

  static bool parse_error(size_t at, const std::string& /*token*/,
                          const std::exception& /*cause*/) {
    fail("a chat's JSON is invalid at byte {}", at);
  }

 private:
  bool add(Value value) {
    open_.back().push_back(std::move(value));
    return true;
  }
  bool add_wide(std::string_view digits) { return add(WideInteger{share(Text(digits))}); }
  Items close() {
    Items items = std::move(open_.back());
    open_.pop_back();
    return items;
  }

  std::vector<Items> open_{1};
};

}  // namespace

Value from_json(std::string_view json) {
  ValueBuilder builder;
  nlohmann::json::sax_parse(json, &builder);
  return builder.result();
}

}  // namespace godwit::jinja
