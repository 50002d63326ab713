// The signature of ordinary dense tensors, in a third of the time that torch's Python attributes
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

// False unless it has elements, and they are all in its storage as a kernel would read them.
bool describe(PyObject* tensor, std::vector<Index>& numbers) {
  const py::handle type = py::type::handle_of(tensor);
  if (!torch.view || !(type.is(torch.tensor) || type.is(torch.parameter))) return false;
  dlpack::Tensor t;
  if (torch.view(tensor, &t) != 0) {
    PyErr_Clear();
    return false;
  }
  numbers.insert(numbers.end(), {t.axes, t.dtype_code, t.bits, t.device_type, t.device_index});
  Index span = 1;  // from its first element to its last
  for (Index axis = 0; axis < t.axes; ++axis) {
    if (t.sizes[axis] == 0) return false;
    numbers.insert(numbers.end(), {t.sizes[axis], t.strides[axis]});
    span += (t.sizes[axis] - 1) * t.strides[axis];
  }

  // Python comes last, as another thread may then replace what t points to.
  const PythonNames& names = python_names;
  numbers.push_back(attribute(tensor, names.requires_grad).ptr() == Py_True);
  const Index itemsize = t.bits * t.lanes / 8;
  const Index start = integer(method(tensor, names.storage_offset).ptr()) * itemsize;
  const Index address = reinterpret_cast<std::intptr_t>(t.data) + t.byte_offset;
  if (address == start) return false;  // its storage is at 0, as for autograd's lazy zeros
  const py::object held = method(method(tensor, names.untyped_storage).ptr(), names.nbytes);
  return start + span * itemsize <= integer(held.ptr()) &&
         method(tensor, names.is_neg).ptr() == Py_False;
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
