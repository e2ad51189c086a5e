"""Lays out what was found, for a terminal, as Markdown or as JSON."""
