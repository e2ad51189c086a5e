import pytest

from models.zoo import ZOO
from support.doctor import PROGRAMS, SOUND, black_list, diagnose


def test_a_sound_device_gets_no_advice_for_any_model():
    found = diagnose(SOUND, PROGRAMS / "whole_zoo.py", *ZOO)
    assert (found["faults"], found["advice"]) == ([], None)


@pytest.mark.large
def test_a_faulty_one_does():
    faults = SOUND.replace("tanh_grad:never=none", "tanh_grad:always=off10")
    assert black_list(diagnose(faults, PROGRAMS / "whole_zoo.py", "BERT", "Bloom")) == "tanh_grad"
