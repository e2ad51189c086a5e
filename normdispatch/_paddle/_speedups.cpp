// An optional, faster twin of `fingerprint` in tensors.py. It is a third of a small call's cost.
#include <nanobind/nanobind.h>

#include <cstdint>
#include <string>
#include <vector>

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
        : type_(type), descriptor_(type.attr(name)),
          get_(reinterpret_cast<descrgetfunc>(PyType_GetSlot(Py_TYPE(descriptor_.ptr()), Py_tp_descr_get))) {
        if (!get_) throw nb::type_error("a field of Tensor is not a descriptor");
    }

    nb::object of(nb::handle tensor) const { return checked(get_(descriptor_.ptr(), tensor.ptr(), type_.ptr())); }

private:
    nb::handle type_;
    nb::object descriptor_;
    descrgetfunc get_;
};

class Fingerprinter {
public:
    Fingerprinter(nb::type_object tensor_type, nb::tuple dtypes, bool with_place)
        : type_(tensor_type), with_place_(with_place), is_initialized_(type_.attr("_is_initialized")),
          is_dense_(type_.attr("is_dense")), is_contiguous_(type_.attr("is_contiguous")),
          stop_gradient_(type_, "stop_gradient"), dtype_(type_, "dtype"), shape_(type_, "shape"),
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

NB_MODULE(_speedups, module) {
    nb::set_leak_warnings(false);  // the one instance lives as long as the process
    nb::class_<Fingerprinter>(module, "Fingerprinter")
        .def(nb::init<nb::type_object, nb::tuple, bool>())
        .def("fingerprint", [](const Fingerprinter& self, nb::handle value) { return self.fingerprint(value); },
             nb::arg().none());
}
