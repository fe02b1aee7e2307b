"""Every public mHC function, for the tests that treat them alike."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import uncann
from tests.mhc import oracle
from uncann.bench import inputs
from uncann.bench.compare import leaves


class Form(NamedTuple):
    name: str
    function: Callable
    operands: Callable
    """Takes the leading shape, n, the width and the dtype."""
    per_token: tuple[int, ...]
    """The arguments that have the leading shape."""
    differentiable: bool = True

    def __call__(self, *tensors, **options):
        return leaves(self.function(*tensors, **options))

    def with_gradients(self, tensors, upstream=oracle.upstream_for):
        """The results, and then the gradients."""
        if not self.differentiable:
            return self(*tensors)
        tensors = oracle.leaves_of(*tensors)
        results = self(*tensors)
        return [*(t.detach() for t in results), *oracle.gradients(results, tensors, upstream(results))]

    def __str__(self):
        return self.name


def _mixed(leading, n, width, dtype):
    return *oracle.pre_operands(leading, n, width, dtype), inputs.normal(*leading, n, dtype=torch.float32, seed=8)


def _unmixed(leading, n, width, dtype):
    x, _, h_out, h_post = inputs.post_operands(leading, n, width, dtype)
    return x, None, h_out, h_post


def _logits(leading, n, width, dtype):
    return (inputs.normal(*leading, n, n, dtype=dtype),)


FORMS = [
    Form("pre", uncann.mhc_pre_sinkhorn, oracle.pre_operands, (0,)),
    Form("mixed", uncann.mhc_pre_sinkhorn_mixed, _mixed, (0, 4)),
    Form("head", uncann.mhc_head, partial(oracle.pre_operands, head=True), (0,)),
    Form("post", uncann.mhc_post, inputs.post_operands, (0, 1, 2, 3)),
    Form("unmixed", uncann.mhc_post, _unmixed, (0, 2, 3)),
    Form("step", uncann.mhc_step, oracle.step_operands, (0, 1, 2, 3)),
    Form("quantised", partial(uncann.mhc_step, fmt="e4m3"), oracle.step_operands, (0, 1, 2, 3), False),
    Form("sinkhorn", uncann.sinkhorn, _logits, (0,)),
]
TRACE = Form("trace", uncann.mhc_pre_sinkhorn_trace, _mixed, (0, 4), False)
