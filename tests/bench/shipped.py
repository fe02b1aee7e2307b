"""Finds the kernels that the package ships, and those that a test reaches. A name is like `mx.cpu.norm.norm_rows`."""

import ast
import gc
import importlib
from pathlib import Path

import uncann

PACKAGE = Path(uncann.__file__).parent
GATHER = "obfuscation.service.tiles.gather"


def _modules_with(word):
    """Each module whose source has this word, and that source."""
    for path in sorted(PACKAGE.rglob("*.py")):
        if word in (source := path.read_text(encoding="utf-8")):
            parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
            yield importlib.import_module(".".join(parts).removesuffix(".__init__")), source


def _cpu_name(kernel):
    return kernel._name.removeprefix("uncann.")


def triton_name(kernel):
    return f"{kernel.fn.__module__}.{kernel.fn.__name__}".removeprefix("uncann.")


def cpu_kernels():
    """Every `Kernel`, however it was made and wherever it is kept."""
    from uncann.runtime.cpu.kernel import Kernel

    assert list(_modules_with("runtime.cpu.kernel import"))
    return {_cpu_name(item) for item in gc.get_objects() if type(item) is Kernel and item._name.startswith("uncann.")}


def triton_kernels():
    """The Triton functions that plain Python names, which it does to launch them. The others are their helpers."""
    from triton.runtime import KernelInterface

    found = set()
    for module, source in _modules_with("import triton"):
        jitted = {name: value for name, value in vars(module).items() if isinstance(value, KernelInterface)}
        for statement in ast.parse(source).body:
            if getattr(statement, "name", None) not in jitted:
                names = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
                found |= {triton_name(jitted[name]) for name in names & jitted.keys()}
    # A module may name one of Triton's own. The kernels in `conversions` are themselves a check, and serve no operator.
    return {name for name in found if not name.startswith(("triton.", "runtime.gpu.conversions."))}


def record(backend, monkeypatch):
    """A set, which gains the name of each kernel of this backend that is used from now on."""
    reached = set()

    def before(owner, name, note):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: (note(args[0]), function(*args, **kwargs))[1])

    if backend == "triton":
        from triton.runtime import KernelInterface

        before(KernelInterface, "__getitem__", lambda kernel: reached.add(triton_name(kernel)))
        return reached

    from uncann.ascend.operators.attention.cpu import flash
    from uncann.obfuscation.service import tiles
    from uncann.runtime.cpu.kernel import Kernel
    from uncann.runtime.operator import Operator

    before(Kernel, "prepare", lambda kernel: reached.add(_cpu_name(kernel)))
    before(tiles, "prepare", lambda _: reached.add(GATHER))
    # What an earlier test prepared would run unseen.
    before(Operator, "_run", lambda operator: operator._calls.clear())
    flash._prepared.cache_clear()
    return reached
