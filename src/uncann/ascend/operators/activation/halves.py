"""What the gated activations share."""

from uncann.ascend.contract import FLOATS, MAX_RANK, Operands, Spec


def plan_half(given: Operands) -> Spec:
    """The spec of either half of `x` along `dim`."""
    x, dim = given["x"], given["dim"]
    given.check_dtype(FLOATS, "x")
    given.check_rank((1, MAX_RANK), "x")
    given.check_axis("dim", of="x")
    shape = list(x.shape)
    if shape[dim] % 2:
        raise given.refusal("x", f"must have an even size along dim {dim}", f"shape {tuple(shape)}")
    shape[dim] //= 2
    return Spec(shape, x.dtype)
