// Optional, faster twins of `fingerprint` and `empty_like` in tensors.py, which are half of a small call's cost.
//
// Where Paddle's headers are at hand, this is built once more as `_direct`. That reads a tensor's C++ object in place
// of calling its getters, within the limits that table/native/paddle.h gives.
#include <nanobind/nanobind.h>

#include <cstdint>
#include <string>
#include <vector>

#if defined(ND_DIRECT)
#include "paddle/phi/api/include/tensor.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/core/dense_tensor.h"

// nanobind knows a type by its name, and one process may load both modules.
#define Fingerprinter DirectFingerprinter
#endif

namespace nb = nanobind;

namespace {

nb::object checked(PyObject* result) {
    if (!result) throw nb::python_error();
    return nb::steal(result);
}

// One of Tensor's attributes, with its descriptor's function, to spare each call their look-up.
class Field {
public:
    Field(nb::handle type, const char* name)
        : type_(type),
          descriptor_(type.attr(name)),
          get_(reinterpret_cast<descrgetfunc>(PyType_GetSlot(Py_TYPE(descriptor_.ptr()), Py_tp_descr_get))) {
        if (!get_) throw nb::type_error("a field of Tensor is not a descriptor");
    }

    nb::object of(nb::handle tensor) const { return checked(get_(descriptor_.ptr(), tensor.ptr(), type_.ptr())); }

private:
    nb::handle type_;
    nb::object descriptor_;
    descrgetfunc get_;
};

#if defined(ND_DIRECT)
// Null unless the tensor is dense. Paddle's Python object begins with its C++ one.
const phi::DenseTensor* dense_of(nb::handle tensor) {
    const auto* inner = reinterpret_cast<const paddle::Tensor*>(tensor.ptr() + 1);
    return inner->defined() && inner->is_dense_tensor() ? static_cast<const phi::DenseTensor*>(inner->impl().get())
                                                        : nullptr;
}

// It is called as Paddle's `empty_like` is, for the CPU, but with a number for the dtype.
class HostAllocator {
public:
    HostAllocator(nb::type_object tensor_type, std::uintptr_t to_python)
        : type_(tensor_type), to_python_(reinterpret_cast<decltype(to_python_)>(to_python)) {}

    nb::object empty_like(nb::handle like, int dtype, nb::handle /*place*/) const {
        const bool is_tensor = PyObject_TypeCheck(like.ptr(), reinterpret_cast<PyTypeObject*>(type_.ptr()));
        const phi::DenseTensor* model = is_tensor ? dense_of(like) : nullptr;
        if (!model) throw nb::type_error("empty_like needs a dense tensor");
        const auto result = std::make_shared<phi::DenseTensor>();
        context_->Alloc(&result->Resize(model->dims()), phi::DataType(dtype));
        return checked(to_python_(paddle::Tensor(result), false));
    }

private:
    nb::object type_;
    PyObject* (*to_python_)(const paddle::Tensor&, bool);
    const phi::DeviceContext* context_ = phi::DeviceContextPool::Instance().Get(phi::CPUPlace());
};
#endif

class Fingerprinter {
public:
    Fingerprinter(nb::type_object tensor_type, nb::tuple dtypes, bool with_place)
        : type_(tensor_type),
          with_place_(with_place),
          is_initialized_(type_.attr("_is_initialized")),
          is_dense_(type_.attr("is_dense")),
          is_contiguous_(type_.attr("is_contiguous")),
          stop_gradient_(type_, "stop_gradient"),
          dtype_(type_, "dtype"),
          shape_(type_, "shape"),
          place_(type_, "_place_str") {
        for (nb::handle dtype : dtypes) dtypes_.push_back(nb::borrow(dtype));
    }

    nb::object fingerprint(nb::handle value) const {
        std::string bytes;
        bytes.reserve(256);
        if (PyTuple_CheckExact(value.ptr())) {
            bytes += '(';
            for (nb::handle item : nb::borrow<nb::tuple>(value)) {
                if (item.is_none()) {
                    bytes += '-';
                } else if (!describe(item, bytes)) {
                    return nb::none();
                }
            }
        } else if (!describe(value, bytes)) {
            return nb::none();
        }
        return nb::bytes(bytes.data(), bytes.size());
    }

private:
    bool describe(nb::handle tensor, std::string& bytes) const {
        if (!PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(type_.ptr()))) return false;
#if defined(ND_DIRECT)
        const phi::DenseTensor* dense = dense_of(tensor);
        if (!dense || !dense->initialized()) return false;
        const phi::DenseTensorMeta& meta = dense->meta();
        bytes += meta.is_contiguous() ? 'c' : 's';
        bytes += stop_gradient_.of(tensor).is(Py_True) ? 'f' : 't';
        bytes += char(meta.dtype), bytes += char(meta.dims.size());
        for (int axis = 0; axis < meta.dims.size(); ++axis) append(bytes, meta.dims.Get()[axis]);
        if (with_place_) append(bytes, dense->place().HashValue());
        return true;
#endif
        if (!ask(is_initialized_, tensor) || !ask(is_dense_, tensor)) return false;
        bytes += ask(is_contiguous_, tensor) ? 'c' : 's';
        bytes += stop_gradient_.of(tensor).is(Py_True) ? 'f' : 't';
        append(bytes, dtype_code(dtype_.of(tensor)));
        const nb::object shape = shape_.of(tensor);
        if (!PyList_Check(shape.ptr())) return false;
        append(bytes, PyList_Size(shape.ptr()));
        for (nb::handle extent : nb::borrow<nb::list>(shape)) append(bytes, nb::cast<std::int64_t>(extent));
        if (with_place_) (bytes += nb::str(place_.of(tensor)).c_str()) += '\0';
        return true;
    }

    // Where Paddle's dtypes are singletons, finding one is far cheaper than asking for its value.
    std::int64_t dtype_code(nb::handle dtype) const {
        std::int64_t code = 0;
        for (nb::handle known : dtypes_) {
            --code;
            if (known.is(dtype)) return code;
        }
        return nb::cast<std::int64_t>(dtype.attr("value"));
    }

    static bool ask(nb::handle method, nb::handle tensor) {
        return checked(PyObject_CallFunctionObjArgs(method.ptr(), tensor.ptr(), nullptr)).is(Py_True);
    }

    static void append(std::string& bytes, std::int64_t number) {
        bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
    }

    nb::object type_;
    std::vector<nb::object> dtypes_;
    bool with_place_;
    nb::object is_initialized_, is_dense_, is_contiguous_;
    Field stop_gradient_, dtype_, shape_, place_;
};

}  // namespace

#if defined(ND_DIRECT)
NB_MODULE(_direct, module) {
    nb::class_<HostAllocator>(module, "HostAllocator")
        .def(nb::init<nb::type_object, std::uintptr_t>())
        .def("empty_like", &HostAllocator::empty_like);
#else
NB_MODULE(_speedups, module) {
#endif
    nb::set_leak_warnings(false);  // the one instance lives as long as the process
    nb::class_<Fingerprinter>(module, "Fingerprinter")
        .def(nb::init<nb::type_object, nb::tuple, bool>())
        .def(
            "fingerprint", [](const Fingerprinter& self, nb::handle value) { return self.fingerprint(value); },
            nb::arg().none());
}
