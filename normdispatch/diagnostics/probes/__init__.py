"""The parts of the diagnostics that import Paddle and run kernels. `children` calls them in other processes."""
