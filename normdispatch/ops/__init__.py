"""The ops. Each has a package: public functions, checks, composed form, float64 reference, and cases."""

from normdispatch.ops.rms_norm.functional import add_rms_norm, rms_norm

__all__ = ["add_rms_norm", "rms_norm"]
