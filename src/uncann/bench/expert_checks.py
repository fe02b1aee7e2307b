"""The CPU kernels of expert routing, checked as those in `layer_checks` are."""

from functools import partial

import torch
from torch import Tensor

from uncann.bench import inputs
from uncann.bench.compare import On, assert_close, assert_same_bits
from uncann.bench.layer_checks import SHAPES, with_gradients


def _weighted_sum(rows: Tensor, values: Tensor, probs: Tensor) -> Tensor:
    return torch.einsum("tkh,tk->th", values[rows], probs)


def _unpermute(dtype: torch.dtype, on: On) -> None:
    from uncann.ascend.operators.moe.cpu.experts import combine, correlate, spread

    for tokens, width in SHAPES:
        values, grad = (inputs.normal(count, width, dtype=dtype, seed=count) for count in (2 * tokens, tokens))
        probs = inputs.normal(tokens, 3, dtype=torch.float32)
        rows = torch.arange(3 * tokens).view(tokens, 3) ** 2 % len(values)  # some repeat, and some are left out
        combine(values, rows, probs, y := torch.empty_like(grad))
        spread(grad, rows, probs, grad_values := torch.empty_like(values))
        found = [y, grad_values, correlate(grad, values, rows)]
        assert_close(found, with_gradients(partial(_weighted_sum, rows), [values, probs], grad))


def _top_k(dtype: torch.dtype, on: On) -> None:
    """Check top-k, whose kernel takes float32. Scores rounded to fewer bits have more ties."""
    from uncann.ascend.operators.moe.cpu.experts import top_k

    for (rows, width), k in zip(SHAPES, (6, 8), strict=True):
        scores = inputs.normal(rows, width, dtype=dtype).float()
        scores[0], scores[1, 1::4], scores[2] = 0, torch.nan, scores[2].round()
        assert_same_bits(top_k(scores, k), [tensor[:, :k] for tensor in scores.sort(descending=True, stable=True)])


CHECKS = {"npu_moe_token_unpermute": _unpermute, "npu_moe_gating_top_k": _top_k}
