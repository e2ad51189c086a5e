"""Judging a kernel and remembering the verdict, whoever calls it. It knows nothing of ops or plans."""
