"""Load a pickle before anything has imported normdispatch, and print how many items it has."""

import pickle
import sys
from pathlib import Path

assert "normdispatch" not in sys.modules
print(len(pickle.loads(Path(sys.argv[1]).read_bytes())))
