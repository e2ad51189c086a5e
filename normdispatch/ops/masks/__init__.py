"""mask_add and masked_softmax, which share the meaning of their masks."""
