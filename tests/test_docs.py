"""The manual is true: its examples run, it shows what commands print, and its generated pages are current.

A `python` block runs with the others of its page, in order, as one script. A `py` block with a title is a file of that
name, for the commands of the page's `console` blocks. In their output, `...` stands for any text.
"""

import contextlib
import doctest
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests import manual
from tests.support import run_python
from uncann.cli import main

ROOT = Path(__file__).parents[1]
DOCS, README = ROOT / "docs", ROOT / "README.md"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.glob("*.md"))]
VENDOR_PAGES = sorted(DOCS.glob("ascend/*.md"))
RUN_ON_NPU = [*VENDOR_PAGES, DOCS / "ascend-graphs.md"]  # tests/ascend/on_npu runs their examples
IN_CI = [pytest.mark.slow, pytest.mark.ci]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def files(page):
    return dict(blocks(page, 'py title="(.*?)"'))


def name(page):
    return page.name


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python") and p not in RUN_ON_NPU], ids=name)
@pytest.mark.slow
@pytest.mark.ci
def test_examples_run(page):
    run_python("\n".join(blocks(page, "python")))


@pytest.mark.parametrize(
    "page",
    [README, *(pytest.param(DOCS / page, marks=IN_CI) for page in ("start-ascend.md", "ascend-triton.md"))],
    ids=name,
)
def test_commands_print_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")  # for the order that a terminal shows
    for file, program in files(page).items():
        (tmp_path / file).write_text(program, encoding="utf-8")
    assert blocks(page, "console")
    for session in blocks(page, "console"):
        line, _, shown = session.partition("\n")
        words = [sys.executable if word == "python" else word for word in shlex.split(line.removeprefix("$ "))]
        both = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        printed = subprocess.run([sys.executable, "-m", *words], cwd=tmp_path, text=True, **both).stdout
        printed = printed.replace(f"{tmp_path}/", "").lstrip()
        assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed


@pytest.mark.parametrize("model", [pytest.param("tiny", marks=IN_CI), pytest.param("real", marks=pytest.mark.hub)])
def test_the_path_to_a_quantised_model_works(model, tmp_path, capsys):
    from tests.models.tiny import byte_tokenizer, tiny_model

    page = DOCS / "start-quantize.md"
    with contextlib.chdir(tmp_path):
        if model == "tiny":  # a folder goes before the hub's model of the same name
            for part in (tiny_model(intermediate_size=64, num_hidden_layers=1), byte_tokenizer()):
                part.save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        for line in "".join(blocks(page, "sh")).splitlines():
            assert main(shlex.split(line)[1:]) == 0, line
        Path("ask.py").write_text(files(page)["ask.py"], encoding="utf-8")
        capsys.readouterr()
        runpy.run_path("ask.py")
    assert ("Paris" if model == "real" else "F r a n c e") in capsys.readouterr().out


def test_the_demo_runs_the_readmes_program():
    assert files(README)["spread.py"] == (ROOT / "examples" / "spread.py").read_text(encoding="utf-8")


@pytest.mark.parametrize("file", manual.PAGES)
def test_the_reference_is_current(file):
    """If it is not, run `make manual`."""
    assert (DOCS / file).read_text(encoding="utf-8") == manual.PAGES[file]()


def test_the_site_lists_every_page():
    """`make docs` checks the links and anchors, but would pass over a page that nothing leads to."""
    navigation = tomllib.loads((ROOT / "zensical.toml").read_text(encoding="utf-8"))["project"]["nav"]
    listed = re.findall(r"'([^']+\.md)'", str(navigation))
    assert sorted(listed) == sorted(page.relative_to(ROOT).as_posix() for page in PAGES + VENDOR_PAGES)
