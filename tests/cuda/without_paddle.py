"""Import this first to get normdispatch's cases without Paddle, which the package's own __init__ would load.

Unless normdispatch is already imported, this process then has only its submodules, and none of its public names.
"""

import importlib.util
import sys

if "normdispatch" not in sys.modules:
    sys.modules["normdispatch"] = importlib.util.module_from_spec(importlib.util.find_spec("normdispatch"))
