"""A module whose import hangs, after it links `pid` in the working directory to its process id."""

import os
import time

os.symlink(str(os.getpid()), "pid")
time.sleep(300)
