import sys
from pathlib import Path

# The helpers here are imported by their own names: `cuda` is NVIDIA's package.
sys.path.append(str(Path(__file__).parent))
