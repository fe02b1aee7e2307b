"""The rotary embedding of one tensor, and its backward pass."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from uncann.ascend.contract import (
    FLOATS,
    MAX_RANK,
    C,
    Operands,
    Outputs,
    Placeholder,
    Sample,
    Spec,
    Torch,
    VendorOperator,
    like,
    limit,
    normal,
    vendor,
)
from uncann.ascend.operators.rotary import rotation
from uncann.ascend.operators.rotary.rotation import MODES, span_of
from uncann.ascend.settings import ASCEND_910B, ONLY_910B, ONLY_950
from uncann.ascend.status import INVALID, TILING, Refusal

_FOLDER = "ops-transformer: posembedding/rotary_position_embedding"
_PAGE, _HALF_TILING = (
    f"{_FOLDER}/docs/aclnnRotaryPositionEmbeddingV2.md at 307cfaf2",
    f"{_FOLDER}/op_host/rope_rotate_half_tiling.cpp at ef151814",
)
_TILING_950 = f"{_FOLDER}/op_host/rope_regbase_tiling_base.cpp at 7a0d19c2"
_VECTOR_CORES = 40  # of the 910B3

_OPERANDS = "Tensor self, Tensor r1, Tensor r2, str rotary_mode='half'"
_RENAMED: dict[str, Any] = {"cos": "r1", "sin": "r2", "mode": "rotary_mode"}


def _name_mode(call: Any, given: Operands) -> None:
    modes = range(2 if given.chip == ASCEND_910B else 4)
    given.check_option("mode", modes, f"on the {given.chip}", status=TILING)
    call.mode = MODES[call.mode]


def _sample(tensors: Mapping[str, Any], mode: str = "half", **arguments: Any) -> Sample:
    return Sample(tensors, mode=mode, in_c={"mode": MODES.index(mode)}, **arguments)


def _tables(*shape: int) -> dict[str, Any]:
    return {"cos": normal(*shape), "sin": normal(*shape)}


class _Rotation(VendorOperator):
    """What the two passes share. Each rotates one tensor, whose role is `operand`."""

    operand: ClassVar[str]

    cos: Tensor
    sin: Tensor
    mode: str

    def _check(self, given: Operands) -> None:
        x = given[self.operand]
        given.check_dtype(FLOATS, "x", self.operand)
        if given.in_c:  # only torch_npu casts
            given.check_dtype((x.dtype,), "x", "cos", "sin")
        given.check_rank((1, MAX_RANK), self.operand, status=TILING)
        if self.chip == ASCEND_910B and self.mode not in MODES[:2]:  # in the words that op-plugin's test expects
            expected = f"The rotary_mode of {self.form.name} should be half or interleave"
            raise Refusal(INVALID, f"{expected}, but got {self.mode!r} on the {self.chip}")
        given.check_option("mode", MODES)
        if given["rotate"] is None:
            rotation.check_pairs(given, self.operand, self.mode)
        rotation.check_tables(given, self.operand, x.shape)

    @limit(_TILING_950)
    def whole_tables(self, given: Operands) -> None:
        """The input has rank 3 or 4. The tables have one shape, with the input's rank and head size."""
        if given[self.operand].numel():
            given.check_rank((3, 4), self.operand, status=TILING)
            rotation.check_whole_tables(given, self.operand)

    @limit(_TILING_950, chips=ONLY_950)
    def head_size(self, given: Operands) -> None:
        """A head has at most 1024 elements."""
        rotation.check_head_size(given, self.operand, 1024)

    @limit(_HALF_TILING, chips=ONLY_910B)
    def head_size_in_half_mode(self, given: Operands) -> None:
        """In the mode `half`, a head has at most 896 elements."""
        if self.mode == "half":
            rotation.check_head_size(given, self.operand, 896)

    @limit(_PAGE, chips=ONLY_910B)
    def interleaved_tables(self, given: Operands) -> None:
        """In the mode `interleave`, tables of rank 4 have a size of 1 in all but the sequence and the head."""
        shape = tuple(self.cos.shape)
        if self.mode == "interleave" and len(shape) == 4 and sum(size > 1 for size in shape[:3]) > 1:
            raise given.refusal("cos", "must vary along one of its first three dimensions at most", shape, TILING)

    @classmethod
    def _shared_samples(cls, *roles: str) -> Iterator[Sample]:
        def tensors(*shape: int) -> dict[str, Tensor]:
            return {role: normal(*shape) for role in roles}

        heads = tensors(2, 3, 2, 72) | _tables(1, 3, 1, 72)
        yield from (_sample(heads, mode) for mode in MODES)
        yield _sample(heads, sin=normal(1, 3, 1, 36), refused=(TILING, "sin"))
        yield _sample(heads, cos=normal(1, 3, 1, 72).double(), refused=(INVALID, "cos"))
        yield _sample(tensors(2, 1, 6) | _tables(2, 1, 6), "quarter", refused=(TILING, cls.operand))
        yield _sample(tensors(3, 8) | _tables(8), exceeds="whole_tables")
        wide = tensors(1, 1, 1026) | _tables(1, 1, 1026)
        yield _sample(wide, exceeds="head_size")
        yield _sample(wide, chip=ASCEND_910B, exceeds="head_size_in_half_mode")
        yield _sample(heads | _tables(2, 3, 1, 72), "interleave", chip=ASCEND_910B, exceeds="interleaved_tables")


