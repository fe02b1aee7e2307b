"""What the mHC operators' plans and samples share."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from uncann.ascend.contract import Operands, Spec, like, normal
from uncann.ascend.status import INVALID, Status
from uncann.mhc.shapes import collapsed, logit_count, per_token
from uncann.runtime.checks import either

FLOAT32 = (torch.float32,)
RANKS = (3, 4)
"""The ranks of the layouts TND and BSND."""

EVEN_STREAMS = (4, 6, 8)
MAX_HIDDEN = 100_000
PARAMETERS = ("phi", "alpha", "bias")

NOT_TILED = Status.ACLNN_ERR_INNER_NULLPTR
"""What these operators' first phases return when their tiling refuses a call."""


def floats(*shape: int) -> Spec:
    return Spec(shape, torch.float32)


def parameter_specs(x: Tensor) -> dict[str, Spec]:
    n, hidden = x.shape[-2:]
    return {"phi": floats(logit_count(n), n * hidden), "alpha": floats(3), "bias": floats(logit_count(n))}


def post_specs(x: Tensor) -> dict[str, Spec]:
    """The inputs of post."""
    n = x.shape[-2]
    return {"x": like(x), "h_res": per_token(x, n, n), "h_out": collapsed(x), "h_post": per_token(x, n)}


def gradient_specs(specs: Mapping[str, Spec], *roles: str) -> dict[str, Spec]:
    return {f"grad_{role}": specs[role] for role in roles}


def check_shapes(given: Operands, specs: Mapping[str, Spec], *roles: str) -> None:
    for role in roles:
        given.check_shape(role, specs[role].shape)


def check_streams(given: Operands, counts: Sequence[int], role: str = "x") -> None:
    if (n := given[role].shape[-2]) not in counts:
        raise given.refusal(role, f"must have {either(counts)} streams", n)


def check_hidden(given: Operands, multiple: int, most: int | None = None, *, status: Status = INVALID) -> None:
    hidden = given["x"].shape[-1]
    if hidden % multiple or (most is not None and hidden > most):
        bound = "" if most is None else f", up to {most}"
        raise given.refusal("x", f"must have a hidden size that is a multiple of {multiple}{bound}", hidden, status)


def pre_sample(*leading: int, hidden: int = 128) -> dict[str, Tensor]:
    """A sample's inputs: four streams, and parameters that give logits of about 1."""
    phi = torch.randn(logit_count(4), 4 * hidden) / (4 * hidden) ** 0.5
    return {"x": normal(*leading, 4, hidden), "phi": phi, "alpha": torch.rand(3), "bias": torch.randn(len(phi))}


def post_sample(*leading: int, hidden: int = 128) -> dict[str, Tensor]:
    x, h_out = normal(*leading, 4, hidden), normal(*leading, hidden)
    return {"x": x, "h_res": torch.rand(*leading, 4, 4), "h_out": h_out, "h_post": torch.rand(*leading, 4)}
