import importlib
import itertools
import os
import pkgutil
import shutil
import sys
from pathlib import Path

import pytest
import torch

import uncann
from tests.support import run_python
from uncann.runtime.cpu import cache, entry, sources
from uncann.runtime.cpu.fingerprint import fingerprint
from uncann.runtime.cpu.kernel import Kernel

FILES = {
    "kernels.py": """
from numba.extending import intrinsic
from uncann.runtime.cpu.kernel import Kernel
import mine.far.settings
from .helpers import Pair, overloaded, step
from .numbers import OFFSET

@intrinsic
def late(typing, x):
    def emit(context, builder, signature, args):
        from .unloaded import NUMBER
        return args[0].type(NUMBER)
    return x(x), emit

def make(factor, default=1):
    def body(start, stop, y):
        y[0] = factor * step(start) + OFFSET + mine.far.settings.BIAS + overloaded(start) + Pair(3, 4).a + late(stop)
    return Kernel(body)

kernel = make(2)
""",
    "helpers.py": """
import collections
from uncann.runtime.cpu.inlining import inline
from . import overloads
from .stubs import overloaded
Pair = collections.namedtuple("Pair", "a b")

@inline
def step(x, by=1):
    return x + by
""",
    "stubs.py": "def overloaded(x): ...",
    "overloads.py": """
from numba.extending import overload
from uncann.runtime.cpu.inlining import INLINED
from .stubs import overloaded

@overload(overloaded, jit_options=INLINED)
def _overloaded(x):
    return lambda x: x + 100
""",
    "numbers.py": "import os\nOFFSET = 10 + int(os.environ.get('MY_OFFSET', 0))",
    "far/settings.py": "BIAS = 1000",
    "unloaded.py": "NUMBER = 20000",
    "unrelated.py": "NUMBER = 1",
}
FIRST = 2 * 1 + 10 + 1000 + 100 + 3 + 20000


class Project:
    """A user's package with a kernel. Forgetting its modules stands for starting another process."""

    def __init__(self, folder):
        self.folder, self.compilations = folder, 0
        for name, text in FILES.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        (self.folder / name).write_text(text.replace(old, new))

    def forget(self):
        for modules in (sys.modules, sources._read):
            for name in [name for name in modules if name.partition(".")[0] == "mine"]:
                del modules[name]

    def start(self):
        self.forget()
        importlib.invalidate_caches()
        return importlib.import_module("mine.kernels")


def result(kernel):
    kernel.prepare(1, y := torch.zeros(1, dtype=torch.int32))(y)
    return int(y)