@vendor(
    Torch(f"npu_rotary_mul({_OPERANDS}, Tensor? rotate=None) -> Tensor", x="self", **_RENAMED),
    C("RotaryPositionEmbedding(x, cos, sin, int64_t mode, out)", y="out", adapt=_name_mode, shape_status=TILING),
    C(
        "RotaryPositionEmbeddingV2(x, cos, sin, int64_t mode, rotate?, out)",
        y="out",
        adapt=_name_mode,
        shape_status=TILING,
    ),
)
class RotaryMul(_Rotation):
    """`y = x * cos + rotated(x) * sin`, where `r1` is `cos` and `r2` is `sin`. `y` has the shape and the dtype of `x`.

    Tables of another dtype are **first rounded to the dtype of `x`**. In C, they must have that dtype. With `rotate`, a
    [D, D] matrix of that dtype, `rotated(x)` is `x @ rotate`, whatever the mode. Every tensor has a gradient.

    ```python
    x, angles = torch.randn(2, 16, 4, 64).npu(), torch.rand(1, 16, 1, 32).repeat(1, 1, 1, 2).npu()
    y = torch_npu.npu_rotary_mul(x, angles.cos(), angles.sin())
    assert torch.allclose(y.norm(dim=-1), x.norm(dim=-1))
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/RotaryMulKernelNpuOpApi.cpp",
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_rotary_mul.md",
        _PAGE,
        _HALF_TILING,
        _TILING_950,
    )
    operand = "x"

    x: Tensor
    rotate: Tensor | None = None

    def plan(self, given: Operands) -> Outputs:
        self._check(given)
        given.check_dtype((self.x.dtype,), "rotate")
        given.check_shape("rotate", (self.x.shape[-1],) * 2, status=TILING)
        return {"y": like(self.x)}

    def compute(self, y: Tensor) -> None:
        cos, sin = self.cos.to(y.dtype), self.sin.to(y.dtype)
        if self.rotate is None:
            form = "deinterleaved" if self.mode == "interleave-half" else "plain"
            rotation.rotate(self.x, cos, sin, span_of(self.mode, y.shape[-1]), form, y)
        else:
            x = self.x.float()
            y.copy_((x @ self.rotate.float()).mul_(sin).addcmul_(x, cos))

    def gradient(self, grad_y: Tensor) -> dict[str, Tensor]:
        if self.rotate is not None:
            return self._gradient_with_matrix(grad_y.float(), self.rotate.float())
        if "cos" in self.needed or "sin" in self.needed:
            found = torch.ops.npu.npu_rotary_mul_backward(grad_y, self.x, self.cos, self.sin, self.mode)
            return dict(zip(("x", "cos", "sin"), found, strict=True))
        return {"x": torch.ops.npu._npu_rotary_mul_transposed(grad_y, self.cos, self.sin, self.mode)}

    def _gradient_with_matrix(self, grad: Tensor, matrix: Tensor) -> dict[str, Tensor]:
        dtype, x = self.x.dtype, self.x.float()
        with torch._C._DisableAutocast():
            grad_rotated = grad * self.sin.to(dtype)
            found = {
                "x": (grad_rotated @ matrix.T).addcmul_(grad, self.cos.to(dtype)),
                "cos": (grad * x).sum_to_size(self.cos.shape),
                "sin": (x @ matrix).mul_(grad).sum_to_size(self.sin.shape),
                "rotate": x[None].flatten(0, -2).T @ grad_rotated[None].flatten(0, -2),
            }
        return {role: wide.to(dtype) for role, wide in found.items()}

    @limit(_HALF_TILING, chips=ONLY_910B)
    def heads_for_each_position(self, given: Operands) -> None:
        """In the mode `half`, [B, N, S, D] with tables of [1, 1, S, D] needs `B * N <= 8 * S`, unless B, N or S is 1.

        Where half a head is not a multiple of 32 bytes, it needs `D >= 80` or `2 * B * N <= ceil(S / 40)` instead.
        """
        if self.mode != "half" or self.rotate is not None or self.x.ndim != 4:
            return
        batch, heads, length, width = shape = tuple(self.x.shape)
        if tuple(self.cos.shape) != (1, 1, length, width) or min(shape) <= 1:
            return
        is_aligned = width // 2 * self.x.itemsize % 32 == 0
        most = 8 * length if is_aligned else -(-length // _VECTOR_CORES) // 2
        if batch * heads > most and (is_aligned or width < 80):
            raise given.refusal("x", f"must have B * N of at most {most} in the layout BNSD", f"shape {shape}", TILING)

    @limit(f"{_FOLDER}/op_host/op_api/aclnn_rotary_position_embedding.cpp at 9c937de2", chips=ONLY_950)
    def no_matrix(self, given: Operands) -> None:
        """It takes no `rotate`."""
        if self.rotate is not None:
            raise given.refusal("rotate", f"must be None on the {self.chip}", "a tensor")

    @limit("op-plugin: op_plugin/config/derivatives.yaml", in_backward=True, drops=("rotate",))
    def no_backward_with_matrix(self, given: Operands) -> None:
        """A call with `rotate` has no backward pass: the matrix gets no gradient, and the other gradients ignore it."""
        if self.rotate is not None:
            raise given.refusal("rotate", "must be None for a backward pass", "a tensor")

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield from RotaryMul._shared_samples("x")
        tensors = {"x": normal(2, 9, 2, 32)} | _tables(1, 1, 2, 32)
        yield _sample(tensors, chip=ASCEND_910B, exceeds="heads_for_each_position")
        yield _sample(tensors, rotate=normal(32, 32), exceeds="no_matrix")
        yield _sample(tensors, rotate=normal(32, 32), chip=ASCEND_910B, exceeds="no_backward_with_matrix")
        yield _sample(tensors, rotate=normal(32, 16), chip=ASCEND_910B, refused=(TILING, "rotate"))


@vendor(
    Torch(
        f"npu_rotary_mul_backward(Tensor grad, {_OPERANDS}) -> (Tensor, Tensor, Tensor)",
        dy="grad",
        x="self",
        **_RENAMED,
    ),
    # Tables are nearly always constants, and `dx` alone is less than half the work.
    Torch(
        "_npu_rotary_mul_transposed(Tensor dy, Tensor cos, Tensor sin, str mode) -> Tensor",
        returns=("dx",),
        private=True,
    ),
    C(
        "RotaryPositionEmbeddingGrad(dy, cos, sin, xOptional, int64_t mode, dxOut, dcosOut, dsinOut)",
        adapt=_name_mode,
        shape_status=TILING,
    ),
)
class RotaryMulGrad(_Rotation):
    """The gradients of `npu_rotary_mul` for `x`, `cos` and `sin`, from that of `y`.

    All three have the dtype of `x`, to which the other tensors are first rounded. In C, all tensors must have one
    dtype, and a null `xOptional` leaves `dcosOut` and `dsinOut` as they are. The vendor's `npu_rotary_mul_backward`
    leaves the last two results uninitialised unless `r1` or `r2` requires a gradient. uncann always computes them.

    ```python
    x, cos, sin = torch.randn(2, 16, 4, 64).npu(), torch.rand(1, 16, 1, 64).npu(), torch.rand(1, 16, 1, 64).npu()
    dx, dcos, dsin = torch_npu.npu_rotary_mul_backward(torch.ones_like(x), x, cos.requires_grad_(), sin)
    assert dcos.shape == cos.shape
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/RotaryMulBackwardKernelNpuOpApi.cpp",
        f"{_FOLDER}_grad/docs/aclnnRotaryPositionEmbeddingGrad.md at 307cfaf2",
    )
    operand = "dy"

    dy: Tensor
    x: Tensor | None = None

    def plan(self, given: Operands) -> Outputs:
        self._check(given)
        if self.x is None:
            return {"dx": like(self.dy), **dict.fromkeys(("dcos", "dsin"), Placeholder((0,), self.dy.dtype))}
        given.check_shape("dy", self.x.shape, status=TILING)
        dtype = self.x.dtype
        return {"dx": like(self.x), "dcos": Spec(self.cos.shape, dtype), "dsin": Spec(self.sin.shape, dtype)}

    def compute(self, dx: Tensor, dcos: Tensor, dsin: Tensor) -> None:
        dy, cos, sin = (tensor.to(dx.dtype) for tensor in (self.dy, self.cos, self.sin))
        span, deinterleaves = span_of(self.mode, dx.shape[-1]), self.mode == "interleave-half"
        halves = torch.empty_like(dx) if deinterleaves else dx
        rotation.rotate(dy, cos, sin, span, "transposed", halves)
        if deinterleaves:
            dx[..., 0::2], dx[..., 1::2] = halves.tensor_split(2, -1)
        if self.x is not None:
            x = rotation.deinterleaved(self.x) if deinterleaves else self.x
            shape = torch.broadcast_shapes(cos.shape, sin.shape, (*[1] * (x.ndim - 1), x.shape[-1]))
            for grad, total in zip((dcos, dsin), rotation.table_gradients(dy, x, shape, span), strict=True):
                grad.copy_(total.sum_to_size(grad.shape))

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield from RotaryMulGrad._shared_samples("dy", "x")
        tensors = {"dy": normal(3, 2, 8)} | _tables(3, 1, 8)
        yield _sample(tensors)
        yield _sample(tensors, x=normal(3, 1, 8), refused=(TILING, "dy"))
