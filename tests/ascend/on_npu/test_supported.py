"""`uncann supported`: the check of a project, and the list of what is absent."""

import json
import logging
import os
import re
import sys
from pathlib import Path

import pytest
import torch
import torch_npu

from uncann.ascend.bindings.torch import register
from uncann.ascend.support import coverage, files, presence
from uncann.cli import main

ROOT = Path(__file__).parents[3]
ABSENT = "import torch_npu\ntorch_npu.npu_absent()\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """In an empty folder. Returns the status, the output and the errors."""
    monkeypatch.chdir(tmp_path)
    yield lambda *args: (main(["supported", *args]), *capsys.readouterr())
    logging.disable(logging.NOTSET)


@pytest.fixture
def scan(run):
    def scan(source):
        put({"a.py": f"import torch, torch_npu, torchair\n{source}"})
        status, output, errors = run("a.py", "--json")
        found = json.loads(output)
        assert (status, errors) == (bool(found["missing"]), "")
        return found

    return scan


def put(contents):
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def places(output):
    [entry] = [entry for entry in json.loads(output)["names"] if entry["name"] == "torch_npu.npu_absent"]
    return [tuple(value for key, value in site.items() if key != "probe") for site in entry["sites"]]


def test_the_manuals_example(run):
    put({"model.py": "import torch_npu\n\n\n\ntorch_npu.npu_rms_norm(x, w)\n\n\n\ntorch_npu.npu_nms_v4(x)\n"})
    manual = (ROOT / "docs" / "ascend.md").read_text(encoding="utf-8")
    assert run("model.py") == (1, re.search(r"\$ uncann supported model.py\n(.*?)```", manual, re.DOTALL)[1], "")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("torch.ops.npu.npu_swiglu.default(x).absent", {"torch_npu.npu_swiglu": "present"}),
        ("torch.ops.npu.npu_swiglu.absent", {"torch_npu.npu_swiglu.absent": "missing"}),
        ("torch.ops.npu.npu_absent.default", {"torch_npu.npu_absent": "missing"}),
        ("torch.ops.npu.hifloat8", {"torch_npu.hifloat8": "missing"}),
        ("torch_npu.__version__.absent", {"torch_npu.__version__": "present"}),
        ("torch_npu.npu.Stream().absent", {"torch.npu.Stream": "present"}),
        ("torch_npu.Format.ABSENT", {"torch_npu.Format.ABSENT": "missing"}),
        ("from torch_npu.npu.mstx import annotate", {"torch.npu.mstx.annotate": "present"}),
        ("from torch_npu.absent.inner import x", {"torch_npu.absent": "missing"}),
        ("torch.ops._C_ascend.npu_hc_post", {"torch.ops._C_ascend.npu_hc_post": "present"}),
        ("import acl.rt as rt; rt.absent", {"acl.rt": "present", "acl.rt.absent": "missing"}),
        ("torch.npu.NPUPluggableAllocator", {"torch.npu.NPUPluggableAllocator": "missing"}),
        ("torch_npu.profiler.dynamic_profile.step()", {"torch_npu.profiler.dynamic_profile.step": "missing"}),
        ("torchair.ge.custom_op", {"torchair.ge.custom_op": "missing"}),
        ("f = getattr(torch_npu, 'absent', None); f(); f.out()", {"torch_npu.absent": "probed"}),
        ("if hasattr(torch_npu, 'absent'): torch_npu.absent.out()", {"torch_npu.absent": "probed"}),
        ("hasattr(torch_npu, 'absent'); torch_npu.absent", {"torch_npu.absent": "missing"}),
        ("if hasattr(torchair.ge, 'Const'): torchair.ge.Const()", {"torchair.ge.Const": "missing"}),
        ("hasattr(torch_npu.absent, 'inner')", {"torch_npu.absent": "missing"}),
        ("if hasattr(torch, 'npu'): torch.npu.absent", {"torch.npu": "present", "torch.npu.absent": "missing"}),
        (
            "from torch_npu import *; print(npu_absent, other, npu.absent, npu_swiglu)",
            {"torch_npu.npu_absent": "missing", "torch.npu.absent": "missing", "torch_npu.npu_swiglu": "present"},
        ),
    ],
)
def test_the_real_packages_decide(scan, source, expected):
    statuses = {entry["name"]: entry["status"] for entry in scan(source)["names"]}
    assert statuses == {"torch_npu": "present", "torchair": "present"} | expected


def test_a_module_that_acts_is_not_imported(scan, monkeypatch):
    monkeypatch.delitem(sys.modules, "torch_npu.contrib.transfer_to_npu", raising=False)
    assert not scan("from torch_npu.contrib import transfer_to_npu")["missing"]
    assert "torch_npu.contrib.transfer_to_npu" not in sys.modules


def test_tritons_names(scan, monkeypatch):
    def statuses():
        presence.ask.cache_clear()
        found = scan("from triton.language.extra.cann.extension import absent, insert_slice")
        return [entry["status"] for entry in found["names"] if entry["name"].startswith("triton")]

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "triton", None)
        assert statuses() == ["unchecked", "unchecked"]
    pytest.importorskip("triton")
    assert statuses() == ["missing", "present"]


def test_arguments(scan, monkeypatch):
    [operator] = [form.operator for form in register() if form.name == "npu_rms_norm"]
    monkeypatch.setattr(operator, "missing", ["epsilon"])
    calls = [
        "torch_npu.npu_rms_norm(x, gamma=w, eps=1, **others)",
        "torch.ops.npu.npu_rms_norm.default(x, w, epsilon=e)",
        "f = torch_npu.npu_rms_norm; f(x, w, 0.5)",
        "torch_npu.npu_rms_norm(x, w, epsilon=None), torch_npu.npu_rms_norm(*xs, w, e)",
        "torch_npu.npu_format_cast(x, dst=y), torch.ops.npu.npu_format_cast.default(input=x, acl_format=2)",
        "torch.npu.is_bf16_supported(including_emulation=True, absent=1)",
    ]
    found = scan("\n".join(calls))
    faults = [(fault["line"], fault["argument"], fault["status"]) for fault in found["arguments"]]
    assert faults == [
        (2, "eps", "unknown"),
        (3, "epsilon", "missing"),
        (4, "epsilon", "missing"),
        (7, "absent", "unknown"),
    ]
    assert [len(entry["sites"]) for entry in found["names"] if entry["name"] == "torch_npu.npu_rms_norm"] == [5]


def test_a_real_tree(run):
    others = [".hidden/a.py", "env/lib/a.py", "conda/lib/a.py", "lib/site-packages/a.py", "a.txt", "../outside/a.py"]
    put({f"project/{name}": ABSENT for name in [*others, "pkg/a.PY", "folder.py/a.py"]})
    put({"project/env/pyvenv.cfg": "", "project/conda/conda-meta/history": ""})
    put({"project/bom.py": ABSENT.replace("\n", "\r\n").encode("utf-8-sig")})
    put({"project/gbk.py": f"# coding: gbk\n{ABSENT}'昇腾\\d'".encode("gbk")})
    put({"project/own/acl.py": "", "project/own/runs.py": "import acl\nacl.absent\nopen('ran', 'w')"})
    for link, target in {"pkg/back": "..", "twice.py": "bom.py", "out": "../outside"}.items():
        Path("project", link).symlink_to(target)
    status, output, errors = run("project", "project/pkg", "project/a.txt", "--json")
    read = [("bom.py", 2), ("gbk.py", 3), ("folder.py/a.py", 2), ("pkg/a.PY", 2), ("a.txt", 2)]
    assert status == 1 and places(output) == [(f"project/{name}", line) for name, line in read]
    assert json.loads(output)["missing"] == ["torch_npu.npu_absent"] and not Path("ran").exists()
    assert errors.count("\n") == 1 and "skipped project/out: it is a link to a folder" in errors
    assert places(run("project/env", "--json")[1]) == [("project/env/lib/a.py", 2)]


def test_each_bad_file_is_skipped_with_a_line(run, monkeypatch):
    monkeypatch.setitem(files._MOST_MIB, ".py", 1)
    put({"good.py": "import torch_npu", "old.py": "\nprint 'x'", "null.py": b"\0", "latin.py": b"'\xe9'"})
    put({"coding.py": "# coding: absent", "deep.py": "-" * 100_000 + "1", "long.py": "1" + "+1" * 100_000})
    put({"huge.py": "#" * (2**20 + 1), "list.ipynb": "[]", "text.ipynb": "<<<<<<<"})
    os.mkfifo("pipe.py")
    Path("loop.py").symlink_to("loop.py")
    Path("dangling.py").symlink_to("absent")
    status, output, errors = run(".")
    reasons = dict(re.fullmatch("uncann: warning: skipped (.*?): (.+)", line).groups() for line in errors.splitlines())
    assert status == 0 and "Files read: 1. Skipped: 12." in output and set(reasons) == set(os.listdir()) - {"good.py"}
    assert "(line 2)" in reasons["old.py"] and "regular file" in reasons["pipe.py"] and "1 MiB" in reasons["huge.py"]


def test_odd_file_names_are_escaped(run):
    name = os.fsdecode(b"[red]\x1b[2J\n\xff")
    put({f"{name}.py": ABSENT, f"{name}2.py": "("})
    _, output, errors = run(".")
    assert r"    [red]\x1b[2J\n\udcff.py:2" in output.splitlines()
    assert errors.count("\n") == 1 and "\x1b" not in output + errors
    assert places(run(".", "--json")[1]) == [(f"{name}.py", 2)]


def test_a_notebook_is_one_program(run):
    code = ["!pip list\nimport torch_npu as n", "%%bash\nn.npu_absent", "(", "if 1:\n  %env A=1\n%time n.npu_absent()"]
    cells = [{"cell_type": "markdown", "source": "n.npu_absent"}]
    cells += [{"cell_type": "code", "source": text.splitlines(keepends=True)} for text in code]
    put({"a.ipynb": json.dumps({"cells": cells})})
    _, output, errors = run(".", "--json")
    assert places(output) == [("a.ipynb", 5, 3)] and errors.count("\n") == 1 and "cell 4 only" in errors
    assert "a.ipynb:cell 5:3" in run(".")[1]


def test_a_path_that_does_not_exist(run):
    assert run(".", "absent") == (2, "", "uncann: cannot read absent: No such file or directory\n")


def test_what_real_projects_call_is_there_or_has_its_reason():
    lines = (ROOT / "tests" / "data" / "called-operators.txt").read_text(encoding="utf-8").splitlines()
    called = {line for line in lines if not line.startswith("#")}
    assert called and not {name for name in called if not coverage.has(name)} - set(coverage.LEFT_OUT)
    assert not any(map(coverage.has, coverage.LEFT_OUT))


def test_the_page_shows_what_is_absent(run):
    documented = coverage.documented()
    absent = {name for name in documented if not hasattr(torch_npu, name) and not hasattr(torch.ops.npu, name)}
    present = len(documented) - len(absent)
    assert len(set(documented)) == len(documented) and 0 < present < len(documented)
    section = run()[1].partition("## Absent operators")[2].partition("\n## ")[0]
    assert set(re.findall(r"`(\w+)`", section)) == absent | set(coverage.LEFT_OUT)
    assert f"has {present} of the {len(documented)} operators" in section
    assert f"{present / len(documented):.0%}" in section and all(map(section.count, coverage.LEFT_OUT.values()))
    found = json.loads(run("--json")[1])
    assert list(found) == ["operators", "names", "coverage"] and found["coverage"]["present"] == present
