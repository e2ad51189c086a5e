"""GroupNorm, and InstanceNorm, which has a group for each channel."""
