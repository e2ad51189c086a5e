import json
import textwrap

from support.processes import run_python

KERNEL = """
    import normdispatch as nd
    from support import kernels

    @nd.hookimpl
    def normdispatch_kernels():
        yield nd.Kernel("rms_norm", backend={!r}, devices=["cpu"], dtypes=["float32"], forward=kernels.forward, {})
"""

LATER_OP = """
        yield nd.Kernel("later_op", backend="sound", devices=["cpu"], dtypes=["float32"], forward=kernels.forward)
"""

PLUGINS = {
    "sound": KERNEL.format("sound", "") + LATER_OP,
    "import_error": "import a_driver_that_is_missing",
    "exits": "raise SystemExit('no licence')",
    "no_hook": "",
    "twin": KERNEL.format("cpu", "priority=500"),
    "newer": KERNEL.format("newer", "contract=99"),
    "half_done": KERNEL.format("half_done", "priority=500") + "        yield 'nonsense'",
    "off": """
        import normdispatch as nd

        @nd.hookimpl
        def normdispatch_kernels():
            yield nd.Unavailable("off", "no driver")
    """,
}

SCRIPT = """
    import json, warnings
    import paddle
    import normdispatch as nd

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (1, 2):
            arguments = paddle.ones([rows, 2]), paddle.ones([2])
            nd.rms_norm(*arguments)
    warned = [str(w.message) for w in caught if w.category is nd.DispatchWarning]
    served = [backend for _, backend in nd.stats().calls]
    print(json.dumps([served, warned, dict(nd.explain(nd.rms_norm, *arguments).candidates)]))
"""


def install(folder, name, source):
    (folder / f"plugin_{name}.py").write_text(textwrap.dedent(source))
    metadata = folder / f"plugin_{name}-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: plugin_{name}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[normdispatch]\n{name} = plugin_{name}\n")


def test_each_broken_plugin_gets_one_warning_and_spoils_nothing_else(tmp_path):
    for name, source in PLUGINS.items():
        install(tmp_path, name, source)
    served, warned, reasons = json.loads(run_python(SCRIPT, path=[tmp_path]).stdout.splitlines()[-1])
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
    run_python("""
        import sys
        import paddle

        watched = [paddle.Tensor, paddle.nn.Layer, paddle.nn.functional, paddle.incubate.nn.functional]
        before = [dict(vars(owner)) for owner in watched]
        import normdispatch

        assert [dict(vars(owner)) for owner in watched] == before
        assert "normdispatch_cpu" not in sys.modules
    """)


def test_a_missing_paddle_says_what_to_install():
    result = run_python("import sys; sys.modules['paddle'] = None; import normdispatch", check=False)
    assert result.returncode != 0
    assert "pip install paddlepaddle" in result.stderr


def test_a_misspelt_setting_of_a_plugin_is_an_error_on_every_call():
    run_python(
        """
        import paddle, pytest
        import normdispatch as nd

        for _ in range(2):
            with pytest.raises(nd.SettingError, match="NORMDISPATCH_CPU_ISA.*baseline"):
                nd.rms_norm(paddle.ones([2]))
        """,
        NORMDISPATCH_CPU_ISA="avx3",
    )
