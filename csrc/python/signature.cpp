// The signature of ordinary dense tensors, in half the time that torch's Python attributes
// take. A short training step needs that of thirty. See sase_fast/_core/signature.py.
#include "python/dlpack.h"
#include "python/records.h"

namespace sase {
namespace {

// Set once, on import, as python_names is.
struct {
  decltype(dlpack::ExchangeApi::view) view;  // null on a torch without it
  py::handle tensor, parameter;              // the two classes
} torch;

void look_up_torch() {
  torch.tensor = global("torch", "Tensor");
  torch.parameter = global("torch.nn", "Parameter");
  const py::object capsule = py::getattr(torch.tensor, "__dlpack_c_exchange_api__", py::none());
  const char* name = "dlpack_exchange_api";
  if (!PyCapsule_IsValid(capsule.ptr(), name)) return;
  const auto* api = static_cast<dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), name));
  if (api->major_version == 1) torch.view = api->view;
}

// Calls a method that some kinds of tensor refuse. Null if this one did.
py::object ask(PyObject* object, PyObject* name) {
  PyObject* answer = PyObject_CallMethodNoArgs(object, name);
  if (answer || !PyErr_ExceptionMatches(PyExc_RuntimeError)) return checked(answer);
  PyErr_Clear();
  return {};
}

// False for any but an ordinary tensor, with elements that all lie in its storage.
bool describe(PyObject* tensor, std::vector<Index>& numbers) {
  const py::handle type = py::type::handle_of(tensor);
  if (!torch.view || !(type.is(torch.tensor) || type.is(torch.parameter))) return false;

  // These come first. DLPack takes a millisecond to refuse a tensor that has no data.
  const PythonNames& names = python_names;
  const py::object storage = ask(tensor, names.untyped_storage);
  const py::object address = storage ? ask(storage.ptr(), names.data_ptr) : py::object();
  if (!address || !PyObject_IsTrue(address.ptr())) return false;
  if (method(tensor, names.is_neg).ptr() == Py_True) return false;
  const Index held = integer(method(storage.ptr(), names.nbytes).ptr());
  Index last = integer(method(tensor, names.storage_offset).ptr());  // of its elements
  const bool trains = attribute(tensor, names.requires_grad).ptr() == Py_True;

  dlpack::Tensor t;  // valid until Python runs again
  if (torch.view(tensor, &t) != 0) {
    PyErr_Clear();
    return false;
  }
  numbers.insert(numbers.end(),
                 {t.axes, t.dtype_code, t.bits, t.device_type, t.device_index, trains});
  for (Index axis = 0; axis < t.axes; ++axis) {
    if (t.sizes[axis] == 0) return false;
    numbers.insert(numbers.end(), {t.sizes[axis], t.strides[axis]});
    last += (t.sizes[axis] - 1) * t.strides[axis];
  }
  return (last + 1) * (t.bits * t.lanes / 8) <= held;
}

// None leaves the answer to Python. Bytes are quicker to hash and compare than nested tuples.
py::object dense_signature(const py::tuple& tensors) {
  std::vector<Index> numbers;
  numbers.reserve(12 * tensors.size());
  for (const py::handle tensor : tensors) {
    if (tensor.is_none()) {
      numbers.push_back(-1);
    } else if (!describe(tensor.ptr(), numbers)) {
      return py::none();
    }
  }
  return py::bytes(reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(Index));
}

}  // namespace

void bind_signature(py::module_& module) {
  look_up_torch();
  module.def("dense_signature", dense_signature);
}

}  // namespace sase
