"""The rotary embedding by positions, against a rotation of each pair."""

import pytest
import torch

from tests.ascend.layer_oracle import plain_950  # noqa: F401
from uncann.bench.compare import assert_close

mrope = torch.ops.npu.npu_mrope


def rotated(x, positions, cache, rows, mode):
    """Pair `i` of each head of 96 turns by the angle of its position in row `rows[i]`."""
    heads, count = x.double().unflatten(1, (-1, 96)).clone(), len(rows)
    for i, row in enumerate(rows):
        pair = [i, count + i] if mode == "half" else [2 * i, 2 * i + 1]
        turn = torch.complex(*(cache[positions[row], at, None].double() for at in (i, count + i)))
        heads[..., pair] = torch.view_as_real(torch.view_as_complex(heads[..., pair]) * turn)
    return heads.flatten(1)


@pytest.mark.parametrize("mode", ["half", "interleave"])
@pytest.mark.parametrize(
    ("sections", "cache_mode", "rows"),
    [
        (None, None, [0] * 48),
        ([0, 0, 0], "interleave", [0] * 16),
        ([8, 12, 12], "default", [0] * 8 + [1] * 12 + [2] * 12),
        ([11, 11, 10], "interleave", [0, 1, 2] * 10 + [0, 1]),
    ],
)
def test_each_pair_turns_by_its_own_position(mode, sections, cache_mode, rows):
    positions, cache = torch.randint(9, (3, 4)), torch.randn(9, 2 * len(rows)).bfloat16()
    query, key = torch.randn(4, 288).bfloat16().split([192, 96], 1)
    options = {"mrope_section": sections, "rotary_mode": mode, "cache_mode": cache_mode}
    found = mrope(positions if any(rows) else positions[0], query, key, cache, 96, **options)
    assert_close(found, [rotated(x, positions, cache, rows, mode) for x in (query, key)])


def test_interleaved_sections_run_out_and_there_may_be_four():
    x, positions = torch.ones(1, 128), torch.arange(4)[:, None]
    cache = torch.cat([positions.expand(4, 64), torch.zeros(4, 64)], 1)  # the cosine is the position, without a sine
    found = mrope(positions[:3], x, x, cache, 128, mrope_section=[24, 20, 20], cache_mode="interleave")[0]
    assert found[0, :64].tolist() == [0, 1, 2] * 20 + [0] * 4
    found = mrope(positions, x, x, cache, 128, mrope_section=[16] * 4)[0]
    assert found[0, :64].tolist() == sorted([0, 1, 2, 3] * 16)


@pytest.mark.parametrize("position", [-1, 3])
def test_a_position_outside_the_cache_is_an_error(position):
    x = torch.ones(1, 16)
    with pytest.raises(RuntimeError, match=f"positions must be from 0 to 2, got {position}"):
        mrope(torch.tensor([position]), x, x, torch.ones(3, 16), 16)
