"""Attention, as one op that a kernel can fuse, and as guarded steps where none does."""
