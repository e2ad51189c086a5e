"""`normdispatch doctor`: find the faulty kernels in a user's script. `examination` is the place to start."""
