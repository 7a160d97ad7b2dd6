// A handler for XLA's foreign function interface, which hands a call's buffers to Python.
//
// The interface is a versioned C ABI whose structs only grow at their ends. The few fields used
// here are declared below, so that the build needs no JAX.

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <exception>

namespace nb = nanobind;

namespace {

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
nb::list describe(const Buffers& buffers) {
  nb::list described;
  for (int64_t index = 0; index < buffers.count; ++index) {
    const Buffer& buffer = *buffers.items[index];
    nb::list shape;
    for (int64_t axis = 0; axis < buffer.rank; ++axis) shape.append(buffer.shape[axis]);
    described.append(nb::make_tuple(buffer.type, reinterpret_cast<uintptr_t>(buffer.data), shape));
  }
  return described;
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
    metadata.version = {{sizeof(Version), nullptr}, kMajorVersion, kMinorVersion};
    metadata.traits = 0;
    return nullptr;
  }
  const Attributes& attributes = frame->attributes;
  if (attributes.count != 1 || attributes.kinds[0] != kStringAttribute) {
    return fail(*frame, "causal_attention expects one attribute, a string");
  }
  const Text& call = *static_cast<const Text*>(attributes.values[0]);
  nb::gil_scoped_acquire lock;
  try {
    const nb::handle function = receiver;
    function(nb::str(call.data, call.size), describe(frame->operands), describe(frame->results));
    return nullptr;
  } catch (const std::exception& error) {  // Python's too, KeyboardInterrupt included
    return fail(*frame, error.what());
  }
}

}  // namespace

NB_MODULE(_xla, module) {
  module.def("handler_for", [](nb::object function) {
    receiver = function.release().ptr();
    return nb::capsule(reinterpret_cast<void*>(&handle));
  });
}
