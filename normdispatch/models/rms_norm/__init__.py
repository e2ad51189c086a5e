"""The patching rule for RMSNorm layers, and the tables of classes behind it."""

from normdispatch.models.rms_norm.matching import rms_norm_rule
from normdispatch.models.rms_norm.registration import register_rms_norm

__all__ = ["register_rms_norm", "rms_norm_rule"]
