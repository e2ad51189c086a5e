"""Choosing a kernel for a call, checking what it returns, and giving the result a gradient."""
