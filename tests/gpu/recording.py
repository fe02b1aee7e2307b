"""The pytest plugin of `tests.gpu.run`: each result goes to disk at once, and no test can take the others with it.

A worker ends itself if a test hangs or leaves the CUDA context unusable. xdist then counts that test as failed, and
starts another worker for the rest.
"""

import faulthandler
import json
import os
import sys

import pytest

STEP = json.loads(os.environ["UNCANN_TEST_STEP"])
_IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ
_LOG = os.open(STEP["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def _write(**record):
    if not _IS_WORKER:
        with open(STEP["records"], "a", encoding="utf-8") as file:
            print(json.dumps({"step": STEP["name"], "rehearsal": STEP["rehearsal"], **record}), file=file)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    if most := STEP["sample"]:
        items[:] = items[:: -(-len(items) // most) or 1]


def _be_patient(**_):
    faulthandler.dump_traceback_later(STEP["patience"], exit=True, file=_LOG)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    if triton := sys.modules.get("triton"):
        triton.knobs.compilation.listener = _be_patient  # which is called after each kernel that it compiles
    _be_patient()
    result = yield
    _be_patient()  # pytest cancels the timer after a failure
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # the workers share one GPU
        except Exception as error:
            os.write(_LOG, f"\n{item.nodeid} left the CUDA context unusable: {error}\n".encode())
            os._exit(1)
    faulthandler.cancel_dump_traceback_later()
    return result


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(ids):
    _write(collected=len(ids))


def pytest_collectreport(report):
    if report.failed:
        _write(test=report.nodeid, outcome="failed", why=report.longreprtext)


def pytest_runtest_logstart(nodeid):
    _write(test=nodeid, outcome="started")


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        found = dict(getattr(report, "user_properties", ()))
        why = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        _write(test=report.nodeid, outcome=report.outcome, seconds=report.duration, why=why, found=found)
