"""Each page's Python examples run, in order, as one script."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import run_python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
GENERATED = sorted(ROOT.glob("docs/ascend/*.md"))  # whose examples tests/ascend/on_npu runs


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
@pytest.mark.slow
@pytest.mark.ci
def test_examples_run(page):
    run_python("\n".join(examples(page)))


@pytest.mark.parametrize("page", PAGES + GENERATED, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\(([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_readmes_finding_is_the_one_that_is_printed(tmp_path):
    text = PAGES[0].read_text(encoding="utf-8")
    program, shown = re.search(r"```py\n(.*?)```\s+```console\n.*?\n(.*?)```", text, re.DOTALL).groups()
    (tmp_path / "spread.py").write_text(program, encoding="utf-8")
    command = [sys.executable, "-m", "uncann", "run", sys.executable, "spread.py"]
    assert subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stderr.endswith(shown)


@pytest.mark.slow
@pytest.mark.ci
def test_the_triton_pages_error_is_the_one_that_is_printed(tmp_path):
    text = (ROOT / "docs" / "ascend-triton.md").read_text(encoding="utf-8")
    program, shown = re.search(r"```py\n(.*?)```\s+```console\n.*?\.\.\.\n(.*?)```", text, re.DOTALL).groups()
    (tmp_path / "largest.py").write_text(program, encoding="utf-8")
    command = [sys.executable, "-m", "uncann", "run", sys.executable, "largest.py"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert printed.replace(f"{tmp_path}/", "").endswith(shown)
