"""Runs a command so that it cannot change any file. `sandbox.py` is the place to start.

The kernel stops every write to a real file, through read-only mounts or through Landlock. On top of that barrier,
overlays or copies let most writes succeed in a scratch folder. A mistake in those can cost a write, but no file.
"""
