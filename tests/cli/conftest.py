import logging

import pytest

from uncann.cli import main


@pytest.fixture
def run(capsys):
    """Runs a command, and returns its status, its output and its errors."""
    yield lambda *args: (main([str(arg) for arg in args]), *capsys.readouterr())
    logging.disable(logging.NOTSET)


@pytest.fixture
def refusal(run):
    """Runs a command that must end with one line and the status 2, and returns the line."""

    def refuse(*args):
        status, output, errors = run(*args)
        assert (status, output, errors.count("\n")) == (2, "", 1), errors
        return errors

    return refuse
