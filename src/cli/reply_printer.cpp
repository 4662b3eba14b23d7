#include "cli/reply_printer.h"

#include <utility>

#include "cli/console.h"

namespace godwit::cli {

ReplyPrinter::ReplyPrinter(std::optional<ReasoningSplitter> splitter)
    : splitter_(std::move(splitter)) {}

void ReplyPrinter::push(std::string_view bytes) { push_text(decoder_.push(bytes)); }

ReplyDelta ReplyPrinter::finish() {
  push_text(decoder_.finish());
  if (splitter_) emit(splitter_->finish());
  if (whole_.answer.empty()) {
    end_reasoning();
  } else if (!whole_.answer.ends_with('\n') && (splitter_ || is_terminal(Stream::kOut))) {
    print("\n");
  }
  return std::move(whole_);
}

void ReplyPrinter::push_text(const std::string& text) {
  emit(splitter_ ? splitter_->push(text) : ReplyDelta{.answer = text});
}

void ReplyPrinter::emit(const ReplyDelta& delta) {
  show_dim(delta.reasoning);
  whole_.reasoning += delta.reasoning;
  if (delta.answer.empty()) return;
  if (whole_.answer.empty()) end_reasoning();
  print(delta.answer);
  whole_.answer += delta.answer;
}

void ReplyPrinter::end_reasoning() {
  if (!whole_.reasoning.empty()) show("\n\n");
}

}  // namespace godwit::cli
