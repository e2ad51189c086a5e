"""Tests that end in every way, for test_own_process.py."""

import atexit
import os

import pytest

from support.own_process import own_process

pytestmark = own_process(lambda _: {"GREETING": "hello"}, "--noconftest", "-o", "filterwarnings=")


@pytest.fixture
def fails_afterwards():
    yield
    raise KeyError("in the teardown")


def test_fails():
    assert os.environ["GREETING"] == "goodbye"


def test_skips():
    pytest.skip()


def test_crashes():
    os.write(2, b"last words")
    os._exit(3)


def test_passes():
    assert os.environ["GREETING"] == "hello"


def test_teardown(fails_afterwards):
    pass


def test_exit():
    atexit.register(os._exit, 4)
