"""The report, the check and the doctor.

Whatever touches a device runs in a child process, from the modules in `child`. The others do not import Paddle, so
that the command line survives a plug-in that kills Paddle's start.
"""

DEFAULT_TIME_LIMIT = 30.0
