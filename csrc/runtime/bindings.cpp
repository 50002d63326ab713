// The Python module. It asks tensors for their addresses through Python and links no part of torch,
// so one build serves every torch version.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>
#include <numeric>

#include "runtime/dispatch.h"
#include "runtime/driver.h"
#include "runtime/memory.h"
#include "runtime/precision.h"
#include "runtime/threads.h"

namespace py = pybind11;

namespace sase {
namespace {

// Python looks an interned name up by its address. These live as long as the process.
PyObject* interned(const char* name) { return PyUnicode_InternFromString(name); }

py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

Index integer(PyObject* value) {
  const Index number = PyLong_AsLongLong(value);
  if (number == -1 && PyErr_Occurred()) throw py::error_already_set();
  return number;
}

// The items of a tuple, such as a shape or a named tuple, which has to have `count` of them.
PyObject** items(py::handle tuple, Index count) {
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
  static PyObject* const data_ptr = interned("data_ptr");
  const py::object address = checked(PyObject_CallMethodNoArgs(tensor, data_ptr));
  field = static_cast<Element*>(PyLong_AsVoidPtr(address.ptr()));
}

void fill(Tokens& field, PyObject* tensor) {
  static PyObject* const stride = interned("stride");
  fill(field.data, tensor);
  const py::object strides = checked(PyObject_CallMethodNoArgs(tensor, stride));
  PyObject** by_axis = items(strides, 3);
  field.batch_stride = integer(by_axis[0]);
  field.token_stride = integer(by_axis[1]);
  field.feature_stride = integer(by_axis[2]);
}

template <class Record>
std::vector<const char*> field_names() {
  std::vector<const char*> names;
  Record{}.each_field([&](const char* name, auto&) { names.push_back(name); });
  return names;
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

Call make_call(py::handle settings, py::handle inputs, py::handle outputs) {
  Call call{};
  static_cast<Settings&>(call) = from_tuple<Settings>(settings);
  call.in = from_tuple<Inputs>(inputs);
  call.out = from_tuple<Outputs>(outputs);
  return call;
}

void run(void (*pass)(const Cpu&, Call, Index), const Call& call, Index threads) {
  const Cpu& cpu = active_cpu();  // reads the environment, so it needs the GIL
  const py::gil_scoped_release released;
  pass(cpu, call, threads);
}

void run_forward(py::handle settings, py::handle inputs, py::handle outputs, Index threads) {
  run(forward, make_call(settings, inputs, outputs), threads);
}

void run_backward(py::handle settings, py::handle inputs, py::handle outputs, py::handle arriving,
                  py::handle gradients, Index threads) {
  Call call = make_call(settings, inputs, outputs);
  call.arriving = from_tuple<Arriving>(arriving);
  call.grad = from_tuple<Gradients>(gradients);
  run(backward, call, threads);
}

// So that Python can tell an extension that was built from other sources.
std::map<std::string, std::vector<const char*>> fields() {
  return {{"Settings", field_names<Settings>()},
          {"Inputs", field_names<Inputs>()},
          {"Outputs", field_names<Outputs>()},
          {"Arriving", field_names<Arriving>()},
          {"Gradients", field_names<Gradients>()}};
}

double fma_loop(Index steps, Index threads) {
  const Kernel& kernel = *active_cpu().kernel;
  const py::gil_scoped_release released;
  std::vector<double> flops(threads);
  parallel_for(threads, {threads, threads},
               [&](Index task, Index) { flops[task] = kernel.fma_loop(steps); });
  return std::accumulate(flops.begin(), flops.end(), 0.0);
}

}  // namespace
}  // namespace sase

PYBIND11_MODULE(_C, module) {
  module.def("forward", sase::run_forward);
  module.def("backward", sase::run_backward);
  module.attr("FIELDS") = sase::fields();
  module.attr("DTYPES") = std::map<std::string, sase::Index>{{"torch.float32", sase::kFloat32},
                                                             {"torch.bfloat16", sase::kBFloat16},
                                                             {"torch.float16", sase::kFloat16}};
  module.def("fma_loop", sase::fma_loop);
  module.def("instruction_set", [] { return sase::active_cpu().name; });
  module.def("fastest_product", [] {
    const char* const names[] = {"float32", "int16", "int16 with VNNI"};  // by ProductKind
    return names[sase::active_cpu().fastest];
  });
  module.def("take_tally", [] {
    const sase::Tally tally = sase::take_tally();
    return std::pair(tally.rounded, tally.refused);
  });
  module.def("instruction_sets", sase::instruction_sets);
  module.def("prefer_huge_pages", [](std::uintptr_t address, sase::Index bytes) {
    sase::prefer_huge_pages(reinterpret_cast<void*>(address), bytes);
  });
  module.def("release_scratch", sase::Workspace::release);
  module.def("shares_torch_threads", sase::shares_torch_threads);
}
