"""LayerNorm, with or without a residual added first."""
