"""The patching rule for attention layers, and the seam in each library behind it."""

from normdispatch.models.attention.matching import attention_rule

__all__ = ["attention_rule"]
