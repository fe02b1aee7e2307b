"""Where `uncann supported PATH` finds the vendor's names in source. on_npu/test_supported.py has the command."""

import ast

import pytest

from uncann.ascend.support import sites


def found(source):
    """Each site of the last line, with a question mark after one that survives the absence of `torch_npu.x`."""
    assert sites.may_have_sites(source.encode())
    last = [site for site in sites.find(ast.parse(source)) if site.line == len(source.splitlines())]
    return " ".join(sorted(sites.canonical(site.meaning.name) + "?" * site.survives("torch_npu.x") for site in last))


@pytest.mark.parametrize(
    "source",
    [
        "import torch_npu as n\nn.x(1).shape",
        "from torch_npu import x as y",
        "from torch_npu import x as y\ny()",
        "from torch import ops\nops.npu.x",
        "import torch.nn\nops = torch.ops.npu\nops.x",
        "import torch as t\nops = t.ops\nops = ops.npu\nops.x",
        "import torch\na, ops = 1, torch.ops.npu\nops.x",
        "import torch\nops: object = torch.ops.npu if a else None\nops.x",
        "from torch_npu import *\nx",
        "from common import *\ntorch_npu.x",
        "import torch\ngetattr(getattr(torch.ops, 'npu'), 'x')",
        "import torch\nops = getattr(torch.ops, 'npu', None)\nops.x",
        "import importlib\nimportlib.import_module('torch_npu').x",
        "from importlib import import_module as load\nload('torch_npu.x')",
        "__import__('torch_npu').x",
        "try:\n import torch_npu as n\nexcept ImportError:\n n = None\nn.x",
        "n = None\ndef load():\n global n\n import torch_npu as n\ndef f():\n n.x",
        "def f():\n import torch_npu as n\n def g():\n  n.x",
        "import torch_npu as n\ndef f(n=n.x): n.y",
        "import torch_npu as n\n[n.y for n in n.x]",
        "import torch_npu as n\nclass A:\n n = 1\n def f(self): n.x",
        "import torch_npu as n\nclass A:\n n = n.x",
        "import torch_npu as n\nf'{n.x}'",
        "import torch_npu as n\n" + "1 + " * 1500 + "n.x",
    ],
    ids=lambda source: source[:70],
)
def test_each_spelling_is_one_site(source):
    assert found(source) == "torch_npu.x"


@pytest.mark.parametrize(
    "source",
    [
        "import torch_npu\n'torch_npu.x'  # torch_npu.x",
        "import torch_npu\ndef f(torch_npu): torch_npu.x",
        "import torch_npu as n\nlambda *n: n.x",
        "import torch_npu as n\nn = 3\nn.x",
        "import torch_npu as n\ndef f():\n for n in y: n.x",
        "import torch_npu as n\ndef f():\n with y as n: n.x",
        "def f():\n import torch_npu as n\ndef g():\n n.x",
        "from . import acl\nacl.x",
        "from .acl import x",
        "import torch_npu_tools\ntorch_npu_tools.npu.x",
        "acl.x",
        "import torch\ntorch.zeros(1).npu()",
        "import torch_npu\nself.torch_npu.x",
        "import torch_npu as n\nthere = hasattr(n, 'x')\nthere.real",
        "import torch_npu\ndef f(): a\na = b\nb = a\na.x",
    ],
)
def test_what_only_looks_like_one(source):
    assert found(source) == ""


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("hasattr(n, 'x')", "torch_npu.x?"),
        ("getattr(n, 'x', None)", "torch_npu.x?"),
        ("getattr(n, name)", "torch_npu"),
        ("n.x = 1", "torch_npu"),
        ("if a and hasattr(n, 'x'): torch.ops.npu.x.out()", "torch_npu.x.out? torch_npu.x?"),
        ("n.x if hasattr(n, 'x') else n.x", "torch_npu.x torch_npu.x? torch_npu.x?"),
        ("0 if not hasattr(n, 'x') else n.x", "torch_npu.x? torch_npu.x?"),
        ("hasattr(n, 'x') and n.x", "torch_npu.x? torch_npu.x?"),
        ("if hasattr(n, 'x') or a: n.x", "torch_npu.x torch_npu.x?"),
        ("if hasattr(torch, 'npu'): torch.npu.x", "torch.npu torch.npu.x"),
        ("n.npu.x, torch.ops.atb.x, torch.ops.aten.x", "torch.npu.x torch.ops.atb.x"),
        ("tl.extra.cann.extension.x(tl.load)", "triton.language.extra.cann.extension.x"),
    ],
)
def test_probes_and_other_packages(line, expected):
    assert found(f"import torch, torch_npu as n, triton.language as tl\n{line}") == expected
