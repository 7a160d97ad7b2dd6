// XLA's host: reads the buffers of a custom call into a ca_call. _frameworks/jax/calls.py makes
// those calls. It knows no Python, so XLA may run it on any thread, and while Python exits.

#include <atomic>
#include <chrono>
#include <stdexcept>
#include <string>
#include <string_view>

#include "api/private.hpp"
#include "hosts/results.hpp"
#include "hosts/tally.hpp"
#include "xla/ffi/api/c_api.h"

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace attention {
namespace {

// Compiled programs follow these, as set_num_threads and set_precision leave them.
std::atomic<std::int32_t> thread_count, default_precision;

Tally tally;
std::atomic<bool> is_counting;  // while a block of `usage()` is open

// The start of the operand "numbers".
struct Numbers {
  double scale, softcap, dropout, precision;
  std::int32_t start, stop, position, kept;  // Bounds, where no array stands in their place
};

[[noreturn]] void refuse_program() {
  throw std::invalid_argument(
      "this program is from another release of causal-attention; export it anew");
}

std::string_view attribute(const XLA_FFI_Attrs& attributes, std::string_view name) {
  const auto text = [](const void* span) {
    const auto [data, size] = *static_cast<const XLA_FFI_ByteSpan*>(span);
    return std::string_view(data, size);
  };
  for (Index i = 0; i < attributes.size; ++i) {
    if (attributes.types[i] == XLA_FFI_AttrType_STRING && text(attributes.names[i]) == name)
      return text(attributes.attrs[i]);
  }
  refuse_program();
}

ca_array to_array(const XLA_FFI_Buffer& buffer) {
  constexpr std::pair<XLA_FFI_DataType, Type> kKnown[] = {
      {XLA_FFI_DataType_F32, Type::float32},  {XLA_FFI_DataType_F64, Type::float64},
      {XLA_FFI_DataType_F16, Type::float16},  {XLA_FFI_DataType_BF16, Type::bfloat16},
      {XLA_FFI_DataType_S32, Type::int32},    {XLA_FFI_DataType_S64, Type::int64},
      {XLA_FFI_DataType_PRED, Type::boolean}, {XLA_FFI_DataType_U8, Type::uint8}};
  const auto length = [&](int axis) { return axis < buffer.rank ? buffer.dims[axis] : 1; };
  for (const auto& [theirs, ours] : kKnown) {
    if (theirs == buffer.dtype && buffer.rank <= 4)
      return ca_contiguous(buffer.data, int(ours), length(0), length(1), length(2), length(3));
  }
  refuse_program();
}

// A call's operands or results. An attribute names them in order, each followed by a space.
class Buffers {
 public:
  Buffers(std::string_view names, void** buffers, Index count) : buffers_(buffers) {
    for (std::size_t end; count_ < kMost && (end = names.find(' ')) != names.npos;) {
      names_[count_++] = names.substr(0, end);
      names.remove_prefix(end + 1);
    }
    if (count_ != count) refuse_program();
  }

  // Absent if the call has none of that name.
  ca_array operator[](std::string_view name) const {
    const Index place = std::find(names_, names_ + count_, name) - names_;
    return place < count_ ? to_array(*static_cast<XLA_FFI_Buffer*>(buffers_[place])) : ca_array{};
  }

 private:
  static constexpr Index kMost = 32;
  std::string_view names_[kMost];
  Index count_ = 0;
  void** buffers_;
};

template <class Value>
Value first_bytes(const ca_array& array) {
  if (array.shape[0] * size_of(Type(array.type)) < Index{sizeof(Value)}) refuse_program();
  return read_bytes<Value>(array.data);
}

// JAX may lack 64-bit integers, so they come as a last axis of two words.
ca_array from_words(ca_array words) {
  if (words.type == CA_ABSENT) return words;
  if (words.type != CA_INT32 || words.shape[2] != 2) refuse_program();
  return ca_contiguous(words.data, CA_INT64, words.shape[0], words.shape[1], 1, 1);
}

// The graph has checked a mask's traced values. A fault is an error's text, with "{}" for a value.
void raise_fault(const ca_array& fault, const ca_array& words) {
  if (fault.type == CA_ABSENT) return;
  const char* text = static_cast<const char*>(fault.data);
  std::string message(text, std::find(text, text + fault.shape[0], '\0'));
  if (message.empty()) return;
  if (const std::size_t place = message.find("{}"); place != message.npos)
    message.replace(place, 2, std::to_string(first_bytes<Index>(words)));
  throw std::invalid_argument(message);
}

struct XlaCall : ca_call {
  XlaCall(const Buffers& given, bool weights_only)
      : ca_call{}, numbers_(first_bytes<Numbers>(given["numbers"])) {
    raise_fault(given["fault"], given["fault_value"]);
    size = sizeof(ca_call), reserved = &extras_;
    q = given["q"], k = given["k"], v = given["v"];
    read_bounds(given);
    alibi = given["alibi"], sinks = given["sinks"], bias = given["bias"];
    if (const ca_array traced = given["scale"]; traced.type != CA_ABSENT) {
      numbers_.scale =
          traced.type == CA_FLOAT64 ? first_bytes<double>(traced) : first_bytes<float>(traced);
    }
    scale = &numbers_.scale, softcap = numbers_.softcap;
    // As `in_force` in _precision.py.
    precision =
        numbers_.precision ? std::max(int(numbers_.precision), 0) : default_precision.load();
    extras_.dropout = numbers_.dropout, extras_.weights_only = weights_only;
    if (extras_.dropout) extras_.seed = first_bytes<std::uint64_t>(given["seed"]);
  }

 private:
  void read_bounds(const Buffers& given) {
    start = given["start"], stop = given["stop"], mask = given["dense"];
    keep_first = numbers_.kept;
    extras_.position = from_words(given["position"]);
    extras_.expiry = given["expiry"], extras_.tiles = given["tiles"], extras_.bits = given["bits"];
    if (start.type != CA_ABSENT) return;
    const Index position = numbers_.position;
    shift = position - (k.shape[2] - q.shape[2]);
    window = position - numbers_.start + 1;
    ahead = numbers_.stop - position - 1;
  }

  Numbers numbers_;
  Extras extras_;
};

template <class Work>
ca_status counted(const ca_call& call, const char* pass, Work work) {
  if (!is_counting) return work();
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  const ca_status status = work();
  if (status != CA_OK) return status;
  Tally::Line& line = tally.lines[tally.line_for(
      true, std::string(pass) + ", " + std::to_string(call.q.shape[1]) + "/" +
                std::to_string(call.k.shape[1]) + " heads of " + std::to_string(call.q.shape[3]) +
                ", " + name_of(Type(call.q.type)))];
  line.nanoseconds += std::chrono::nanoseconds(Clock::now() - start).count();
  ++line.calls;
  return status;
}

ca_status run(const XLA_FFI_CallFrame& frame) {
  const Buffers given(attribute(frame.attrs, "operands"), frame.args.args, frame.args.size),
      results(attribute(frame.attrs, "results"), frame.rets.rets, frame.rets.size);
  const auto result = [&](std::string_view name) { return with_huge_pages(results[name]); };
  XlaCall call(given, attribute(frame.attrs, "output") == "weights");
  const ca_threads threads{sizeof threads, thread_count, nullptr, nullptr, nullptr, nullptr};
  if (given["grad_out"].type == CA_ABSENT) {
    call.out = result("out"), call.lse = result("lse"), call.stats = result("stats");
    return counted(call, call.q.shape[2] == 1 ? "decode" : "prefill",
                   [&] { return ca_forward(&call, &threads); });
  }
  call.out = given["out"], call.stats = given["stats"];
  const ca_gradients gradients{sizeof gradients, given["grad_out"], given["grad_lse"],
                               result("q"),      result("k"),       result("v"),
                               result("sinks"),  result("bias")};
  return counted(call, "backward", [&] { return ca_backward(&call, &gradients, &threads); });
}

XLA_FFI_Error* error(const XLA_FFI_CallFrame& frame, ca_status status, const char* message) {
  XLA_FFI_Error_Create_Args arguments{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message,
                                      status == CA_INVALID ? XLA_FFI_Error_Code_INVALID_ARGUMENT
                                                           : XLA_FFI_Error_Code_RESOURCE_EXHAUSTED};
  return frame.api->XLA_FFI_Error_Create(&arguments);
}

// Older XLA takes only its own version, and the oldest does not say which that is. Its structs are
// shorter than the header's, so only the fields that it had are written.
void describe(XLA_FFI_Metadata& metadata, const XLA_FFI_Api* api) {
  constexpr int kOldestMinor = 1, kTestedMinor = 3;
  const int minor = api ? std::min(kTestedMinor, api->api_version.minor_version) : kOldestMinor;
  metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, minor};
  metadata.traits = 0;
}

}  // namespace

EXPORT XLA_FFI_Error* ca_xla_handler(XLA_FFI_CallFrame* frame) {
  if (auto* extension = frame->extension_start;
      extension && extension->type == XLA_FFI_Extension_Metadata) {
    describe(*reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata, frame->api);
    return nullptr;
  }
  try {
    const ca_status status = run(*frame);
    return status == CA_OK ? nullptr : error(*frame, status, ca_message());
  } catch (const std::exception& fault) {
    return error(*frame, CA_INVALID, fault.what());
  }
}

EXPORT const Tally* ca_xla_count(bool is_on) {
  is_counting = is_on;
  return &tally;
}

EXPORT void ca_xla_configure(std::int32_t threads, std::int32_t precision) {
  thread_count = threads, default_precision = precision;
}

}  // namespace attention
