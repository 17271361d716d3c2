// The only code that knows Python. It is a library of its own, so that a C++ host can load the
// operators without it.
#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>

#include <forward_list>

#include "python/int_lists.h"
#include "runtime/borrowed.h"
#include "runtime/direct_call.h"

namespace embmods {
namespace {

// Keeps a tensor alive at a fraction of the cost of a count on it, whatever other threads do. Its
// Python object owns it, and torch.utils.swap_tensors, which could end that, refuses a tensor that
// has a weak reference.
struct Hold {
  Hold(PyObject* owner, const Tensor& tensor)
      : object(py::reinterpret_borrow<py::object>(owner)), weak(tensor.getIntrusivePtr()) {}

  py::object object;
  c10::weak_intrusive_ptr<at::TensorImpl, at::UndefinedTensorImpl> weak;
};

struct TensorsOfList {
  bool read(PyObject* list) {
    tensors.reserve(items_of(list).size());
    held.reserve(items_of(list).size());
    for (PyObject* object : items_of(list)) {
      if (!THPVariable_CheckExact(object)) return false;
      const Tensor& tensor = THPVariable_Unpack(object);
      if (held.empty() || held.back().object.ptr() != object) held.emplace_back(object, tensor);
      tensors.push_back(tensor);
    }
    return true;
  }

  c10::SmallVector<Hold, 32> held;
  BorrowedTensors tensors;
};

// Reads a list of lists, each item by read_item(object, item).
template <class T, class ReadItem>
bool read_nested(PyObject* lists, std::vector<std::vector<T>>& values, ReadItem read_item) {
  if (!is_list(lists)) return false;
  for (PyObject* list : items_of(lists)) {
    if (!is_list(list)) return false;
    std::vector<T>& items = values.emplace_back();
    items.reserve(items_of(list).size());
    for (PyObject* object : items_of(list)) {
      if (!read_item(object, items)) return false;
    }
  }
  return true;
}

bool read_ascii(PyObject* text, std::string_view& value) {
  if (!PyUnicode_CheckExact(text) || !PyUnicode_IS_COMPACT_ASCII(text)) return false;
  value = std::string_view(static_cast<char*>(PyUnicode_DATA(text)), PyUnicode_GET_LENGTH(text));
  return true;
}

template <class Sequence>
py::object wrap_all(Tensors tensors) {
  Sequence all(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    PyObject* object = THPVariable_Wrap(std::move(tensors[i]));
    if (!object) throw python_error();
    PySequence_Fast_ITEMS(all.ptr())[i] = object;
  }
  return all;
}

class PythonCaller final : public Caller {
 public:
  explicit PythonCaller(PyObject* const* arguments) : next_(arguments) {}

  bool read(Tensor& value) override {
    if (!THPVariable_CheckExact(*next_)) return false;
    value = THPVariable_Unpack(*next_++);
    return true;
  }

  bool read(TensorList& value) override {
    if (!is_list(*next_) || !tensor_lists_.emplace_front().read(*next_++)) return false;
    value = tensor_lists_.front().tensors;
    return true;
  }

  bool read(IntArrayRef& value) override {
    if (!is_list(*next_) || !int_lists_.emplace_back(read_ints(*next_++))) return false;
    value = *int_lists_.back();
    return true;
  }

  bool read(int64_t& value) override { return read_int(*next_++, value); }

  bool read(double& value) override {
    if (!PyFloat_CheckExact(*next_)) return false;
    value = PyFloat_AS_DOUBLE(*next_++);
    return true;
  }

  bool read(bool& value) override {
    value = *next_ == Py_True;
    return PyBool_Check(*next_++);
  }

  bool read(ScalarType& value) override {
    if (!THPDtype_Check(*next_)) return false;
    value = reinterpret_cast<THPDtype*>(*next_++)->scalar_type;
    return true;
  }

  bool read(std::string_view& value) override { return read_ascii(*next_++, value); }

  bool read(std::vector<std::vector<int64_t>>& value) override {
    return read_nested(*next_++, value, [](PyObject* object, std::vector<int64_t>& items) {
      return read_int(object, items.emplace_back());
    });
  }

  bool read(std::vector<std::vector<std::string>>& value) override {
    return read_nested(*next_++, value, [](PyObject* object, std::vector<std::string>& items) {
      std::string_view text;
      if (!read_ascii(object, text)) return false;
      items.emplace_back(text);
      return true;
    });
  }

  bool skip_none() override {
    if (*next_ != Py_None) return false;
    ++next_;
    return true;
  }

  void run(c10::function_ref<void()> body) override {
    py::gil_scoped_release unlocked;
    body();
  }

  void write(Tensor tensor) override {
    result = py::reinterpret_steal<py::object>(THPVariable_Wrap(std::move(tensor)));
  }
  void write(Tensors tensors) override { result = wrap_all<py::list>(std::move(tensors)); }
  void write_tuple(Tensors tensors) override { result = wrap_all<py::tuple>(std::move(tensors)); }

  py::object result = py::none();

 private:
  PyObject* const* next_;
  std::forward_list<TensorsOfList> tensor_lists_;
  c10::SmallVector<IntList, 8> int_lists_;
};

constexpr const char* kDoc = "An operator of embmods. Its overload has the schema.";

struct Binding {
  DirectCall call;
  py::object through_torch;
  size_t num_parameters;
  py::tuple defaults;  // Of the last parameters.
};

// Whatever is not plain goes through torch: keywords, subclasses, proxies, and wrong types too.
PyObject* call(PyObject* self, PyObject* const* given, Py_ssize_t count, PyObject* keywords) {
  HANDLE_TH_ERRORS
  const auto& binding = *static_cast<Binding*>(PyCapsule_GetPointer(self, nullptr));
  const auto defaults = items_of(binding.defaults.ptr());
  const size_t missing = binding.num_parameters - count;
  if (!keywords && missing <= defaults.size() && !at::impl::torch_function_mode_enabled()) {
    c10::SmallVector<PyObject*, 16> arguments(given, given + count);
    arguments.append(defaults.end() - missing, defaults.end());
    PythonCaller caller(arguments.data());
    if (binding.call(caller)) return caller.result.release().ptr();
  }
  return PyObject_Vectorcall(binding.through_torch.ptr(), given, count, keywords);
  END_HANDLE_TH_ERRORS
}

py::object bind(uintptr_t calls, const std::string& name, py::object through_torch,
                size_t num_parameters, py::tuple defaults) {
  const auto& [own_name, direct] = *reinterpret_cast<DirectCalls*>(calls)->find(name);
  // Never freed, like the operator itself.
  auto* binding = new Binding{direct, through_torch, num_parameters, defaults};
  auto* method = new PyMethodDef{own_name.c_str(),
                                 reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)),
                                 METH_FASTCALL | METH_KEYWORDS, kDoc};
  const py::object module = through_torch.attr("__module__");
  return py::reinterpret_steal<py::object>(
      PyCFunction_NewEx(method, py::capsule(binding).ptr(), module.ptr()));
}

}  // namespace

PYBIND11_MODULE(binding, module) {
  module.attr("DOC") = kDoc;
  module.def("bind", bind);
  module.def("names", [](uintptr_t calls) {
    py::list names;
    for (const auto& entry : *reinterpret_cast<DirectCalls*>(calls)) names.append(entry.first);
    return names;
  });
}

}  // namespace embmods
