"""`npu_rms_norm_backward`, for callers who write their own autograd function."""

import torch
from torch import Tensor

from uncann.ascend.operators.adapter import Arguments, define
from uncann.ascend.rules import check_given
from uncann.ascend.rules.layers import check_matches
from uncann.ascend.rules.norm import plan_rms_norm
from uncann.mx.norm import _backward
from uncann.runtime.definition import Spec


def _plan(a: Arguments) -> list[Spec]:
    check_given(self=a.self, gamma=a.gamma)
    y, rstd = plan_rms_norm(a.self, a.gamma)
    check_matches("dy", a.dy, y)
    check_matches("rstd", a.rstd, rstd)
    return [y, Spec(a.gamma.shape, torch.float32)]


def _run(a: Arguments) -> list[Tensor]:
    # The kernel gives dgamma the dtype of gamma.
    x, gamma, rstd, dy = (tensor.flatten(-a.gamma.ndim) for tensor in (a.self, a.gamma.float(), a.rstd, a.dy))
    dx, dgamma = _backward((x, None, gamma, rstd, dy, None), ())
    return [dx.reshape(a.self.shape), dgamma.reshape(a.gamma.shape)]


define("npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)", _plan, _run)
