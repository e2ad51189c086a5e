"""Attaching a backward function to a result. Nothing here knows of kernels."""
