#include "native/call.h"

#include <nanobind/ndarray.h>
#include <pthread.h>

#include <map>
#include <span>
#include <utility>

namespace godwit::python {
namespace {

/// The functions of godwit/_arrays.py, which live as long as the process.
struct Frameworks {
  nb::handle export_array, empty, current_stream;
};

Frameworks frameworks;

/// Guarded by the GIL. They are never destroyed, as another thread may be at work during exit.
struct Devices {
  int threads = 0;
  std::optional<Device> cpu;
  Device reference = Device::reference();
  std::map<int, Device> gpus;
};

Devices* devices = nullptr;
thread_local bool use_reference = false;

std::string spell_place(int gpu) { return gpu < 0 ? "the CPU" : fmt::format("cuda:{}", gpu); }

std::optional<DType> element_type(nb::dlpack::dtype type) {
  using enum nb::dlpack::dtype_code;
  const auto is = [&](nb::dlpack::dtype_code code, uint8_t bits) {
    return type == nb::dlpack::dtype{static_cast<uint8_t>(code), bits, 1};
  };
  if (is(Float, 32)) return DType::kF32;
  if (is(Float, 16)) return DType::kF16;
  if (is(Bfloat, 16)) return DType::kBF16;
  if (is(Int, 32)) return DType::kI32;
  if (is(Int, 64)) return DType::kI64;
  if (is(UInt, 8)) return DType::kU8;
  if (is(Bool, 8)) return DType::kBool;
  return std::nullopt;
}

[[noreturn]] void refuse_element_type(const Field& field) {
  field.refuse(fmt::format("no op takes elements of {}", as_utf8(field["dtype"].value())));
}

/// Something that speaks DLPack, or None if the field is no array.
nb::object export_array(const Field& field) {
  try {
    return frameworks.export_array(field.value());
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    const std::string reason = as_utf8(error.value());
    field.refuse(reason.substr(0, reason.find('\n')));
  }
}

}  // namespace

Input Call::input(const Field& field) {
  return field ? view(field, export_array(field), false) : Output();
}

Output Call::output(const Field& field) {
  return field ? view(field, export_array(field), true) : Output();
}

Scalar Call::scalar(const Field& field) {
  const nb::object exported = export_array(field);
  if (exported.is_none()) return field.number<int32_t>();
  const Output one = view(field, exported, false);
  if (one.type != DType::kI32 || one.size() != 1) {
    field.refuse("expected an int, or an array of one int32");
  }
  const auto* address = static_cast<const int32_t*>(one.data);
  return is_host() ? Scalar(*address) : Scalar::at(address);  // what is known gets checked
}

Output Call::view(const Field& field, nb::handle exported, bool written) {
  if (exported.is_none()) field.mistyped("a NumPy array or a PyTorch tensor");
  nb::ndarray<nb::ro> array;
  if (nb::ndarray<> writable; written && nb::try_cast(exported, writable, false)) {
    array = nb::ndarray<nb::ro>(writable);
  } else if (!nb::try_cast(exported, array, false)) {
    field.refuse("its element type, byte order or strides cannot be shared through DLPack");
  } else if (written) {
    field.refuse("it is read-only");
  }

  const int place = array.device_type();
  const bool on_host = place == nb::device::cpu::value || place == nb::device::cuda_host::value;
  if (!on_host && place != nb::device::cuda::value) field.refuse("it is not on a CPU or on CUDA");
  note_place(field, on_host ? kHost : array.device_id());

  const std::optional<DType> type = element_type(array.dtype());
  if (!type) refuse_element_type(field);
  if (array.ndim() > Output::kMaxRank) field.refuse(fmt::format("it has {} axes", array.ndim()));
  Output found(const_cast<void*>(array.data()), *type, {1});  // rank 0 would mean "left out"
  found.rank = std::max(1, static_cast<int>(array.ndim()));
  std::copy_n(array.shape_ptr(), array.ndim(), found.shape);
  std::copy_n(array.stride_ptr(), array.ndim(), found.strides);
  note_extent(field, found, written);
  return found;
}

void Call::note_place(const Field& field, int gpu) {
  if (!first_.is_valid()) {
    first_ = field.value();
    first_name_ = field.argument();
    gpu_ = gpu;
  } else if (gpu != gpu_) {
    field.refuse(fmt::format("it is on {}, but {} is on {}", spell_place(gpu), first_name_,
                             spell_place(gpu_)));
  }
}

void Call::note_extent(const Field& field, const Output& view, bool written) {
  uintptr_t count = 1;
  for (int axis = view.rank - 1; axis >= 0; count *= view.shape[axis--]) {
    // Strided views may interleave without sharing an element.
    if (view.shape[axis] > 1 && std::cmp_not_equal(view.strides[axis], count)) return;
  }
  if (count == 0) return;
  const auto begin = reinterpret_cast<uintptr_t>(view.data);
  const Extent extent{field.argument(), begin, begin + count * element_bytes(view.type), written};
  for (const Extent& other : std::span(extents_).first(extent_count_)) {
    if ((written || other.written) && extent.begin < other.end && other.begin < extent.end) {
      field.refuse(fmt::format("it overlaps {}", other.name));
    }
  }
  extents_.at(extent_count_++) = extent;
}

Device Call::device() const {
  if (gpu_ == kHost) {
    if (use_reference) return devices->reference;
    if (!devices->cpu) devices->cpu = Device::cpu({.threads = devices->threads});
    return *devices->cpu;
  }
  require(!use_reference, "{} is on {}, but the reference runs only on the CPU", first_name_,
          spell_place(gpu_));
  if (!devices->gpus.contains(gpu_)) devices->gpus.emplace(gpu_, Device::cuda({.ordinal = gpu_}));
  return devices->gpus.at(gpu_);
}

const char* Call::device_kind() const {
  return gpu_ != kHost ? "cuda" : use_reference ? "reference" : "cpu";
}

// PyTorch reuses a freed block only in stream order, so the owner may go before the kernels run.
Call::Scratch Call::allocate(size_t bytes) const {
  if (bytes == 0) return {};
  nb::object owner = frameworks.empty(first_, nb::make_tuple(bytes), "uint8");
  void* data = nb::cast<nb::ndarray<>>(frameworks.export_array(owner), false).data();
  return {std::move(owner), {data, bytes}};
}

Stream Call::current_stream() const {
  return {reinterpret_cast<void*>(nb::cast<uintptr_t>(frameworks.current_stream(gpu_)))};
}

void bind_devices(nb::module_& module) {
  devices = new Devices;
  // A child process has none of the pool's threads.
  pthread_atfork(nullptr, nullptr, [] { devices = new Devices{.threads = devices->threads}; });

  module.def("use_frameworks", [](nb::object export_array, nb::object empty, nb::object stream) {
    frameworks = {export_array.release(), empty.release(), stream.release()};
  });
  module.def("set_threads", [](const nb::kwargs& keywords) {
    const Field arguments("set_threads", keywords);
    const int threads = arguments["threads"] ? arguments["threads"].number(1, kMaxThreads) : 0;
    devices->cpu = Device::cpu({.threads = threads});
    devices->threads = threads;
  });
  module.def("use_reference", [](bool wanted) { return std::exchange(use_reference, wanted); });
}

}  // namespace godwit::python
