// Filling records from Python's named tuples. Tensors are asked for their addresses through Python,
// so that no part of torch is linked, and one build serves every torch version.
#pragma once

// Nothing of pybind11's is shared with torch's, which may use another copy of the C++ library.
#define PYBIND11_COMPILER_TYPE "sase_fast"
#define PYBIND11_EXPORT_EXCEPTION

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <string>
#include <vector>

#include "base/record.h"

namespace py = pybind11;

namespace sase {

// Set once, on import, and kept as long as the process. A function's static would be set under a
// lock, at which a second thread could wait while Python waits for that thread.
inline struct PythonNames {
  // Interned, so that Python looks them up by address.
  PyObject *data_ptr, *dtype, *is_neg, *nbytes, *requires_grad, *storage_offset, *stride,
      *untyped_storage;
  PyObject* dtypes[3];    // torch's, by Dtype
  PyObject* environment;  // os.environ
} python_names;

inline PyObject* global(const char* module, const char* name) {
  return py::object(py::module_::import(module).attr(name)).release().ptr();
}

inline void look_up_names() {
  const auto interned = PyUnicode_InternFromString;
  python_names = {
      interned("data_ptr"),
      interned("dtype"),
      interned("is_neg"),
      interned("nbytes"),
      interned("requires_grad"),
      interned("storage_offset"),
      interned("stride"),
      interned("untyped_storage"),
      {global("torch", "float32"), global("torch", "bfloat16"), global("torch", "float16")},
      global("os", "environ")};
}

inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline py::object attribute(PyObject* object, PyObject* name) {
  return checked(PyObject_GetAttr(object, name));
}

inline py::object method(PyObject* object, PyObject* name) {
  return checked(PyObject_CallMethodNoArgs(object, name));
}

inline Index integer(PyObject* value) {
  const Index number = PyLong_AsLongLong(value);
  if (number == -1 && PyErr_Occurred()) throw py::error_already_set();
  return number;
}

// The items of a tuple, such as a shape or a named tuple, which has to have `count` of them.
inline PyObject** items(py::handle tuple, Index count) {
  if (!PyTuple_Check(tuple.ptr()) || PyTuple_GET_SIZE(tuple.ptr()) != count) {
    throw py::type_error("expected a tuple of " + std::to_string(count));
  }
  return &PyTuple_GET_ITEM(tuple.ptr(), 0);
}

template <class Number>
void fill(Number& field, PyObject* value) {
  field = static_cast<Number>(integer(value));
}

template <class Element>
void fill(Element*& field, PyObject* tensor) {
  const py::object address = method(tensor, python_names.data_ptr);
  field = static_cast<Element*>(PyLong_AsVoidPtr(address.ptr()));
}

inline void fill(TypedPointer& field, PyObject* tensor) {
  const auto& known = python_names.dtypes;
  fill(field.data, tensor);
  const auto found = std::find(known, std::end(known), attribute(tensor, python_names.dtype).ptr());
  if (found == std::end(known)) throw py::type_error("expected float32, bfloat16 or float16");
  field.dtype = static_cast<Dtype>(found - known);
}

inline void fill(Tokens& field, PyObject* tensor) {
  fill(field.data, tensor);
  const py::object strides = method(tensor, python_names.stride);
  PyObject** by_axis = items(strides, 3);
  field.batch_stride = integer(by_axis[0]);
  field.token_stride = integer(by_axis[1]);
  field.feature_stride = integer(by_axis[2]);
}

template <class Record>
std::vector<const char*> field_names() {
  std::vector<const char*> fields;
  Record{}.each_field([&](const char* name, auto&) { fields.push_back(name); });
  return fields;
}

// From the named tuple of the same name. Python compares the two lists of names once, on loading.
template <class Record>
Record from_tuple(py::handle tuple) {
  static const Index count = field_names<Record>().size();
  PyObject** item = items(tuple, count);
  Record record{};
  record.each_field([&](const char*, auto& field) {
    if (*item != Py_None) fill(field, *item);
    ++item;
  });
  return record;
}

// Adds a record to the module's FIELDS, by which Python tells a build from other sources.
template <class Record>
void declare_record(py::module_& module, const char* name) {
  module.attr("FIELDS")[name] = field_names<Record>();
}

}  // namespace sase
