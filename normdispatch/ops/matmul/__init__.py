"""The batched products inside attention. They are an op because devices have got them wrong."""
