"""The substitutions for the `forward` of a norm."""
