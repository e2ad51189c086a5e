from pathlib import Path

from support.ranks import run_ranks

PROGRAMS = Path(__file__).with_name("programs")


def test_data_parallel_averages_our_gradients_and_a_rank_without_labels_keeps_up():
    run_ranks(PROGRAMS / "data_parallel.py", count=2)
