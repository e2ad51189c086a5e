import re
import runpy

import paddle
import pytest

from support.processes import TESTS

ROOT = TESTS.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("plugins/*/README.md")])


def readers_own():
    """What the examples leave to the reader."""

    class MyNorm(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.weight, self.eps = self.create_parameter([4]), 1e-6

        def forward(self, x):
            return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight

    return {"MyNorm": MyNorm, "model": paddle.nn.Sequential(MyNorm())}


def examples_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def page_id(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", list(filter(examples_of, PAGES)), ids=page_id)
def test_the_examples_run(page):
    namespace = readers_own() if page.name == "patching.md" else {}
    for example in examples_of(page):
        exec(compile(example, page.name, "exec"), namespace)


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


@pytest.mark.skipif(paddle.__version__ < "3.3", reason="the manual is written with the newest Paddle")
def test_the_generated_parts_are_current():
    pages = runpy.run_path(str(ROOT / "tools/update_docs.py"))["current_pages"]()
    assert [page_id(page) for page, text in pages.items() if page.read_text() != text] == [], "run make docs-update"
