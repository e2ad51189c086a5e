// An optional, faster twin of `fingerprint` in tensors.py. It is a third of a small call's cost.
#include <nanobind/nanobind.h>

#include <cstdint>
#include <string>

namespace nb = nanobind;

namespace {

nb::object checked(PyObject* result) {
    if (!result) throw nb::python_error();
    return nb::steal(result);
}

// Holds Tensor's own descriptors, to spare each call their look-up.
class Fingerprinter {
public:
    Fingerprinter(nb::type_object tensor_type, nb::tuple dtypes, bool with_place)
        : type_(tensor_type), dtypes_(dtypes), with_place_(with_place),
          is_initialized_(type_.attr("_is_initialized")), is_dense_(type_.attr("is_dense")),
          is_contiguous_(type_.attr("is_contiguous")), stop_gradient_(type_.attr("stop_gradient")),
          dtype_(type_.attr("dtype")), shape_(type_.attr("shape")), place_(type_.attr("_place_str")) {
        for (nb::handle field : {stop_gradient_, dtype_, shape_, place_}) {
            if (!Py_TYPE(field.ptr())->tp_descr_get) throw nb::type_error("a field of Tensor is not a descriptor");
        }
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
        if (!ask(is_initialized_, tensor) || !ask(is_dense_, tensor)) return false;
        bytes += ask(is_contiguous_, tensor) ? 'c' : 's';
        bytes += get(stop_gradient_, tensor).is(Py_True) ? 'f' : 't';
        append(bytes, dtype_code(get(dtype_, tensor)));
        const nb::object shape = get(shape_, tensor);
        if (!PyList_Check(shape.ptr())) return false;
        append(bytes, PyList_GET_SIZE(shape.ptr()));
        for (nb::handle extent : nb::borrow<nb::list>(shape)) append(bytes, nb::cast<std::int64_t>(extent));
        if (with_place_) (bytes += nb::str(get(place_, tensor)).c_str()) += '\0';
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
        return checked(PyObject_CallOneArg(method.ptr(), tensor.ptr())).is(Py_True);
    }

    nb::object get(nb::handle field, nb::handle tensor) const {
        return checked(Py_TYPE(field.ptr())->tp_descr_get(field.ptr(), tensor.ptr(), type_.ptr()));
    }

    static void append(std::string& bytes, std::int64_t number) {
        bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
    }

    nb::object type_;
    nb::tuple dtypes_;
    bool with_place_;
    nb::object is_initialized_, is_dense_, is_contiguous_, stop_gradient_, dtype_, shape_, place_;
};

}  // namespace

NB_MODULE(_speedups, module) {
    nb::set_leak_warnings(false);  // the one instance lives as long as the process
    nb::class_<Fingerprinter>(module, "Fingerprinter")
        .def(nb::init<nb::type_object, nb::tuple, bool>())
        .def("fingerprint", [](const Fingerprinter& self, nb::handle value) { return self.fingerprint(value); },
             nb::arg().none());
}
