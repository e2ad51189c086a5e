import re

import pytest

from support.processes import TESTS

PAGES = [
    TESTS.parent / "README.md",
    *(TESTS.parent / "docs" / f"{name}.md" for name in ("api", "batch-norm", "dispatch", "plugins")),
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert examples
    namespace = {}
    for example in examples:
        exec(compile(example, page.name, "exec"), namespace)
