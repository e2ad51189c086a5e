"""What an op gets from its function alone: its results' shapes, its host form, its backward and its reference."""
