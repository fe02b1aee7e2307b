"""uncann as a user gets it: installed into a new environment, and run from outside the checkout.

Each environment is tried bare, and then with the extras. They share pip's cache and the kernels'.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import venv
import zipfile
from pathlib import Path

import pytest
import torch

import uncann

pytestmark = pytest.mark.package

ROOT = Path(__file__).parents[1]
ASCEND_PROGRAM = """
import torch, torch_npu
from importlib.metadata import version
y, _ = torch_npu.npu_rms_norm(torch.full((1, 64), 3.0, device="npu"), torch.ones(64, device="npu"), 0.0)
print(y.device, round(y.sum().item()), version("torch_npu"))
"""
WHICH_PATH = "from uncann.ascend.device import native; print('fast' if native.library else 'slow')"


def finished(*command, folder, status=0, **variables):
    hidden = ("PYTHONPATH", "VIRTUAL_ENV", "PYTHONDONTWRITEBYTECODE", "TRITON_INTERPRET", "UNCANN_NATIVE", "CXX", "CC")
    environment = {name: value for name, value in os.environ.items() if name not in hidden} | variables
    done = subprocess.run(list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def call(*command, folder, status=0):
    done = finished(*command, folder=folder, status=status)
    return done.stderr if status else done.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The wheel and the sdist that it was built from."""
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--outdir", folder, ROOT, folder=folder)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return wheel, sdist


def test_the_wheel_has_every_file_and_the_sdist_no_hidden_one(built):
    """Also the files that are not Python: C and C++ sources, headers, tables, the prose and a script."""
    listed = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", folder=ROOT / "src")
    with zipfile.ZipFile(built[0]) as wheel:
        packed = {name: wheel.read(name) for name in wheel.namelist() if name.startswith("uncann/")}
    assert sorted(packed) == sorted(listed.split("\0")[:-1])
    assert [name for name, data in packed.items() if data != (ROOT / "src" / name).read_bytes()] == []
    with tarfile.open(built[1]) as sdist:
        assert not [name for name in sdist.getnames() if "/." in name and not name.endswith("/.gitignore")]


@pytest.fixture(scope="module")
def sources(built):
    """git installs the last commit, not the working tree."""
    wheel, sdist = built
    repository = "git+" + ROOT.as_uri().replace("://", "://localhost")  # older versions of pip insist on a host
    return {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git": repository}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from tests.models.tiny import byte_tokenizer, tiny_model

    folder = tmp_path_factory.mktemp("model")
    tiny_model().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def home():
    """Removed at once, whereas pytest would keep gigabytes for three runs."""
    with tempfile.TemporaryDirectory(prefix="uncann é ") as folder:
        venv.create(Path(folder, "env"), with_pip=True)
        yield Path(folder).resolve()


def run_strictly(home, *, with_compiler):
    """The cache starts empty, so the installed sources are compiled. Without a compiler, PATH has nothing."""
    variables = {"UNCANN_CACHE_DIR": tempfile.mkdtemp(dir=home)} | ({} if with_compiler else {"PATH": str(home)})

    def run(*args, status=0):
        return finished(home / "env/bin/uncann", "run", "--strict", *args, folder=home, status=status, **variables)

    done = run("python", "-c", ASCEND_PROGRAM + WHICH_PATH)
    assert done.stdout.startswith("npu:0 64 2.") and done.stdout.split()[-1] == ("fast" if with_compiler else "slow")
    assert done.stderr == "" if with_compiler else "there is no C++ compiler" in done.stderr
    refused = run("--report", "report.json", "python", shutil.copy(ROOT / "examples/spread.py", home), status=1)
    (finding,) = json.loads((home / "report.json").read_bytes())["findings"]
    assert (finding["kind"], finding["line"]) == ("refused", 4) and f"rule {finding['rule']}," in refused.stderr
    assert "950PR" in run("npu-smi", "info").stdout


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_an_installation_works_without_the_extras_and_with_them(source, sources, model, home):
    def install(extras):
        pip = [home / "env/bin/python", "-m", "pip", "install", "--quiet", "--no-compile"]
        call(*pip, f"torch=={torch.__version__.partition('+')[0]}", f"uncann{extras} @ {sources[source]}", folder=home)

    def command(*args, status=0):
        return call(home / "env/bin/uncann", *args, folder=home, status=status)

    def use_the_core():
        assert command("--version") == f"uncann {uncann.__version__}\n"
        report = json.loads(command("check", "--device", "cpu", "--json"))
        assert report["passed"] and report["checks"] and Path(report["system"]["installation"]).is_relative_to(home)
        assert command("run", "python", "-c", ASCEND_PROGRAM).startswith("npu:0 64 2.")
        command("sdk", "cann")
        example = ROOT / "examples/aclnn/mx_quant.cpp"
        call("g++", "-std=c++17", example, "-Icann/include", "-Lcann/lib64", "-lascendcl", "-lopapi", folder=home)
        call(home / "a.out", folder=home)
        return report["system"]["packages"]

    install("")
    assert use_the_core()["transformers"] is None
    run_strictly(home, with_compiler=True)
    run_strictly(home, with_compiler=False)
    for extra, args in [
        ("models", ["eval", model]),
        ("models", ["quantize", model, "out"]),
        ("models", ["obfuscate", model, "out", "--model-key", "1"]),
        ("models", ["restore", model, "out"]),
        ("plot", ["bench", "--plot", "chart.png"]),
    ]:
        (line,) = command(*args, status=2).splitlines()
        assert f"pip install '.[{extra}]'" in line

    install("[models,plot,gpu]")
    assert use_the_core()["triton"]
    scores = json.loads(command("eval", model, "--max-tokens", 256, "--json"))
    assert 0 < scores["e4m3"]["kl_divergence"] < scores["e2m1"]["kl_divergence"]
