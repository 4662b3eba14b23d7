// The engine behind godwit.Model.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <condition_variable>
#include <mutex>
#include <random>

#include "engine/batcher.h"
#include "engine/generate.h"
#include "engine/prefill.h"
#include "frontend/device_name.h"
#include "frontend/planned_model.h"
#include "frontend/sampling.h"
#include "native/bindings.h"
#include "native/worker.h"
#include "text/reply_parser.h"
#include "text/sampling_ranges.h"

namespace godwit::python {
namespace {

using Tokens = std::vector<int32_t>;
using Lines = std::vector<std::string>;
/// A role, and a JSON object of the other fields.
using Message = std::tuple<std::string, std::string>;

/// Leaves `target` alone if the field is None.
template <class Target, class Number>
void update(Target& target, const Field& field, Number least, Number most) {
  if (field) target = field.number(least, most);
}

template <class Target, class Number>
void update(Target& target, const Field& field, ValidRange<Number> range) {
  update(target, field, range.least, range.most);
}

std::string read_path(const Field& field) {
  const auto bytes = nb::cast<nb::bytes>(field.value());
  std::string path(bytes.c_str(), bytes.size());
  if (path.find('\0') != std::string::npos) field.refuse("a path cannot hold NUL");
  return path;
}

void read_device(const Field& field, DeviceOptions& options) {
  std::string_view name;
  if (!nb::try_cast(field.value(), name) || !choose_device(name, options)) {
    field.unexpected(kDeviceNames);
  }
}

ModelOptions read_model_options(const Field& from) {
  ModelOptions options{.model = read_path(from["model"]),
                       .draft_model = read_path(from["draft_model"])};
  require(!options.model.empty(), "Model: the name is empty");
  read_device(from["device"], options.device);
  options.plan.precision = from["precision"].choice<Precision>({"fast", "f32"});
  options.plan.ngram_table =
      from["ngram_table"].choice<NgramPlacement>({"auto", "pinned", "mapped"});
  options.plan.kv.type = from["kv"].choice<KvType>(kKvTypeNames);
  update(options.plan.kv.window, from["kv_window"], 0, KvOptions::kMaxWindow);
  update(options.device.threads, from["threads"], 1, kMaxThreads);
  update(options.plan.context, from["ctx"], 1, kMaxContext);
  update(options.plan.chunk, from["chunk"], 1, kMaxChunk);
  update(options.plan.drafts, from["draft"], 0, kMaxDrafts);
  update(options.plan.memory_limit, from["gpu_memory"], size_t{1}, size_t{1} << 60);
  update(options.yarn_factor, from["yarn"], 1.0, 1024.0);
  if (from["quantize"]) {
    options.quantize =
        from["quantize"].choice<bool>({"q8_0", "q4_0"}) ? WeightType::kQ4_0 : WeightType::kQ8_0;
  }
  return options;
}

Sampler read_sampler(const Field& from, const SamplingDefaults& model) {
  SamplingDefaults user;
  update(user.temperature, from["temperature"], kTemperatureRange);
  update(user.top_k, from["top_k"], kTopKRange);
  update(user.top_p, from["top_p"], kProbabilityRange);
  update(user.min_p, from["min_p"], kProbabilityRange);
  update(user.repetition_penalty, from["repetition_penalty"], kRepetitionPenaltyRange);
  update(user.presence_penalty, from["presence_penalty"], kLogitPenaltyRange);
  update(user.frequency_penalty, from["frequency_penalty"], kLogitPenaltyRange);
  Sampler sampler = make_sampler(model, user);
  sampler.seed = from["seed"] ? from["seed"].number<uint64_t>() : std::random_device()();
  return sampler;
}

void throw_if_stopped(const std::stop_token& stop) {
  require(!stop.stop_requested(), "interrupted");
}

/// Keeps every line for Python's warnings, and cancels a task on request.
Reporter quiet_reporter(const std::shared_ptr<Lines>& notes, const std::stop_token& stop) {
  const auto keep = [notes](std::string_view line) { notes->emplace_back(line); };
  const Progress heed = [stop](uint64_t /*done*/, uint64_t /*total*/) { throw_if_stopped(stop); };
  return {[heed](Reporter::Task /*task*/) { return Progress(heed); }, keep, keep};
}

/// A loaded model, which threads take turns with.
struct Session {
  Session(const ModelOptions& options, const Reporter& reporter)
      : planned(options, reporter),
        plan(planned.plan(options.plan)),
        model(planned.load(plan)),
        engine(planned.backend(), model, plan, planned.path().string()),
        batcher(engine, {.cache = planned.cache_options(plan)}) {
    try {
      assets = load_text_assets(planned.path());
    } catch (const Error& error) {
      why_no_text = error.what();  // token ids work all the same
    }
  }

