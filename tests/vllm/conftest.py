"""vLLM and its Ascend plugin, unpatched. `make test-vllm` installs them, and runs these tests.

The tests only start programs, so the default run can collect them without vLLM.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "programs"
PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


class Shell:
    """Starts programs in a folder of their own, since the plugin writes into the working one."""

    def __init__(self, folder):
        self.folder, self.environment = folder, os.environ | PRIVATE
        self.environment.setdefault("UNCANN_CACHE_DIR", str(Path(__file__).parents[2] / ".pytest_cache" / "kernels"))

    def start(self, *arguments, **options):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.Popen(command, env=self.environment, cwd=self.folder, text=True, **options)

    def python(self, *arguments):
        process = self.start(*arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        output, _ = process.communicate(timeout=1800)
        assert process.returncode == 0, output
        return output

    def generate(self, model, *options, **engine):
        """vLLM's prompts and greedy tokens. `options` are those of `uncann run`."""
        result = self.folder / "tokens.json"
        program = PROGRAMS / "generate.py", model, json.dumps(engine), result
        self.python("-m", "uncann", "run", *options, sys.executable, *program)
        return json.loads(result.read_text())

    def gaps(self, model, sequences):
        """For each token, how far its logit is below the reference's largest, in standard deviations of the logits."""
        return json.loads(self.python(PROGRAMS / "judge.py", model, json.dumps(sequences)).splitlines()[-1])


@pytest.fixture(scope="session")
def shell(tmp_path_factory):
    return Shell(tmp_path_factory.mktemp("vllm"))


@pytest.fixture(scope="session")
def tiny(shell):
    """The folder that has the tiny models."""
    shell.python(PROGRAMS / "make_tiny.py")
    return shell.folder
