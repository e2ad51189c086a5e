from pathlib import Path

import pytest

import normdispatch as nd
from inference.saved_models import save_all
from normdispatch.inference.model import Model
from support.processes import run_python


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    save_all(folder := tmp_path_factory.mktemp("new models"))
    return folder


@pytest.fixture(scope="session")
def saved_in_old_format(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old models")
    run_python(Path(__file__).with_name("saved_models.py"), arguments=[folder], FLAGS_enable_pir_api="0")
    return folder


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NORMDISPATCH_CACHE_DIR", str(tmp_path / "a cache"))
    return tmp_path / "a cache" / "predictors"


@pytest.fixture
def enabled():
    with nd.enable() as done:
        yield done


@pytest.fixture
def trials(monkeypatch):
    """It lists the cure and the inputs of each trial."""
    made, trial = [], Model.trial
    monkeypatch.setattr(Model, "trial", lambda self, cure, runs: made.append((cure, runs)) or trial(self, cure, runs))
    return made
