"""Batch norm and sync batch norm: local steps that are dispatched, with collectives between them."""
