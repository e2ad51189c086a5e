"""Runs a copy of a function whose calls and operators pass through a table of substitutions."""
