import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import run_python


@pytest.mark.slow
def test_the_mhc_transformer_learns_as_its_plain_twin_does():
    script = Path(__file__).parents[1] / "examples" / "train_mhc.py"
    output = run_python(script.read_text(encoding="utf-8"), "--steps", 12)
    (first, _), (last, plain) = (map(float, row) for row in re.findall(r"^ +\d+ +(\S+) +(\S+)$", output, re.MULTILINE))
    assert last < first - 1 and abs(last - plain) < 1e-3


@pytest.mark.slow
@pytest.mark.ci
def test_mxfp8_training_follows_its_bfloat16_twin():
    script = Path(__file__).parents[1] / "examples" / "train_mxfp8.py"
    command = [sys.executable, "-m", "uncann", "run", "--strict", "--chip", "Ascend950", sys.executable, str(script)]
    done = subprocess.run([*command, "--steps", "30"], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    losses = [float(loss) for loss in re.findall(r"^ +\d+ +(\S+) +\S+$", done.stdout, re.MULTILINE)]
    error, gap = map(float, re.findall(r"^Largest .*: (\S+)$", done.stdout, re.MULTILINE))
    assert losses[-1] < losses[0] - 2
    # E4M3 has a relative error of 2.7% rms. A gradient lies behind up to 8 products of two such operands, which
    # gives 11%. bfloat16 alone would stay below 1%, and a scale in the wrong place gives far more.
    assert 0.01 < error < 0.15
    # Those errors are independent from step to step, so the runs drift apart by a small part of what they learn.
    assert gap < 0.03 * (losses[0] - losses[-1])
