# The C library. Under pip it also builds the library's hosts, and installs all into the package.
cmake_minimum_required(VERSION 3.25...3.30)

# The kernel is written in GCC's and Clang's vector types, which MSVC lacks, and MinGW's GCC
# misaligns AVX on the stack. pip fetches Zig's Clang instead.
if(SKBUILD AND CMAKE_HOST_WIN32 AND NOT DEFINED ENV{CXX} AND NOT CMAKE_CXX_COMPILER)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import ziglang; print(ziglang.__path__[0])"
    OUTPUT_VARIABLE zig OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  file(TO_CMAKE_PATH "${zig}/zig.exe" zig)
  set(CMAKE_CXX_COMPILER "${zig};c++;-g0;--target=x86_64-windows-gnu")
endif()

file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(causal_attention VERSION ${version} LANGUAGES CXX)

option(CAUSAL_ATTENTION_NATIVE "Build only for this CPU's best instruction set, which is quicker" OFF)
option(CAUSAL_ATTENTION_PYTHON "Build the hosts, and install in the Python package's layout" OFF)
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
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)
include_directories(csrc include)
add_compile_options(-O2 -Wall -Wextra)
if(CAUSAL_ATTENTION_SANITIZE)
  set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options(-O1 -g1 ${sanitize})
  add_link_options(${sanitize})
endif()

# The instruction sets, slowest first. The compiler knows its target; on a Mac, CMake's is the host's.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" IS_X86_64)
set(instruction_sets baseline)
if(CAUSAL_ATTENTION_LANES16)
  set(baseline_options -DPORTABLE_LANES16)
elseif(IS_X86_64)
  list(APPEND instruction_sets avx2 avx512)
  set(avx2_options -mavx2 -mfma -mf16c)
  set(avx512_options -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c)
  if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL Clang)
    list(APPEND avx512_options -mevex512)  # Zig leaves 512-bit registers off
  endif()
  if(CAUSAL_ATTENTION_NATIVE)
    try_run(best compiled SOURCE_FROM_CONTENT best.cpp [[
      #include "runtime/processor.cpp"
      int main() { return attention::processor().avx2 + attention::processor().avx512; }
    ]] CMAKE_FLAGS -DINCLUDE_DIRECTORIES=${PROJECT_SOURCE_DIR}/csrc)
    list(GET instruction_sets ${best} instruction_sets)
  endif()
endif()

file(GLOB common_sources CONFIGURE_DEPENDS csrc/api/*.cpp csrc/runtime/*.cpp)
file(GLOB kernel_sources CONFIGURE_DEPENDS csrc/products/*.cpp csrc/kernel/*.cpp
  csrc/tiles/*.cpp)
add_library(common OBJECT ${common_sources})
target_compile_definitions(common PRIVATE CA_BUILDING CA_VERSION="${PROJECT_VERSION}")
list(TRANSFORM instruction_sets PREPEND HAS_ OUTPUT_VARIABLE built)
set_source_files_properties(csrc/api/instruction_sets.cpp PROPERTIES COMPILE_DEFINITIONS "${built}")
set(objects $<TARGET_OBJECTS:common>)

# Each build of the kernel has a namespace of its own. Of an inline function outside it, the linker
# keeps the first copy, so the objects go in order of what they ask of the CPU.
foreach(name IN LISTS instruction_sets)
  add_library(${name} OBJECT ${kernel_sources})
  target_compile_definitions(${name} PRIVATE ISA=${name})
  # Only explicit multiply-adds may fuse: the same bits on every path depend on it.
  target_compile_options(${name} PRIVATE -ffp-contract=off -fno-math-errno -fno-stack-protector
    -Wno-psabi ${${name}_options})
  # Without this, GCC moves each multiply-add to its last use, and spills the register tile.
  target_compile_options(${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter>)
  list(APPEND objects $<TARGET_OBJECTS:${name}>)
endforeach()

add_library(causal_attention SHARED ${objects})
add_library(causal_attention::causal_attention ALIAS causal_attention)
target_link_libraries(causal_attention PRIVATE Threads::Threads)
target_include_directories(causal_attention INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
if(NOT APPLE AND NOT WIN32)
  # It exports its header alone, and is never unloaded, since its idle threads run its code.
  file(CONFIGURE OUTPUT exports.map CONTENT "{ global: ca_*; local: *; };")
  target_link_options(causal_attention PRIVATE
    LINKER:--version-script=${PROJECT_BINARY_DIR}/exports.map,-z,nodelete)
endif()

if(SKBUILD OR CAUSAL_ATTENTION_PYTHON)
  include(csrc/hosts/hosts.cmake)
  return()
endif()

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/causal_attention)
write_basic_package_version_file(causal_attention-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS causal_attention EXPORT targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES include/causal_attention.h TYPE INCLUDE)
install(EXPORT targets DESTINATION ${package} NAMESPACE causal_attention::
  FILE causal_attention-config.cmake)
install(FILES ${PROJECT_BINARY_DIR}/causal_attention-config-version.cmake DESTINATION ${package})
