"""The patching rule for losses that fail when every label is ignored."""

from normdispatch.models.losses.matching import loss_rule

__all__ = ["loss_rule"]
