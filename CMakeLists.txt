cmake_minimum_required(VERSION 3.26...3.30)
project(normdispatch LANGUAGES NONE)

# The native modules are optional: without them the package runs on composed Paddle ops.
macro(skip_native_module reason)
  message(WARNING "normdispatch: ${reason}, so the `cpu` backend is not built and CPU calls will use the slower "
                  "`composed` backend. To get it, install GCC or Clang and Python's headers, then reinstall.")
  return()
endmacro()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  skip_native_module("no working C++ compiler was found")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
enable_language(CXX)
if(NOT UNIX OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang|IntelLLVM"
   OR NOT "cxx_std_17" IN_LIST CMAKE_CXX_COMPILE_FEATURES)
  skip_native_module("the kernels need a POSIX system and a GCC or Clang with C++17")
endif()

find_package(Python 3.10 COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(NOT Python_Development.Module_FOUND)
  skip_native_module("Python's headers were not found")
endif()

execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(module_options NOMINSIZE NB_DOMAIN normdispatch)
if(SKBUILD_SABI_VERSION)
  list(APPEND module_options BACKEND_MODULE nanobind_backend)
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(native backends/normdispatch_cpu/native)

# Each kernels.cpp is built once per instruction set, and every other source once.
file(GLOB_RECURSE plain_sources CONFIGURE_DEPENDS ${native}/*.cpp)
set(kernel_sources ${plain_sources})
list(FILTER kernel_sources INCLUDE REGEX "/kernels\\.cpp$")
list(REMOVE_ITEM plain_sources ${kernel_sources})

nanobind_add_module(_native ${plain_sources} ${module_options})
target_include_directories(_native PRIVATE ${native} ${CMAKE_SOURCE_DIR})
target_compile_options(_native PRIVATE -fno-math-errno -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads)

# Builds the kernels once more, with the given compiler flags, into the namespace nd::<name>.
function(add_instruction_set name)
  add_library(kernels_${name} OBJECT ${kernel_sources})
  target_include_directories(kernels_${name} PRIVATE ${native})
  target_compile_definitions(kernels_${name} PRIVATE ND_ISA=${name} ND_ISA_${name})
  # -O3 would copy each loop for every combination of options, for little gain and a much longer build.
  target_compile_options(kernels_${name} PRIVATE
    -O2 -ftree-vectorize -ffp-contract=off -fno-math-errno -Wall -Wextra ${ARGN})
  target_compile_definitions(_native PRIVATE ND_HAS_${name})
  target_link_libraries(_native PRIVATE kernels_${name})
endfunction()

# Ask the compiler for its target, which differs from the host's processor when cross-compiling.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TARGET_IS_X86_64)
check_cxx_symbol_exists(__aarch64__ "" TARGET_IS_AARCH64)

add_instruction_set(baseline)
if(TARGET_IS_X86_64)
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl)
elseif(TARGET_IS_AARCH64)
  add_instruction_set(neon)
endif()

install(TARGETS _native LIBRARY DESTINATION normdispatch_cpu)

nanobind_add_module(_speedups normdispatch/_paddle/_speedups.cpp ${module_options})
target_compile_options(_speedups PRIVATE -Wall -Wextra)
install(TARGETS _speedups LIBRARY DESTINATION normdispatch/_paddle)

add_subdirectory(normdispatch/table/native)
