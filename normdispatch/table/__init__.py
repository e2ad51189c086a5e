"""`nd.enable`: our entries in Paddle's own table of kernels. docs/internals/kernel-table.md has the design."""