  const TextAssets& text() const {
    require(assets.has_value(), "{}", why_no_text);
    return *assets;
  }

  std::unique_lock<std::timed_mutex> take_turn(const std::stop_token& stop) {
    std::unique_lock lock(turn, std::defer_lock);
    while (!lock.try_lock_for(kPollTime)) throw_if_stopped(stop);
    return lock;
  }

  PlannedModel planned;
  MemoryPlan plan;
  godwit::Model model;
  Engine engine;
  Batcher batcher;
  std::optional<TextAssets> assets;
  std::string why_no_text;
  std::timed_mutex turn;
};

/// A reply that is written whether or not anyone is reading it, so that a slow reader never holds
/// the model.
class Reply {
 public:
  struct Order {
    Tokens prompt;
    Reasoning reasoning = Reasoning::kNone;
    Sampler sampler;
    int max_tokens = INT32_MAX;
    bool repeatable = false;
  };

  Reply(std::shared_ptr<Session> session, Order order)
      : order_(std::move(order)),
        worker_([this, shared = std::move(session)](const std::stop_token& stop) {
          try {
            write(*shared, stop);
          } catch (...) {
            publish([&] { failure_ = std::current_exception(); });
          }
        }) {}

  /// Waits for news, and returns (text, reasoning, tokens, finish).
  nb::tuple next() {
    Piece piece;
    wait_until([&] {
      std::unique_lock lock(mutex_);
      const auto has_news = [&] { return !unread_.tokens.empty() || unread_.finish || failure_; };
      if (!changed_.wait_for(lock, kPollTime, has_news)) return false;
      if (failure_ && unread_.tokens.empty()) std::rethrow_exception(failure_);
      piece = std::exchange(unread_, {});
      return true;
    });
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    return nb::make_tuple(piece.text, piece.reasoning, piece.tokens, piece.finish);
  }

  void cancel() { worker_.stop(); }

 private:
  struct Piece {
    std::string text, reasoning;
    Tokens tokens;
    std::optional<std::string_view> finish;
  };

  void publish(const auto& change) {
    const std::lock_guard lock(mutex_);
    change();
    changed_.notify_all();
  }

  void add(const ReplyEvents& events) {
    for (const ReplyEvent& event : events) {
      (event.kind == ReplyEvent::Kind::kReasoning ? unread_.reasoning : unread_.text) += event.text;
    }
  }

  void write(Session& session, const std::stop_token& stop) {
    const auto turn = session.take_turn(stop);
    session.engine.rewind(0, 0);  // logits() leaves its sequence
    const std::optional<TextAssets>& text = session.assets;
    ReplyParser parser({.reasoning = order_.reasoning});
    const auto on_token = [&](const DrawnToken& drawn) {
      publish([&] {
        unread_.tokens.push_back(drawn.token);
        if (text) add(parser.push(text->tokenizer.bytes(drawn.token)));
      });
      return true;
    };
    TokenRequest request{.prompt = std::move(order_.prompt),
                         .sampler = order_.sampler,
                         .max_tokens = order_.max_tokens,
                         .repeatable = order_.repeatable,
                         .cancel = stop,
                         .on_token = on_token};
    if (text) request.stop_tokens = text->stop_ids;
    const Finish finish = generate(session.batcher, std::move(request)).finish;
    require(finish != Finish::kCancelled, "the reply was cancelled");
    publish([&] {
      add(parser.finish(ReplyParser::Ending::kNatural));
      unread_.finish = finish == Finish::kStopToken   ? "stop"
                       : finish == Finish::kMaxTokens ? "max_tokens"
                                                      : "context";
    });
  }

  Order order_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Piece unread_;
  std::exception_ptr failure_;
  Worker worker_;  ///< last, so that it stops before the rest is destroyed
};

class OpenModel {
 public:
  explicit OpenModel(const nb::kwargs& keywords) {
    ModelOptions options = read_model_options({"Model", keywords});
    // A stalled download could keep Ctrl-C waiting for minutes.
    options.model = interruptibly(
        [name = options.model, notes = notes_](const std::stop_token& stop) {
          return locate_model(name, quiet_reporter(notes, stop)).string();
        },
        OnInterrupt::kAbandon);
    session_ = interruptibly([&](const std::stop_token& stop) {
      // The child of a fork would wait for ever for threads that it does not have.
      const auto destroy = [owner = getpid()](const Session* session) {
        if (getpid() == owner) delete session;
      };
      return std::shared_ptr<Session>(new Session(options, quiet_reporter(notes_, stop)), destroy);
    });
  }

