// Python's arrays as the library's. Each says what its elements are; nothing is guessed from their
// size.
#pragma once

#include <array>
#include <string>

#include "hosts/python/python.hpp"  // Python.h must come first
#include "hosts/results.hpp"

namespace attention {

using python::as, python::Object, python::own, python::Owned, python::Raised;

inline Type type_named(const std::string& name) {
  for (std::size_t type = 0; type < std::size(kTypes); ++type) {
    if (name == kTypes[type].name) return static_cast<Type>(type);
  }
  python::refuse(PyExc_TypeError, "the kernel cannot read " + name + " elements");
}

// Keeps the arrays of one call alive. NumPy's come through the buffer protocol, which describes
// unaligned, read-only and bfloat16 ones too. Any other comes through DLPack: by its type's table
// of C functions or, where that will not do, as a capsule from `share`.
class Arrays {
 public:
  explicit Arrays(Object share) : share_(share) {}
  Arrays(const Arrays&) = delete;
  ~Arrays() {
    while (views_used_) PyBuffer_Release(&views_[--views_used_]);
    while (capsules_used_) python::Release()(capsules_[--capsules_used_]);
  }

  ca_array read(Object array, int access = PyBUF_STRIDES) {
    if (array == Py_None) return {};
    return PyObject_CheckBuffer(array) ? from_buffer(array, access) : shared(array);
  }

  ca_array result(Object array) {
    return with_huge_pages(read(array, PyBUF_STRIDES | PyBUF_WRITABLE));
  }

 private:
  static constexpr int kMost = 32;

  // The start of DLPack's DLManagedTensor.
  struct Shared {
    char* data;
    std::int32_t device, device_index, axes;
    std::uint8_t kind, bits;
    std::uint16_t lanes;
    const Index *shape, *strides;
    std::uint64_t byte_offset;
  };

  // DLPackExchangeAPI.
  struct Exchange {
    std::uint32_t major_version, minor_version;
    void *older, *allocate, *to_managed, *from_managed;
    int (*describe)(void* array, Shared* found);
  };

  // DLPack has no word for a view that negates its elements.
  static bool describe_directly(Object array, Shared& found) {
    static PyObject *table_key = PyUnicode_InternFromString("__dlpack_c_exchange_api__"),
                    *negates_key = PyUnicode_InternFromString("is_neg");
    const Owned table(PyObject_GetAttr(reinterpret_cast<Object>(Py_TYPE(array)), table_key));
    if (!table) PyErr_Clear();
    if (!PyCapsule_IsValid(table.get(), "dlpack_exchange_api")) return false;
    const auto* exchange =
        static_cast<const Exchange*>(PyCapsule_GetPointer(table.get(), "dlpack_exchange_api"));
    if (exchange->major_version != 1 || !exchange->describe) return false;
    if (as<bool>(own(PyObject_CallMethodObjArgs(array, negates_key, nullptr)).get())) return false;
    if (exchange->describe(array, &found)) throw Raised();
    return true;
  }

  static Type type_of(const Shared& array) {
    constexpr int kFloat = 2, kBool = 6;
    if (array.kind == kBool) return Type::boolean;
    if (array.kind == kFloat && array.bits == 32) return Type::float32;  // spares it the spelling
    constexpr const char* kKinds[] = {"int", "uint", "float", "opaque", "bfloat", "other"};
    return type_named(kKinds[std::min<int>(array.kind, 5)] + std::to_string(array.bits));
  }

  static ca_array with_axes(int axes, void* data, Type type) {
    if (axes > 4) throw std::invalid_argument("an array has more than four axes");
    return {data, static_cast<std::int32_t>(type), {1, 1, 1, 1}, {}};
  }

  static Type type_of_dtype(Object array) {
    // Naming a dtype takes longer than a small call.
    static PyObject *known = PyDict_New(), *key = PyUnicode_InternFromString("dtype");
    const Owned dtype = own(PyObject_GetAttr(array, key));
    if (PyObject* type = PyDict_GetItem(known, dtype.get())) return Type(PyLong_AsLong(type));
    const Type type = type_named(as<std::string>(own(PyObject_Str(dtype.get())).get()));
    if (PyDict_SetItem(known, dtype.get(), own(PyLong_FromLong(int(type))).get())) throw Raised();
    return type;
  }

  ca_array from_buffer(Object array, int access) {
    Py_buffer& view = views_.at(views_used_);
    if (PyObject_GetBuffer(array, &view, access)) throw Raised();
    ++views_used_;
    ca_array tensor = with_axes(view.ndim, view.buf, type_of_dtype(array));
    std::copy_n(view.shape, view.ndim, tensor.shape);
    std::copy_n(view.strides, view.ndim, tensor.strides);
    return tensor;
  }

  ca_array shared(Object array) {
    Shared direct;
    const Shared* given = &direct;
    if (!describe_directly(array, direct)) {
      PyObject*& capsule = capsules_.at(capsules_used_);
      capsule = python::checked(PyObject_CallFunctionObjArgs(share_, array, nullptr));
      ++capsules_used_;
      given = static_cast<const Shared*>(PyCapsule_GetPointer(capsule, "dltensor"));
      if (!given) throw Raised();
    }
    constexpr int kCpu = 1, kPinned = 3;
    if (given->device != kCpu && given->device != kPinned) {
      throw std::invalid_argument("an array is not on the CPU");
    }
    const Type type = type_of(*given);
    ca_array tensor =
        with_axes(given->axes, given->data ? given->data + given->byte_offset : nullptr, type);
    for (Index axis = given->axes - 1, dense = 1; axis >= 0; dense *= given->shape[axis--]) {
      tensor.shape[axis] = given->shape[axis];
      tensor.strides[axis] = (given->strides ? given->strides[axis] : dense) * size_of(type);
    }
    return tensor;
  }

  Object share_;
  std::array<Py_buffer, kMost> views_;
  std::array<PyObject*, kMost> capsules_;
  int views_used_ = 0, capsules_used_ = 0;
};

}  // namespace attention
