cmake_minimum_required(VERSION 3.18...3.30)
project(causal_attention LANGUAGES CXX)

option(CAUSAL_ATTENTION_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(CAUSAL_ATTENTION_LANES16 "Build only a portable kernel of AVX-512's shape, for tests" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP)
if(NOT OpenMP_CXX_FOUND)
  message(WARNING "OpenMP was not found, so causal-attention will run on one thread.")
endif()

# Each instruction set is a shared library of its own, so the linker can never give one build's
# copy of an inline function to another.
function(add_kernel name)
  set(target _kernel_${name})
  nanobind_add_module(${target} NOMINSIZE NOSTRIP
    csrc/bindings/module.cpp csrc/passes/forward.cpp csrc/passes/backward.cpp
    csrc/passes/transfer.cpp)
  target_include_directories(${target} PRIVATE csrc)
  target_compile_definitions(${target} PRIVATE KERNEL_MODULE=${target})
  # Only explicit multiply-adds may fuse: the same bits on every path depend on it.
  target_compile_options(${target} PRIVATE -O2 -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi ${ARGN})
  # Without this, GCC moves each multiply-add to its last use, and spills the register tile.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter>)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${target} PRIVATE OpenMP::OpenMP_CXX)
  endif()
  if(CAUSAL_ATTENTION_SANITIZE)
    set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_compile_options(${target} PRIVATE -O1 -g1 ${sanitize})
    target_link_options(${target} PRIVATE ${sanitize})
  endif()
  install(TARGETS ${target} LIBRARY DESTINATION causal_attention)
endfunction()

if(CAUSAL_ATTENTION_LANES16)
  add_kernel(baseline -DPORTABLE_LANES16)
else()
  add_kernel(baseline)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
    add_kernel(avx2 -mavx2 -mfma -mf16c)
    add_kernel(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c)
  endif()
endif()

# JAX's way in. It holds no kernel, so one build serves every instruction set.
nanobind_add_module(_xla csrc/bindings/xla.cpp)
target_compile_options(_xla PRIVATE -Wall -Wextra)
install(TARGETS _xla LIBRARY DESTINATION causal_attention)
