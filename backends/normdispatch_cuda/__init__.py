"""The `cuda` backend of normdispatch: CUDA C++ kernels, compiled by NVRTC on first use.

Only `plugin` and `adapter` know Paddle. The rest is a launcher over addresses, shapes and a stream.
"""
