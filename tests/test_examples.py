import re
from pathlib import Path

import pytest

from tests.support import run_python


@pytest.mark.slow
def test_the_mhc_transformer_learns_as_its_plain_twin_does():
    script = Path(__file__).parents[1] / "examples" / "train_mhc.py"
    output = run_python(script.read_text(encoding="utf-8"), "--steps", 12)
    (first, _), (last, plain) = (map(float, row) for row in re.findall(r"^ +\d+ +(\S+) +(\S+)$", output, re.MULTILINE))
    assert last < first - 1 and abs(last - plain) < 1e-3
