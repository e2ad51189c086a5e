"""A verdict is remembered on disk, and a bad cache only costs a check."""

import json
import os

import paddle
import pytest

from inference.predicting import check, config_of, our_warnings, with_the_faults
from normdispatch.verify.notices import forget_warnings

pytestmark = [pytest.mark.usefixtures("enabled"), with_the_faults]


@pytest.fixture
def start(saved, trials):
    """It returns the number of trials that a start needs, and its warnings."""

    def start(name="pool", change=lambda config: None):
        trials.clear(), forget_warnings()
        change(config := config_of(saved / name))
        with our_warnings() as said:
            check(name, paddle.inference.create_predictor(config))
        return len(trials), said

    return start


@pytest.mark.parametrize("name", ["pool", "tanh", "upsample", "sound"])
def test_a_later_start_makes_no_trial_and_says_the_same(start, name):
    count, said = start(name)
    assert count > 0
    assert start(name) == (0, said)


def test_another_config_flag_or_model_is_checked_anew(start, monkeypatch):
    start("sound")
    assert start("sound", lambda config: config.delete_pass("conv2d_bias_fuse_pass"))[0] > 0
    assert start("deep")[0] > 0
    monkeypatch.setenv("ONEDNN_DEFAULT_FPMATH_MODE", "strict")
    assert start("sound")[0] > 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda stored: "",
        lambda stored: "[" * 50_000,
        lambda stored: json.dumps([stored]),
        lambda stored: json.dumps(stored | {"format": 2, "cure": [], "fault": ""}),
        lambda stored: json.dumps(stored | {"key": "another", "cure": [], "fault": ""}),
        lambda stored: json.dumps(stored | {"cure": []}),
        lambda stored: json.dumps(stored | {"cure": [["pass", "'); import os #"]]}),
        lambda stored: json.dumps(stored | {"cure": [7]}),
    ],
)
def test_a_damaged_file_is_replaced(start, cache, damage):
    start("tanh")
    (file,) = cache.iterdir()
    stored = json.loads(file.read_text())
    file.write_text(damage(stored))
    assert start("tanh")[0] > 0
    assert json.loads(file.read_text()) == stored


def test_a_cache_that_cannot_be_written_is_harmless(start, cache):
    cache.parent.write_text("a file is in the folder's place")
    assert start()[0] == start()[0] > 0


def test_another_users_file_is_not_trusted(start, cache, monkeypatch):
    start()
    (file,) = cache.iterdir()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"cure": [], "fault": ""}))
    os.chown(file, 4242, -1) if os.geteuid() == 0 else monkeypatch.setattr(os, "geteuid", lambda: 4242)
    assert start()[0] > 0
