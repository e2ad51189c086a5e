cmake_minimum_required(VERSION 3.15...3.31)
project(normdispatch_example LANGUAGES C)

# ctypes loads it, so it needs neither Python's headers nor Paddle's.
add_library(rms_norm MODULE src/normdispatch_example/rms_norm.c)
target_link_libraries(rms_norm PRIVATE m)
install(TARGETS rms_norm LIBRARY DESTINATION normdispatch_example)
