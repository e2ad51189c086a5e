"""`nd.enable`: our entries in Paddle's own table of kernels. docs/architecture.md has the design."""