@pytest.fixture
def project(tmp_path, monkeypatch):
    project, lower = Project(tmp_path / "mine"), entry.lower

    def counting(*args):
        project.compilations += 1
        return lower(*args)

    monkeypatch.setenv("UNCANN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(entry, "lower", counting)
    yield project
    project.forget()


def test_every_edit_that_matters_is_run_and_no_other_compiles(project, monkeypatch):
    expected = FIRST
    assert [result(project.start().kernel) for _ in range(2)] == [expected] * 2
    project.edit("unrelated.py", "1", "2")
    assert (result(project.start().kernel), project.compilations) == (expected, 1)
    for name, old, new, change in [
        ("kernels.py", "+ OFFSET", "- -1 * OFFSET + 1", 1),
        ("helpers.py", "by=1", "by=2", 2),
        ("helpers.py", '"a b"', '"b a"', 1),
        ("numbers.py", "10", "11", 1),
        ("far/settings.py", "1000", "1001", 1),
        ("overloads.py", "100", "101", 1),
        ("unloaded.py", "20000", "20001", 1),
    ]:
        project.edit(name, old, new)
        expected += change
        assert result(project.start().kernel) == expected, name
    monkeypatch.setenv("MY_OFFSET", "5")
    assert result(project.start().kernel) == expected + 5


def test_kernels_of_one_name_keep_their_own_code(project):
    module = project.start()
    assert [result(module.make(factor)) - FIRST for factor in (2, 3, 2)] == [0, 1, 0]
    assert project.compilations == 2


@pytest.mark.parametrize("edit", [("helpers.py", "x + by", "x + by + 1"), ("overloads.py", "100", "102")])
def test_an_edit_after_the_import_leaves_no_old_code_under_the_new_key(project, edit):
    importlib.import_module("mine.helpers")
    project.edit(*edit)
    assert result(importlib.import_module("mine.kernels").kernel) == FIRST
    assert result(project.start().kernel) == FIRST + 2


def test_a_global_that_changes_after_numba_froze_it_is_not_stored(project):
    project.edit("helpers.py", "x + by", "x + by + SHIFT\nSHIFT = 0")
    module = project.start()
    assert result(module.kernel) == FIRST
    sys.modules["mine.helpers"].SHIFT = 1
    result(module.make(3))  # with the helper as it was compiled before
    module = project.start()
    sys.modules["mine.helpers"].SHIFT = 1
    assert result(module.make(3)) == FIRST + 4


def test_a_kernel_without_a_file(project):
    def typed_in(number):
        exec(f"def body(start, stop, y): y[0] = {number}", scope := {"__name__": "notebook"})
        return Kernel(scope["body"])

    assert [result(typed_in(number)) for number in (1, 2, 1)] == [1, 2, 1]
    assert project.compilations == 2


def shipped_keys(backwards=False):
    folders = [path.relative_to(Path(uncann.__file__).parents[1]) for path in Path(uncann.__path__[0]).rglob("cpu")]
    packages = [importlib.import_module(".".join(folder.parts)) for folder in folders]
    names = [found.name for p in packages for found in pkgutil.iter_modules(p.__path__, f"{p.__name__}.")]
    values = itertools.chain(*(vars(importlib.import_module(n)).values() for n in sorted(names, reverse=backwards)))
    return {value._name: fingerprint(value.body, ()) for value in values if isinstance(value, Kernel)}


def keys_elsewhere(**environment):
    code = "from tests.runtime.cpu.test_cache import *\nfor pair in shipped_keys(True).items(): print(*pair)"
    return dict(map(str.split, run_python(code, **environment).splitlines()))


@pytest.mark.slow
@pytest.mark.ci
def test_an_edit_to_the_package_changes_the_keys_of_the_kernels_that_import_it(tmp_path):
    """From another process and folder, in another order of imports: the other keys must not depend on those."""
    keys = shipped_keys()
    assert len(keys) > 30 and all(keys.values())
    ignored = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(uncann.__path__[0], tmp_path / "uncann", ignore=ignored)
    with (package / "mx" / "cpu" / "row_sum.py").open("a") as helper:
        helper.write("# edited\n")
    edited = keys_elsewhere(PYTHONPATH=os.pathsep.join([str(tmp_path), str(Path(__file__).parents[3])]))
    changed = {name for name in keys if edited[name] != keys[name]}
    assert {"uncann.mx.cpu.norm.norm_rows", "uncann.mhc.cpu.step._step"} <= changed
    assert not [name for name in changed if ".ascend." in name or ".dequantize." in name]


@pytest.mark.parametrize("damage", [lambda entry: b"", lambda entry: entry[:-1], lambda entry: entry[:-1] + b"!"])
def test_a_damaged_entry_is_rebuilt(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("UNCANN_CACHE_DIR", str(tmp_path))
    cache.cached("kernel", "key", lambda: b"first")
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.cached("kernel", "key", lambda: b"second") == b"second"
    assert cache.cached("kernel", "key", lambda: b"third") == b"second"


def test_a_cache_that_cannot_be_written_warns(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("UNCANN_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.warns(UserWarning, match="UNCANN_CACHE_DIR"):
        assert cache.cached("kernel", "key", lambda: b"code") == b"code"
