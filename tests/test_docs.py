"""Every example in the docs runs, page by page, in an empty folder."""

import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT, with_our_programs

PAGES = [ROOT / "README.md", ROOT / "cluster" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
INTERPRETERS = {"python": [sys.executable, "-c"], "bash": ["bash", "-euc"]}


def script(page, language):
    """Without the `dev.py` commands, which set up the environment that this test runs in."""
    blocks = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return "".join(block for block in blocks if "dev.py" not in block)


EXAMPLES = {
    f"{page.relative_to(ROOT)}-{language}": [*interpreter, code]
    for page in PAGES
    for language, interpreter in INTERPRETERS.items()
    if (code := script(page, language))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_run(tmp_path, name):
    (tmp_path / "cluster").symlink_to(ROOT / "cluster")
    subprocess.run(EXAMPLES[name], cwd=tmp_path, env=with_our_programs(), check=True, timeout=300)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
