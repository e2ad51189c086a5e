"""A plugin without a hook."""