  nb::list notes() const {
    nb::list lines;
    for (const std::string& line : *notes_) lines.append(lenient_text(line));
    return lines;
  }

  std::string device() const { return session_->planned.backend().name(); }
  int context() const { return session_->plan.capacity.context; }
  int vocab_size() const { return session_->planned.config().vocab_size; }

  Tokens tokenize(const nb::bytes& utf8) const {
    const std::string_view text(utf8.c_str(), utf8.size());
    return without_gil([&] { return session_->text().tokenizer.encode(text); });
  }

  nb::str detokenize(const Tokens& tokens) const {
    const Tokenizer& tokenizer = session_->text().tokenizer;
    std::string bytes;
    for (const int32_t token : tokens) bytes += tokenizer.bytes(token);
    return lenient_text(bytes);
  }

  std::tuple<Tokens, bool> render(const std::vector<Message>& messages,
                                  const std::string& variables) const {
    const TextAssets& text = session_->text();
    require(text.chat_template.has_value(), "{}: the model has no chat template",
            session_->planned.path().string());
    Chat chat{.extra_json = variables};
    for (const auto& [role, rest] : messages) {
      chat.messages.push_back({.role = role, .extra_json = rest});
    }
    ChatPrompt prompt =
        without_gil([&] { return text.chat_template->apply(chat, text.tokenizer); });
    return {std::move(prompt.ids), prompt.opens_reasoning};
  }

  /// Errors name `function`. Only a chat's reply is split, and so has `opens_reasoning`.
  Reply* reply(const char* function, Tokens prompt, std::optional<bool> opens_reasoning,
               const nb::kwargs& keywords) const {
    const Field from(function, keywords);
    require_prompt_fits(prompt.size(), context());
    Reply::Order order{.prompt = std::move(prompt),
                       .sampler = read_sampler(from, session_->assets ? session_->assets->sampling
                                                                      : SamplingDefaults{}),
                       .repeatable = static_cast<bool>(from["seed"])};
    if (opens_reasoning) order.reasoning = chat_reasoning(*opens_reasoning);
    update(order.max_tokens, from["max_tokens"], 1, INT32_MAX);
    return new Reply(session_, std::move(order));
  }

  /// Fills `out` with the logits of the last tokens.
  void logits(const Tokens& tokens,
              const nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>& out) const {
    const size_t width = vocab_size();
    const size_t first = tokens.size() - out.shape(0);
    require_prompt_fits(tokens.size(), context());
    require(out.shape(0) <= tokens.size() && out.shape(1) == width, "logits: out does not fit");
    interruptibly([&](const std::stop_token& stop) {
      const auto turn = session_->take_turn(stop);
      Engine& engine = session_->engine;
      session_->batcher.vacate();
      engine.rewind(0, 0);
      size_t start = 0;
      prefill(engine, {.tokens = tokens}, [&](size_t end) {
        for (size_t row = std::max(start, first); row < end && !stop.stop_requested();) {
          const size_t rows = std::min<size_t>(end - row, Capacity::kLogitRows);
          engine.logits(static_cast<int>(row - start),
                        {out.data() + (row - first) * width, rows * width});
          row += rows;
        }
        start = end;
        return !stop.stop_requested();
      });
    });
  }

 private:
  std::shared_ptr<Lines> notes_ = std::make_shared<Lines>();
  std::shared_ptr<Session> session_;
};

}  // namespace

void bind_model(nb::module_& module) {
  nb::class_<Reply>(module, "Reply", nb::is_weak_referenceable())
      .def("next", &Reply::next)
      .def("cancel", &Reply::cancel);
  nb::class_<OpenModel>(module, "Model")
      .def(nb::init<const nb::kwargs&>())
      .def("notes", &OpenModel::notes)
      .def("device", &OpenModel::device)
      .def("context", &OpenModel::context)
      .def("vocab_size", &OpenModel::vocab_size)
      .def("tokenize", &OpenModel::tokenize)
      .def("detokenize", &OpenModel::detokenize)
      .def("render", &OpenModel::render)
      .def("reply", &OpenModel::reply, nb::arg(), nb::arg(), nb::arg().none(), nb::arg("options"))
      .def("logits", &OpenModel::logits);
}

}  // namespace godwit::python
