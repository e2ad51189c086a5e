"""Check the edge cases, determinism, and the order of our work and Paddle's."""

import on_sycl

on_sycl.check_edges()
on_sycl.check_the_same_bits_each_time()
on_sycl.check_hidden_and_visible_nans()
on_sycl.check_order_with_paddles_work(0)
on_sycl.check_order_with_paddles_work(1)
on_sycl.check_drawn_calls()
