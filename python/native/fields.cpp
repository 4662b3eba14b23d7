#include "native/fields.h"

namespace godwit::python {

std::string as_utf8(nb::handle value) {
  PyObject* encoded = PyUnicode_AsEncodedString(nb::str(value).ptr(), "utf-8", "backslashreplace");
  if (!encoded) throw nb::python_error();
  const auto bytes = nb::steal<nb::bytes>(encoded);
  return {bytes.c_str(), bytes.size()};
}

Field Field::operator[](const char* name) const {
  return {this, name,
          parent_ ? nb::getattr(value_, name, nb::none())
                  : nb::borrow<nb::dict>(value_).get(name, nb::none())};
}

std::string Field::path() const {
  if (!parent_) return name_;
  return parent_->path() + (parent_->parent_ ? "." : ": ") + name_;
}

bool Field::truth() const {
  const int truth = PyObject_IsTrue(value_.ptr());
  if (truth < 0) throw nb::python_error();
  return truth != 0;
}

void Field::mistyped(std::string_view expected) const {
  const std::string found = as_utf8(nb::inst_name(value_));
  throw nb::type_error(fmt::format("{}: expected {}, found {}", path(), expected, found).c_str());
}

void Field::unexpected(std::string_view expected) const {
  refuse(fmt::format("expected {}, found {:.80}", expected, as_utf8(nb::repr(value_))));
}

void Field::refuse(std::string_view problem) const { fail("{}: {}", path(), problem); }

nb::str lenient_text(std::string_view bytes) {
  PyObject* text =
      PyUnicode_DecodeUTF8(bytes.data(), static_cast<Py_ssize_t>(bytes.size()), "replace");
  if (!text) throw nb::python_error();
  return nb::steal<nb::str>(text);
}

}  // namespace godwit::python
