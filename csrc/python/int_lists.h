// Reading Python's lists of integers. A module passes the same long ones on every call.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

namespace embmods {

inline bool is_list(PyObject* object) {
  return PyList_CheckExact(object) || PyTuple_CheckExact(object);
}

inline std::span<PyObject*> items_of(PyObject* list) {
  return {PySequence_Fast_ITEMS(list), static_cast<size_t>(PySequence_Fast_GET_SIZE(list))};
}

inline bool read_int(PyObject* object, int64_t& value) {
  if (!PyLong_CheckExact(object)) return false;
  int overflow = 0;
  value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow == 0;
}

using IntList = std::shared_ptr<const std::vector<int64_t>>;

// Returns null unless every item is a plain integer. Integers never change, so a list that holds
// the very objects of a remembered one has its values. Python's lock guards what is remembered.
inline IntList read_ints(PyObject* list) {
  struct Remembered {
    py::object items;  // A tuple, which keeps their addresses from being used again.
    IntList values;
  };
  constexpr size_t kSlots = 251, kMostItems = 4096;
  static auto* const slots = new Remembered[kSlots];  // Never freed: Python may be gone by then.

  const auto items = items_of(list);
  size_t hash = items.size();
  for (size_t i = 0; i < items.size(); i += items.size() / 8 + 1) {
    hash = hash * 31 + reinterpret_cast<uintptr_t>(items[i]);
  }
  Remembered& slot = slots[hash % kSlots];
  if (slot.values && slot.values->size() == items.size() &&
      (items.empty() ||
       !memcmp(items.data(), items_of(slot.items.ptr()).data(), items.size_bytes()))) {
    return slot.values;
  }
  py::tuple copy(py::reinterpret_borrow<py::object>(list));
  auto values = std::make_shared<std::vector<int64_t>>(copy.size());
  for (size_t i = 0; i < values->size(); ++i) {
    if (!read_int(items_of(copy.ptr())[i], (*values)[i])) return nullptr;
  }
  if (values->size() <= kMostItems) slot = {std::move(copy), values};
  return values;
}

}  // namespace embmods
