"""A module for each op, which lists its kernels in KERNELS. The backend finds the modules by itself."""
