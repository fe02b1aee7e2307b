"""`pytest --ascend`. pytest loads this wherever uncann is installed, so it imports nothing heavy."""

from typing import Any

import pytest

from uncann import ascend


def pytest_addoption(parser: pytest.Parser) -> None:
    help = "emulate an Ascend NPU with uncann. UNCANN_CHIP, UNCANN_DEVICE and UNCANN_DEVICES say which"
    parser.addoption("--ascend", action="store_true", help=help)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: Any) -> None:
    """Before any conftest.py, which may import torch_npu."""
    if early_config.known_args_namespace.ascend:
        try:
            ascend.install()
        except (ValueError, RuntimeError) as error:
            raise pytest.UsageError(f"--ascend: {error}") from error
