cmake_minimum_required(VERSION 3.26...3.30)

# The kernel is written in GCC's and Clang's vector types, which MSVC lacks, and MinGW's GCC
# misaligns AVX on the stack. pip fetches Zig's Clang instead.
if(CMAKE_HOST_WIN32 AND NOT DEFINED ENV{CXX} AND NOT CMAKE_CXX_COMPILER)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import ziglang; print(ziglang.__path__[0])"
    OUTPUT_VARIABLE zig OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  file(TO_CMAKE_PATH "${zig}/zig.exe" zig)
  set(CMAKE_CXX_COMPILER "${zig};c++;-g0;--target=x86_64-windows-gnu")
endif()

project(causal_attention LANGUAGES CXX)

option(CAUSAL_ATTENTION_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(CAUSAL_ATTENTION_LANES16 "Build only a portable kernel of AVX-512's shape, for tests" OFF)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
  message(FATAL_ERROR "The compiler is ${CMAKE_CXX_COMPILER}; expected g++ or clang++.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
find_package(Threads REQUIRED)

# One build serves Python 3.11 and later. A free-threaded Python has no stable ABI.
if(SKBUILD AND NOT SKBUILD_SABI_COMPONENT)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  set(abi WITH_SOABI)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Development.SABIModule)
  set(abi USE_SABI 3.11)
endif()

function(add_module target)
  Python_add_library(${target} MODULE ${abi} ${ARGN})
  if("USE_SABI" IN_LIST abi AND NOT WIN32)
    set_target_properties(${target} PROPERTIES SUFFIX .abi3.so)
  endif()
  target_include_directories(${target} PRIVATE csrc)
  target_compile_options(${target} PRIVATE -O2 -Wall -Wextra)
  target_link_libraries(${target} PRIVATE Threads::Threads)
  install(TARGETS ${target} LIBRARY DESTINATION causal_attention)
endfunction()

# Each instruction set is a shared library of its own, so the linker can never give one build's
# copy of an inline function to another.
function(add_kernel name)
  set(target _kernel_${name})
  add_module(${target} csrc/passes/forward.cpp csrc/passes/backward.cpp csrc/passes/transfer.cpp
    csrc/bindings/module.cpp)
  target_compile_definitions(${target} PRIVATE KERNEL_MODULE=${target})
  # Only explicit multiply-adds may fuse: the same bits on every path depend on it.
  target_compile_options(${target} PRIVATE -ffp-contract=off -fno-math-errno -fno-stack-protector
    -Wno-psabi ${ARGN})
  # Without this, GCC moves each multiply-add to its last use, and spills the register tile.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter>)
  if(CAUSAL_ATTENTION_SANITIZE)
    set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_compile_options(${target} PRIVATE -O1 -g1 ${sanitize})
    target_link_options(${target} PRIVATE ${sanitize})
  endif()
endfunction()

if(CAUSAL_ATTENTION_LANES16)
  add_kernel(baseline -DPORTABLE_LANES16)
else()
  add_kernel(baseline)
  # The compiler knows its target. On a Mac, CMake's processor is the host's.
  include(CheckCXXSymbolExists)
  check_cxx_symbol_exists(__x86_64__ "" IS_X86_64)
  if(IS_X86_64)
    add_kernel(avx2 -mavx2 -mfma -mf16c)
    add_kernel(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c)
    if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL Clang)
      target_compile_options(_kernel_avx512 PRIVATE -mevex512)  # Zig leaves 512-bit registers off
    endif()
  endif()
endif()

# JAX's way in. It holds no kernel, so one build serves every instruction set.
add_module(_xla csrc/bindings/xla.cpp)
