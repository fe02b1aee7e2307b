"""`pytest --ascend`, and findings in pytest's summary. It loads wherever uncann is installed, so it is light."""

import sys
from typing import Any

import pytest

from uncann import ascend

_FINDINGS = pytest.StashKey[list[dict[str, Any]]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    help = "emulate an Ascend NPU with uncann. UNCANN_CHIP, UNCANN_DEVICE and UNCANN_DEVICES say which"
    parser.addoption("--ascend", action="store_true", help=help)
    parser.addoption("--ascend-strict", action="store_true", help="--ascend, and raise what the chip would refuse")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: Any) -> None:
    """Opt in before any conftest.py runs, since one may import torch_npu."""
    options = early_config.known_args_namespace
    if options.ascend or options.ascend_strict:
        try:
            ascend.install(strict=options.ascend_strict or None)
        except (ValueError, RuntimeError) as error:
            raise pytest.UsageError(f"--ascend: {error}") from error


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    """End a finding's traceback at the user's line. pytest would show the source of the code that raised it."""
    log = sys.modules.get("uncann.ascend.findings.log")
    if not (log and call.excinfo) or item.config.getoption("fulltrace"):
        return
    from uncann.ascend.findings.places import is_users

    innermost = users = call.excinfo.tb
    while innermost.tb_next:
        innermost = innermost.tb_next
        if is_users(innermost.tb_frame.f_code.co_filename):
            users = innermost
    if innermost.tb_frame.f_code is log.found.__code__:
        users.tb_next = None


def _take() -> list[dict[str, Any]]:
    """Take this process's findings. One that has not loaded the log has none."""
    log = sys.modules.get("uncann.ascend.findings.log")
    return log.take() if log else []


def pytest_sessionfinish(session: pytest.Session) -> None:
    if (output := getattr(session.config, "workeroutput", None)) is not None:  # under xdist
        output["uncann_findings"] = _take()


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    node.config.stash.setdefault(_FINDINGS, []).extend(getattr(node, "workeroutput", {}).get("uncann_findings", []))


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if entries := [*config.stash.get(_FINDINGS, []), *_take()]:
        from uncann.ascend.findings import report

        terminalreporter.section("uncann's findings", yellow=True)
        terminalreporter.write_line(f"{report.heading(entries)}\n\n{report.as_text(entries)}")
