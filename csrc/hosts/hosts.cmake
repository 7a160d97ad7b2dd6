# The library's hosts in the Python package. They find it in their own folder.

install(TARGETS causal_attention
  LIBRARY DESTINATION causal_attention RUNTIME DESTINATION causal_attention
  ARCHIVE DESTINATION causal_attention)
install(FILES include/causal_attention.h DESTINATION causal_attention/include)

# One build serves Python 3.11 and later. A free-threaded Python has no stable ABI.
if(SKBUILD AND NOT SKBUILD_SABI_COMPONENT)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  set(abi WITH_SOABI)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Development.SABIModule)
  set(abi USE_SABI 3.11)
endif()

function(add_host target)
  target_link_libraries(${target} PRIVATE causal_attention Threads::Threads)
  set_target_properties(${target} PROPERTIES BUILD_WITH_INSTALL_RPATH ON
    INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
  install(TARGETS ${target} LIBRARY DESTINATION causal_attention)
endfunction()

function(add_python_module target)
  Python_add_library(${target} MODULE ${abi} ${ARGN})
  if("USE_SABI" IN_LIST abi AND NOT WIN32)
    set_target_properties(${target} PROPERTIES SUFFIX .abi3.so)
  endif()
  add_host(${target})
endfunction()

add_python_module(_kernel csrc/hosts/python/module.cpp)

# XLA's header comes with jaxlib. It is plain C, so a cross build can use the build machine's.
execute_process(COMMAND ${Python_EXECUTABLE} -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
file(TO_CMAKE_PATH "${jaxlib}/include" xla_include)
if(EXISTS "${xla_include}/xla/ffi/api/c_api.h")
  add_library(causal_attention_xla MODULE csrc/hosts/xla.cpp)
  target_include_directories(causal_attention_xla SYSTEM PRIVATE "${xla_include}")
  set_target_properties(causal_attention_xla PROPERTIES
    PREFIX lib SUFFIX ${CMAKE_SHARED_LIBRARY_SUFFIX})
  add_host(causal_attention_xla)
else()
  message(WARNING "jaxlib is not installed, so this build will refuse JAX's arrays.")
endif()

# Loaded with ctypes, or preloaded into a program. There it must not stand in for others' symbols.
add_library(llama_cpp MODULE
  csrc/hosts/llama_cpp/ggml.cpp csrc/hosts/llama_cpp/host.cpp csrc/hosts/llama_cpp/masks.cpp)
set_target_properties(llama_cpp PROPERTIES
  PREFIX lib OUTPUT_NAME causal_attention_llama_cpp SUFFIX ${CMAKE_SHARED_LIBRARY_SUFFIX})
if(LINUX)
  target_sources(llama_cpp PRIVATE csrc/hosts/llama_cpp/preload.cpp)
  target_link_libraries(llama_cpp PRIVATE ${CMAKE_DL_LIBS})
  file(CONFIGURE OUTPUT llama_cpp.map CONTENT "{ global: causal_attention_*; ggml_*; local: *; };")
  target_link_options(llama_cpp PRIVATE LINKER:--version-script=${PROJECT_BINARY_DIR}/llama_cpp.map)
endif()
add_host(llama_cpp)
