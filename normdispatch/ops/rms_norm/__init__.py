"""RMSNorm, with or without a residual added first."""
