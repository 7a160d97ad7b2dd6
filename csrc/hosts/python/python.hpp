// The little of Python's stable ABI that the bindings need. Binding libraries reach that ABI only
// from Python 3.12, which would double the wheels.
#pragma once

#include <Python.h>

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

namespace python {

using Object = PyObject*;  // borrowed

struct Release {
  void operator()(Object object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

// Thrown with Python's error already set.
struct Raised {};

[[noreturn]] inline void refuse(Object type, const std::string& message) {
  PyErr_SetString(type, message.c_str());
  throw Raised();
}

inline Object checked(Object result) { return result ? result : throw Raised(); }
inline Owned own(Object result) { return Owned(checked(result)); }
inline Object item(Object tuple, Py_ssize_t index) {
  return checked(PyTuple_GetItem(tuple, index));
}
inline void append(const Owned& list, const Owned& value) {
  if (PyList_Append(list.get(), value.get())) throw Raised();
}

template <class T>
T as(Object object) {
  const auto unless_raised = [](auto value) {
    if (value == decltype(value)(-1) && PyErr_Occurred()) throw Raised();
    return value;
  };
  if constexpr (std::is_same_v<T, Object>) {
    return object;
  } else if constexpr (std::is_same_v<T, std::string>) {
    const char* text = PyUnicode_AsUTF8AndSize(object, nullptr);
    return text ? text : throw Raised();
  } else if constexpr (std::is_same_v<T, bool>) {
    return unless_raised(PyObject_IsTrue(object));
  } else if constexpr (std::is_same_v<T, double>) {
    return unless_raised(PyFloat_AsDouble(object));
  } else if constexpr (std::is_same_v<T, std::uint64_t>) {
    return unless_raised(PyLong_AsUnsignedLongLong(own(PyNumber_Index(object)).get()));
  } else {
    const long long value = unless_raised(PyLong_AsLongLong(object));
    if (!std::in_range<T>(value)) refuse(PyExc_OverflowError, "a number is too large");
    return static_cast<T>(value);
  }
}

template <class Result, class... Arguments>
Object call(Result (*function)(Arguments...), const Object* given, Py_ssize_t count) {
  if (count != sizeof...(Arguments)) refuse(PyExc_TypeError, "wrong number of arguments");
  return [&]<std::size_t... Place>(std::index_sequence<Place...>) {
    if constexpr (std::is_void_v<Result>) {
      function(as<Arguments>(given[Place])...);
      return Py_NewRef(Py_None);
    } else {
      return function(as<Arguments>(given[Place])...).release();
    }
  }(std::index_sequence_for<Arguments...>());
}

// `function`, which returns nothing or an `Owned`, as an entry of a module's table.
template <auto function>
PyMethodDef method(const char* name) {
  const auto entry = [](Object, const Object* given, Py_ssize_t count) -> Object {
    try {
      return call(function, given, count);
    } catch (const Raised&) {
    } catch (const std::bad_alloc&) {
      PyErr_NoMemory();
    } catch (const std::logic_error& error) {
      PyErr_SetString(PyExc_ValueError, error.what());
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(+entry)), METH_FASTCALL,
          nullptr};
}

}  // namespace python

#define PYTHON_MODULE(name, ...)                                                              \
  PyMODINIT_FUNC PyInit_##name() {                                                            \
    static PyMethodDef methods[] = {__VA_ARGS__, {}};                                         \
    static PyModuleDef module{PyModuleDef_HEAD_INIT, #name, {}, -1, methods, {}, {}, {}, {}}; \
    return PyModule_Create(&module);                                                          \
  }
