# The module behind nd.enable, and the one that reads tensors directly. Both are left out without Paddle's headers.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('paddle').submodule_search_locations[0])"
  OUTPUT_VARIABLE paddle OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT TARGET_IS_X86_64 OR NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU"
   OR NOT EXISTS "${paddle}/libs/libphi_core.so")
  message(WARNING "normdispatch: nd.enable needs Linux on x86-64, GCC and Paddle's headers, so it will guard only predictors.")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_table ${sources} ${module_options})
# Paddle's headers take most of the time to compile, so they are read once.
set_target_properties(_table PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
nanobind_add_module(_direct ../../_paddle/_speedups.cpp ${module_options})
target_compile_definitions(_direct PRIVATE ND_DIRECT)
foreach(module _table _direct)
  set_target_properties(${module} PROPERTIES SKIP_BUILD_RPATH ON)
  target_include_directories(${module} SYSTEM PRIVATE ${paddle}/include)
  target_compile_definitions(${module} PRIVATE PADDLE_WITH_CUSTOM_DEVICE)
  target_compile_options(${module} PRIVATE -O2 -ftree-vectorize -fno-devirtualize -Wall -Wextra)
  # The module finds these by name, among the libraries that the user's Paddle has loaded.
  target_link_directories(${module} PRIVATE ${paddle}/libs)
  target_link_libraries(${module} PRIVATE phi_core common)
endforeach()
install(TARGETS _table LIBRARY DESTINATION normdispatch/table)
install(TARGETS _direct LIBRARY DESTINATION normdispatch/_paddle)
