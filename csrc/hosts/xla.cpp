// A handler for XLA's foreign function interface, which hands a call's buffers to Python.
//
// The interface is a versioned C ABI whose structs only grow at their ends. The few fields used
// here are declared below, so that the build needs no JAX.

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "hosts/python/python.hpp"  // Python.h must come first

namespace {

using python::append, python::Object, python::own, python::Owned;

constexpr int kMajorVersion = 0, kMinorVersion = 3;
constexpr int kMetadataExtension = 1, kStringAttribute = 4, kUnknownError = 2;

struct Extension {
  size_t struct_size;
  int type;
  Extension* next;
};

struct Header {
  size_t struct_size;
  Extension* extensions;
};

struct Version {
  Header header;
  int major_version, minor_version;
};

struct Metadata {
  size_t struct_size;
  Version version;
  uint32_t traits;
};

struct MetadataRequest {
  Extension extension;
  Metadata* metadata;
};

struct ErrorArguments {
  Header header;
  const char* message;
  int code;
};

struct Api {
  Header header;
  Version version;
  const void* internal;
  void* (*create_error)(ErrorArguments*);
};

struct Buffer {
  Header header;
  int type;
  void* data;
  int64_t rank;
  const int64_t* shape;
};

struct Buffers {
  Header header;
  int64_t count;
  const int* kinds;
  const Buffer* const* items;
};

struct Text {
  const char* data;
  size_t size;
};

struct Attributes {
  Header header;
  int64_t count;
  const int* kinds;
  const Text* const* names;
  const void* const* values;
};

struct CallFrame {
  Header header;
  const Api* api;
  void* context;
  int stage;
  Buffers operands, results;
  Attributes attributes;
};

PyObject* receiver = nullptr;  // never released: XLA keeps the handler for good

// (type, address, shape) of each.
Owned describe(const Buffers& buffers) {
  Owned described = own(PyList_New(0));
  for (int64_t index = 0; index < buffers.count; ++index) {
    const Buffer& buffer = *buffers.items[index];
    const Owned shape = own(PyList_New(0));
    for (int64_t axis = 0; axis < buffer.rank; ++axis) {
      append(shape, own(PyLong_FromLongLong(buffer.shape[axis])));
    }
    append(described,
           own(Py_BuildValue("iNO", buffer.type, PyLong_FromVoidPtr(buffer.data), shape.get())));
  }
  return described;
}

// Clears Python's error, and returns its type and message.
std::string take_error() {
  Object type, value, traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  const Owned held[] = {Owned(type), Owned(value), Owned(traceback)};
  const Owned text(PyObject_Repr(value));
  const char* message = text ? PyUnicode_AsUTF8AndSize(text.get(), nullptr) : nullptr;
  PyErr_Clear();
  return message ? message : "an error in Python";
}

void* fail(const CallFrame& frame, const char* message) {
  ErrorArguments arguments{
      {offsetof(ErrorArguments, code) + sizeof(int), nullptr}, message, kUnknownError};
  return frame.api->create_error(&arguments);
}

// Returns an error, or null.
void* handle(CallFrame* frame) {
  if (Extension* extension = frame->header.extensions;
      extension && extension->type == kMetadataExtension) {
    Metadata& metadata = *reinterpret_cast<MetadataRequest*>(extension)->metadata;
    // Older XLA takes only its own version, and the oldest does not say which that is.
    const int minor = frame->api ? std::min(kMinorVersion, frame->api->version.minor_version) : 1;
    metadata.version = {{sizeof(Version), nullptr}, kMajorVersion, minor};
    metadata.traits = 0;
    return nullptr;
  }
  const Attributes& attributes = frame->attributes;
  if (attributes.count != 1 || attributes.kinds[0] != kStringAttribute) {
    return fail(*frame, "causal_attention expects one attribute, a string");
  }
  const Text& call = *static_cast<const Text*>(attributes.values[0]);
  const PyGILState_STATE lock = PyGILState_Ensure();
  void* error = nullptr;
  try {
    const Owned text = own(PyUnicode_FromStringAndSize(call.data, call.size));
    own(PyObject_CallFunctionObjArgs(receiver, text.get(), describe(frame->operands).get(),
                                     describe(frame->results).get(), nullptr));
  } catch (const python::Raised&) {  // KeyboardInterrupt included
    error = fail(*frame, take_error().c_str());
  }
  PyGILState_Release(lock);
  return error;
}

Owned handler_for(Object function) {
  receiver = Py_NewRef(function);
  return own(PyCapsule_New(reinterpret_cast<void*>(&handle), nullptr, nullptr));
}

}  // namespace

PYTHON_MODULE(_xla, python::method<handler_for>("handler_for"))
