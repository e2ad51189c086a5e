"""The capability report and the conformance check.

Whatever touches a device runs in a child process, from the modules in `probes`. The others must not import Paddle,
so that the command line survives a plug-in that kills Paddle's start.
"""
