import pytest

from models.zoo import ZOO
from support.doctor import PROGRAMS, SOUND, UNSTRIDED, black_list, diagnose

pytestmark = pytest.mark.large


def test_a_sound_device_gets_no_advice_for_any_model():
    found = diagnose(SOUND, PROGRAMS / "whole_zoo.py", *ZOO, **UNSTRIDED)
    assert (found["faults"], found["advice"]) == ([], None)


def test_save_pretrained_touches_nothing(tmp_path):
    script, folder = tmp_path / "save.py", tmp_path / "saved"
    script.write_text(
        "from models import zoo\nmodel = zoo.build('BERT')\nmodel(zoo.token_ids(zoo.TINY))\n"
        f"model.save_pretrained({str(folder)!r})"
    )
    assert diagnose(SOUND, script, **UNSTRIDED)["faults"] == []
    assert not folder.exists()


def test_a_faulty_one_does():
    faults = SOUND.replace("tanh_grad:never=none", "tanh_grad:always=off10")
    assert black_list(diagnose(faults, PROGRAMS / "whole_zoo.py", "BERT", "Bloom", **UNSTRIDED)) == "tanh,tanh_grad"
