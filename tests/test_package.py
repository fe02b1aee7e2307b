import uncann
from tests.support import run_python

LOADED = "print(sorted({'torch', 'numba', 'llvmlite', 'transformers', 'torch._dynamo'} & set(sys.modules)))"


def test_importing_the_package_or_the_command_line_loads_nothing_heavy():
    code = (
        f"import sys, uncann.cli; uncann.cli.main(['--help']); {LOADED}; print({{'rich', 'numpy'}} & set(sys.modules))"
    )
    assert run_python(code).splitlines()[-2:] == ["[]", "set()"]


def test_importing_ops_registers_the_operators_with_torch_alone():
    code = f"import sys, torch, uncann.ops; torch.ops.uncann.add_rms_norm_mx_quant, torch.ops.uncann.rms_norm; {LOADED}"
    assert run_python(code).strip() == "['torch']"


def test_every_public_name_resolves():
    assert all(getattr(uncann, name).__doc__ for name in dir(uncann))
    assert not hasattr(uncann, "missing")
