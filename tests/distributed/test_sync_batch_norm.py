"""Real gloo ranks on loopback. run_ranks gives each job a deadline."""

import json
from pathlib import Path

import pytest

from support.devices import device_environment
from support.ranks import run_ranks

PROGRAM = Path(__file__).with_name("programs") / "sync_batch_norm.py"


@pytest.mark.parametrize(
    "batches", [[(3, 3), (1, 5), (0, 4)], [(2, 2, 2), (5, 1, 3), (4, 0, 1), (0, 0, 2)]], ids=["2", "3"]
)
def test_ranks_match_one_process_on_the_whole_batch(batches):
    run_ranks(PROGRAM, len(batches[0]), arguments=["whole_batch", json.dumps(batches)])


def test_the_reported_uneven_and_empty_batches():
    """https://github.com/pytorch/pytorch/pull/36382 and https://github.com/pytorch/pytorch/issues/36530"""
    run_ranks(PROGRAM, 2, arguments=["uneven_and_empty_batches"])


def test_subgroups_and_a_rank_whose_kernels_fail():
    run_ranks(PROGRAM, 3, arguments=["subgroups_and_failing_kernels"])


def test_one_collective_of_one_size_each_way_and_none_in_eval():
    run_ranks(PROGRAM, 2, arguments=["collectives_per_step"])


@pytest.mark.parametrize("wrapper", ["data_parallel", "fleet"])
def test_a_converted_model_trains_as_one_process_does(wrapper):
    run_ranks(PROGRAM, 2, arguments=["converted_model", wrapper])


def test_the_second_order_matches_one_process():
    run_ranks(PROGRAM, 2, arguments=["second_order"])


def test_ranks_that_are_out_of_step_all_raise_and_keep_their_statistics():
    run_ranks(PROGRAM, 2, arguments=["out_of_step"])


def test_new_layers_in_another_order_are_noticed_and_a_further_model_on_one_rank_is_not_an_error():
    run_ranks(PROGRAM, 2, arguments=["new_layers_in_another_order"])


def test_parallel_branches_keep_one_order_on_empty_and_frozen_ranks():
    run_ranks(PROGRAM, 2, arguments=["parallel_branches"])


def test_a_skipped_backward_under_data_parallel_is_an_error_on_both_ranks():
    run_ranks(PROGRAM, 2, arguments=["skipped_backward"])


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_when_a_rank_dies_the_others_raise_and_keep_their_statistics(phase):
    results = run_ranks(PROGRAM, 3, arguments=["dying_rank", phase], check=False)
    assert [result.returncode for result in results] == [0, 0, 9], [result.stderr for result in results]


def test_ranks_on_a_plug_in_device_with_no_kernels():
    run_ranks(PROGRAM, 2, arguments=["plug_in_device"], **device_environment("sycl", opaque=True))
