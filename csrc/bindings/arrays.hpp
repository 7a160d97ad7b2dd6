// Python's arrays as Tensors. Each says what its elements are; nothing is guessed from their size.
#pragma once

#include <nanobind/nanobind.h>
#include <sys/mman.h>

#include <array>
#include <string>

#include "call.hpp"

namespace nb = nanobind;

namespace attention {

inline Type type_named(const std::string& name) {
  for (std::size_t type = 0; type < std::size(kTypes); ++type) {
    if (name == kTypes[type].name) return static_cast<Type>(type);
  }
  throw nb::type_error(("the kernel cannot read " + name + " elements").c_str());
}

// Keeps the arrays of one call alive. NumPy's come through the buffer protocol, which describes
// unaligned, read-only and bfloat16 ones too. Any other comes through DLPack: by its type's table
// of C functions or, where that will not do, as a capsule from `share`.
class Arrays {
 public:
  explicit Arrays(nb::handle share) : share_(share) {}
  Arrays(const Arrays&) = delete;
  ~Arrays() {
    while (views_used_) PyBuffer_Release(&views_[--views_used_]);
    while (capsules_used_) Py_DECREF(capsules_[--capsules_used_]);
  }

  Tensor read(nb::handle array, int access = PyBUF_STRIDES) {
    if (array.is_none()) return {};
    Tensor tensor = PyObject_CheckBuffer(array.ptr()) ? from_buffer(array, access) : shared(array);
    for (int axis = 0; axis < tensor.axes; ++axis) {
      if (tensor.shape[axis] == 1) tensor.strides[axis] = 0;
    }
    if (!tensor.data && elements(tensor)) throw nb::value_error("an array has no memory");
    return tensor;
  }

  // A fresh result takes a page fault every 4 KiB. NumPy asks for huge pages; PyTorch and XLA do
  // not.
  Tensor result(nb::handle array) {
    const Tensor tensor = read(array, PyBUF_STRIDES | PyBUF_WRITABLE);
#ifdef MADV_HUGEPAGE
    constexpr std::uintptr_t kHugePage = 2 << 20;
    if (const std::uintptr_t bytes = elements(tensor) * size_of(tensor.type);
        bytes >= 2 * kHugePage) {
      const std::uintptr_t skipped = -reinterpret_cast<std::uintptr_t>(tensor.data) % kHugePage;
      madvise(tensor.data + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
    }
#endif
    return tensor;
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
  static bool describe_directly(nb::handle array, Shared& found) {
    static PyObject *table_key = PyUnicode_InternFromString("__dlpack_c_exchange_api__"),
                    *negates_key = PyUnicode_InternFromString("is_neg");
    const nb::object table = nb::getattr(array.type(), nb::handle(table_key), nb::none());
    if (!PyCapsule_IsValid(table.ptr(), "dlpack_exchange_api")) return false;
    const auto* exchange =
        static_cast<const Exchange*>(PyCapsule_GetPointer(table.ptr(), "dlpack_exchange_api"));
    if (exchange->major_version != 1 || !exchange->describe) return false;
    if (nb::cast<bool>(array.attr(nb::handle(negates_key))())) return false;
    if (exchange->describe(array.ptr(), &found)) throw nb::python_error();
    return true;
  }

  static Type type_of(const Shared& array) {
    constexpr int kFloat = 2;
    if (array.kind == kFloat && array.bits == 32) return Type::float32;  // spares it the spelling
    constexpr const char* kKinds[] = {"int", "uint", "float", "opaque", "bfloat", "other"};
    return type_named(kKinds[std::min<int>(array.kind, 5)] + std::to_string(array.bits));
  }

  static Index elements(const Tensor& tensor) {
    return tensor.shape[0] * tensor.shape[1] * tensor.shape[2] * tensor.shape[3];
  }

  static Tensor with_axes(int axes) {
    if (axes > 4) throw nb::value_error("an array has more than four axes");
    return {.axes = axes};
  }

  static Type type_of_dtype(nb::handle array) {
    // Naming a dtype takes longer than a small call.
    static PyObject *known = PyDict_New(), *key = PyUnicode_InternFromString("dtype");
    const nb::object dtype = nb::getattr(array, nb::handle(key));
    if (PyObject* type = PyDict_GetItem(known, dtype.ptr())) return Type(PyLong_AsLong(type));
    const Type type = type_named(nb::str(dtype).c_str());
    nb::handle{known}[dtype] = static_cast<int>(type);
    return type;
  }

  Tensor from_buffer(nb::handle array, int access) {
    Py_buffer& view = views_.at(views_used_);
    if (PyObject_GetBuffer(array.ptr(), &view, access)) throw nb::python_error();
    ++views_used_;
    Tensor tensor = with_axes(view.ndim);
    tensor.data = static_cast<char*>(view.buf);
    tensor.type = type_of_dtype(array);
    std::copy_n(view.shape, view.ndim, tensor.shape);
    std::copy_n(view.strides, view.ndim, tensor.strides);
    return tensor;
  }

  Tensor shared(nb::handle array) {
    Shared direct;
    const Shared* given = &direct;
    if (!describe_directly(array, direct)) {
      PyObject*& capsule = capsules_.at(capsules_used_);
      capsule = share_(array).release().ptr();
      ++capsules_used_;
      given = static_cast<const Shared*>(PyCapsule_GetPointer(capsule, "dltensor"));
      if (!given) throw nb::python_error();
    }
    constexpr int kCpu = 1, kPinned = 3;
    if (given->device != kCpu && given->device != kPinned) {
      throw nb::value_error("an array is not on the CPU");
    }
    Tensor tensor = with_axes(given->axes);
    tensor.data = given->data ? given->data + given->byte_offset : nullptr;
    tensor.type = type_of(*given);
    for (Index axis = given->axes - 1, dense = 1; axis >= 0; dense *= given->shape[axis--]) {
      tensor.shape[axis] = given->shape[axis];
      tensor.strides[axis] = (given->strides ? given->strides[axis] : dense) * size_of(tensor.type);
    }
    return tensor;
  }

  nb::handle share_;
  std::array<Py_buffer, kMost> views_;
  std::array<PyObject*, kMost> capsules_;
  int views_used_ = 0, capsules_used_ = 0;
};

}  // namespace attention
