cmake_minimum_required(VERSION 3.20...3.31)
project(normdispatch_sycl LANGUAGES NONE)

set(ADVICE "normdispatch-sycl needs a SYCL compiler: Intel's oneAPI DPC++ (icpx), of the release that built your \
device's Paddle plug-in. Install it from Intel, or with `conda install -c conda-forge dpcpp_linux-64`, and put icpx on \
PATH or name it in SYCL_CXX. normdispatch itself works without this plugin.")
if(DEFINED ENV{SYCL_CXX})
  find_program(SYCL_COMPILER NAMES "$ENV{SYCL_CXX}")
else()
  find_program(SYCL_COMPILER NAMES icpx)
endif()
if(NOT SYCL_COMPILER)
  message(FATAL_ERROR "${ADVICE}")
endif()
set(CMAKE_CXX_COMPILER "${SYCL_COMPILER}")
enable_language(CXX)

include(CheckCXXSourceCompiles)
set(CMAKE_REQUIRED_FLAGS -fsycl)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
check_cxx_source_compiles("#ifndef SYCL_LANGUAGE_VERSION\n#error\n#endif" COMPILES_SYCL)
if(NOT COMPILES_SYCL)
  message(FATAL_ERROR "${SYCL_COMPILER} does not take -fsycl. ${ADVICE}")
endif()

# ctypes loads it, so it needs neither Python's headers nor Paddle's.
add_library(kernels MODULE native/library.cpp)
target_compile_features(kernels PRIVATE cxx_std_17)
# icpx assumes by default that there is no infinity or NaN, and masks are made of those.
target_compile_options(kernels PRIVATE -fsycl -fno-fast-math -ffp-contract=off -fvisibility=hidden -Wall)
# Each kernel is then compiled for the device on its own first use.
target_link_options(kernels PRIVATE -fsycl -fsycl-device-code-split=per_kernel)
get_filename_component(COMPILER_FOLDER "${SYCL_COMPILER}" DIRECTORY)
set_target_properties(kernels PROPERTIES INSTALL_RPATH "${COMPILER_FOLDER}/../lib")
install(TARGETS kernels LIBRARY DESTINATION normdispatch_sycl)
