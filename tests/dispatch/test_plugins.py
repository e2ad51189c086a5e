import json
import shutil
from pathlib import Path

from support.processes import run_python

PROGRAMS = Path(__file__).with_name("programs")


def install(folder, plugin):
    name = plugin.stem
    shutil.copy(plugin, folder / f"plugin_{name}.py")
    metadata = folder / f"plugin_{name}-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: plugin_{name}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[normdispatch]\n{name} = plugin_{name}\n")


def test_each_broken_plugin_gets_one_warning_and_spoils_nothing_else(tmp_path):
    for plugin in PROGRAMS.glob("plugins/*.py"):
        install(tmp_path, plugin)
    result = run_python(PROGRAMS / "call_with_plugins.py", path=[tmp_path])
    served, warned, reasons = json.loads(result.stdout.splitlines()[-1])
    causes = {
        "import_error": "a_driver_that_is_missing",
        "exits": "no licence",
        "no_hook": "no normdispatch_kernels",
        "twin": "belongs to another plugin",
        "newer": "contract 99",
        "half_done": "expected a normdispatch.Kernel",
    }
    assert served == ["sound"]
    assert len(warned) == len(causes) + 1
    assert "skipped a kernel of the backend 'sound': unknown op 'later_op'" in warned[-1]
    for name, cause in causes.items():
        assert any(repr(name) in message and cause in message for message in warned)
        assert cause in reasons[name]
    assert reasons["off"] == "unavailable: no driver"
    assert reasons["cpu"] == "ranks below sound"


def test_importing_loads_no_plugin_and_patches_nothing():
    run_python(PROGRAMS / "import_changes_nothing.py")


def test_a_missing_paddle_says_what_to_install():
    result = run_python("import sys; sys.modules['paddle'] = None; import normdispatch", check=False)
    assert result.returncode != 0
    assert "pip install paddlepaddle" in result.stderr


def test_a_misspelt_setting_of_a_plugin_is_an_error_on_every_call():
    run_python(PROGRAMS / "misspelt_setting.py", NORMDISPATCH_CPU_ISA="avx3")
