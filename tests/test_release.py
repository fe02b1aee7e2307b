"""Programs that were written against the first release still work. `data/release-1` holds what it promised.

Its files are opened by the tests of what reads them: `test_tensor`, `test_key`, `test_obfuscating` and `test_packed`.
The pages that need the npu device are in `ascend/on_npu/test_release.py`.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from tests import public, release
from tests.cli.conftest import run  # noqa: F401
from tests.models.obfuscated import save_plain
from tests.obfuscation.stores import store  # noqa: F401
from tests.support import run_python
from uncann.cli.commands import app

# ruff: noqa: F811

pytestmark = pytest.mark.slow

HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IN_PROCESS = ("uncann eval", "uncann quantize", "uncann key new", "uncann obfuscate", "uncann restore")
ON_THEIR_OWN = ("adding-an-operator", "distributed")  # one registers an operator, and one needs two ranks
PAGES = [page for page in release.PAGES if not page.startswith("ascend") and page not in ON_THEIR_OWN]
ON_NPU = "import torch, torch_npu\ndef test_it(): assert torch.ones(3).npu().sum() == 3\ntest_it()"


def commands(page):
    return "".join(release.blocks(page, "sh")).splitlines()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_plain(tmp_path_factory.mktemp("models") / "plain", intermediate_size=96, num_hidden_layers=1)


@pytest.fixture
def desk(plain, tmp_path, monkeypatch):
    """The working directory, with all that the commands name. A folder comes before a model of the hub."""
    monkeypatch.chdir(tmp_path)
    for name in (HUB_MODEL, "MODEL", "plain"):
        shutil.copytree(plain, name)
    shutil.copytree(release.RELEASE / "examples", "examples")
    for name in ("train.py", "test_train.py"):
        Path(name).write_text(ON_NPU)
    return tmp_path


def shell(lines, home):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    command, environment = ["bash", "-ec", "\n".join(lines)], os.environ | {"HOME": str(home), "PATH": path}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.ci
def test_its_names_signatures_and_flags_hold():
    assert public.compare(release.lines_of("public.txt"), public.surface())[0] == []


@pytest.mark.ci
def test_its_make_targets_exist():
    for target in release.recorded("make targets"):
        command = ["make", "--dry-run", target, "MAKE=true"]  # even a dry run would start an inner make
        done = subprocess.run(command, cwd=public.ROOT, capture_output=True, text=True)
        assert done.returncode == 0 and f"Nothing to be done for '{target}'" not in done.stdout, done.stderr


@pytest.mark.ci
def test_each_of_its_command_lines_is_understood():
    """Also those that take too long to run, or need a GPU or other users."""
    lines = [shlex.split(line, comments=True) for page in release.PAGES for line in commands(page)]
    calls = [words[words.index("uncann") + 1 :] for words in lines if "uncann" in words]
    assert len(calls) == 22
    for words in calls:
        command, words = typer.main.get_command(app), words[: words.index("&&")] if "&&" in words else words
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("uncann", words)


@pytest.mark.ci
@pytest.mark.parametrize("page", [page for page in PAGES if release.python_of(page)])
def test_its_manuals_examples_run(page, desk, run, monkeypatch):
    for line in commands(page):
        if line.startswith(IN_PROCESS):
            status, _, errors = run(*shlex.split(line, comments=True)[1:])
            assert status == 0, errors
    release.run_page(page, desk, monkeypatch)


@pytest.mark.ci
def test_its_new_operator_runs():
    run_python(release.python_of("adding-an-operator"))


@pytest.mark.ci
def test_its_cpp_example_builds_and_runs(desk):
    assert len(shell(commands("aclnn"), desk).splitlines()) >= 4  # one for each result


def lost_keys(name, output):
    return set(release.recorded("json keys")[name]) - release.json_keys(json.loads(output))


@pytest.mark.ci
def test_its_json_keys_remain(desk, run, monkeypatch):
    from uncann.bench import check

    monkeypatch.setattr(check, "checks", lambda first=check.checks()[:1]: first)  # noqa: B008
    for name, line in (release.JSON_COMMANDS | {"check": "check --device cpu"}).items():
        assert not lost_keys(name, run(*line.split(), "--json")[1]), name


def test_the_json_keys_of_its_benchmark_remain(run):
    cases = ("--only", "e4m3 1x4096", "--only", "aclnnAddRmsNormDynamicMxQuant")
    assert not lost_keys("bench", run("bench", *cases, "--rounds", 1, "--json")[1])


@pytest.mark.parametrize("page", ["ascend", "ascend-distributed", "checkpoints"])
def test_its_commands_that_start_processes_run(page, desk):
    shell([line for line in commands(page) if line.startswith(("uncann run", "torchrun"))], desk)


def test_its_other_programs_run(desk):
    Path("sharded.py").write_text(release.python_of("distributed"))
    ranks = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    with_mhc = [line.replace("mx_quant.cpp", "mhc.cpp") for line in commands("aclnn")]
    shell([f"{ranks} sharded.py", "python examples/train_mhc.py --steps 2", *with_mhc], desk)
