"""The ops. Each has a folder, with the op itself, its float64 reference, and its cases."""
