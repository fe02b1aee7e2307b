"""Time and memory grow as the job does, and not with the number of calls. With `-s` the figures are printed."""

import ast
import sys

import pytest

from tests.stress.growth import LOOPS
from tests.support import run_python
from uncann.ascend import environment

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

# So that what is freed leaves the process at once.
EXACT = {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}


def measure(expression, **variables):
    found = ast.literal_eval(run_python(f"from tests.stress.growth import *; print({expression})", **variables))
    print(found)
    return found


def assert_linear(name, usual, tenfold):
    """A square law would give 100 times. Caches may triple an element's time, and huge pages round memory up."""
    assert tenfold[0] < 30 * usual[0] and tenfold[1] < 11 * usual[1] + (8 << 20), (name, usual, tenfold)


def test_operators_at_ten_times_the_tokens_or_the_width():
    for name, costs in measure("operator_costs()", **EXACT).items():
        assert_linear(name, *costs)


def test_eval_of_ten_times_the_text(tmp_path):
    from tests.models.obfuscated import PROSE, save_plain

    model, commands = str(save_plain(tmp_path / "model")), []
    for repeats in (100, 1000):
        (text := tmp_path / f"{repeats}.txt").write_text(PROSE * repeats)
        commands.append(["eval", model, "--text", str(text), "--fmt", "e4m3", "--dtype", "bfloat16"])
    usual, tenfold = measure(f"[command_cost(*args) for args in {commands}]", **EXACT)
    # Only the tokenizer's memory may grow, by a few hundred bytes for each of the text's.
    assert tenfold[0] < 30 * usual[0] and tenfold[1] - usual[1] < 400 * text.stat().st_size


@pytest.mark.parametrize("loop", LOOPS)
def test_a_hundred_thousand_calls_leave_memory_flat(loop):
    """The smallest Python object, lost by each call, would make 1.6 MB."""
    variables = environment.variables(None, "cpu", 1) if loop == "on_npu" else {}
    assert measure(f"leak({loop!r})", **variables) < 1 << 20
