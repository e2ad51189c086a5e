import textwrap

import pytest


@pytest.fixture
def script(tmp_path):
    def write(source):
        path = tmp_path / "my script.py"
        path.write_text(textwrap.dedent(source))
        return path

    return write
