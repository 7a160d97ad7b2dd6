// A callable that its caller keeps alive, as C++26's std::function_ref. It allocates nothing.
#pragma once

namespace attention {

template <class Signature>
class FunctionRef;

template <class Result, class... Arguments>
class FunctionRef<Result(Arguments...)> {
 public:
  template <class Callable>
  FunctionRef(const Callable& callable)  // NOLINT: implicit, to take a lambda
      : callable_(&callable), call_([](const void* own, Arguments... arguments) -> Result {
          return (*static_cast<const Callable*>(own))(arguments...);
        }) {}

  Result operator()(Arguments... arguments) const { return call_(callable_, arguments...); }

 private:
  const void* callable_;
  Result (*call_)(const void*, Arguments...);
};

}  // namespace attention
