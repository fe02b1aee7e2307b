"""The rotary embedding of a query and a key, in place."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import (
    FLOATS,
    C,
    Operands,
    Outputs,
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
from uncann.ascend.settings import ASCEND_910B, ONLY_910B, ONLY_950
from uncann.ascend.status import INVALID, TILING, Refusal

_LAYOUTS = {1: "BSND", 2: "SBND", 3: "BNSD", 4: "TND"}
_PAGE = "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-apply_rotary_pos_emb.md"
_TILING = "ops-transformer: posembedding/apply_rotary_pos_emb/op_host/apply_rotary_pos_emb_tiling"
_TILING_910B, _TILING_950 = f"{_TILING}.cpp at ef151814", f"{_TILING}_base_arch35.cpp at ef151814"

_SIGNATURE = (
    "(Tensor query, Tensor key, Tensor cos, Tensor sin, str layout='BSND', str rotary_mode='half') -> (Tensor, Tensor)"
)
_PARAMETERS = "queryRef, keyRef, cos, sin, int64_t layout"
_IN_PLACE: dict[str, Any] = {"query": "queryRef", "new_query": "queryRef", "key": "keyRef", "new_key": "keyRef"}


def _write(x: Tensor, rotated: Tensor) -> Tensor:
    if x.requires_grad and x.is_leaf and torch.is_grad_enabled():  # autograd would refuse to record this write
        x.detach().copy_(rotated.detach())
        return rotated
    return x.copy_(rotated)


def _apply_in_place(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: str = "BSND", rotary_mode: str = "half"
) -> tuple[Tensor, Tensor]:
    """Rotate in place, as two plain copies: autograd and compilers then see the writes that the vendor's schema hides.

    As two plain copies, autograd and compilers see them.
    """
    new_query, new_key = torch.ops.npu._npu_apply_rotary_pos_emb(query, key, cos, sin, layout, rotary_mode)
    for name, x in (("query", query), ("key", key)):
        if any(size > 1 and stride == 0 for size, stride in zip(x.shape, x.stride(), strict=True)) and x.numel():
            raise Refusal(INVALID, f"{name} is written in place and must not be expanded, got strides {x.stride()}")
    _write(key, key)  # which copies nothing, and raises now if PyTorch would refuse to write it
    return _write(query, new_query), _write(key, new_key)


def _default_to_bsnd(call: Any, given: Operands) -> None:
    if call.layout not in _LAYOUTS.values():
        call.layout = "BSND"


def _name_layout(call: Any, given: Operands) -> None:
    given.check_option("layout", (1, 4) if given.chip == ASCEND_910B else _LAYOUTS, f"on the {given.chip}")
    call.layout = _LAYOUTS[call.layout]


@vendor(
    Torch(f"npu_apply_rotary_pos_emb{_SIGNATURE}", composite=_apply_in_place),
    Torch(f"_npu_apply_rotary_pos_emb{_SIGNATURE}", private=True, adapt=_default_to_bsnd),
    C(f"ApplyRotaryPosEmb({_PARAMETERS})", adapt=_name_layout, **_IN_PLACE),
    C(f"ApplyRotaryPosEmbV2({_PARAMETERS}, const char* rotaryMode)", adapt=_name_layout, **_IN_PLACE),
)
class ApplyRotaryPosEmb(VendorOperator):
    """Rotates `query` and `key` **in place**, also under `torch.compile`, and returns them.

    They have one dtype, and shapes that differ in N alone. They may be views, such as those of a fused projection.
    Tables that are narrower than a head rotate its first elements, and the rest stay as they are.

    | `layout` | In C | Chips |
    |---|---|---|
    | BSND, and any name that is not below, such as BSH | 1 | Both |
    | SBND | 2 | The 950 |
    | BNSD | 3 | The 950 |
    | TND | 4 | Both |

    The 950 has the modes `half`, `interleave` and `quarter`, and the 910B has only `half`. For float16, the 910B also
    rounds the two products, which uncann does not, so the last bit may differ.

    The operator is for inference. If a leaf that requires a gradient is rotated, the result is a copy of it. Other
    tensors that autograd forbids writing to, such as the results of `split` while it records, raise its error.

    ```python
    query, key = torch.randn(1, 16, 8, 128).half().npu(), torch.randn(1, 16, 2, 128).half().npu()
    angles = torch.rand(1, 16, 1, 64).repeat(1, 1, 1, 2).half().npu()
    assert torch_npu.npu_apply_rotary_pos_emb(query, key, angles.cos(), angles.sin())[0] is query
    ```
    """

    sources = ("op-plugin: op_plugin/ops/opapi/ApplyRotaryPosEmbNpuOpApi.cpp", _PAGE, _TILING_910B, _TILING_950)
    backward_raises = True

    query: Tensor
    key: Tensor
    cos: Tensor
    sin: Tensor
    layout: str
    rotary_mode: str = "half"

    def plan(self, given: Operands) -> Outputs:
        is_910b, case = self.chip == ASCEND_910B, f"on the {self.chip}"
        given.check_option("layout", ("BSND", "TND") if is_910b else _LAYOUTS.values(), case)
        given.check_option("rotary_mode", rotation.MODES[: 1 if is_910b else 3], case)
        given.check_dtype(FLOATS, "query")
        given.check_rank((len(self.layout),), "query", "key", "cos", "sin")
        heads, shape = self.layout.index("N"), list(self.query.shape)
        shape[heads] = self.key.shape[heads]
        given.check_matches(Spec(shape, self.query.dtype), "key")
        rotation.check_pairs(given, "query", self.rotary_mode, INVALID)
        self.width = shape[-1]
        if 1 < self.cos.shape[-1] < self.width:
            rotation.check_pairs(given, "cos", self.rotary_mode, INVALID)
            self.width = self.cos.shape[-1]
        for role in ("query", "key"):
            rotation.check_tables(given, role, (*given[role].shape[:-1], self.width), INVALID)
        return {"new_query": like(self.query), "new_key": like(self.key)}

    def compute(self, new_query: Tensor, new_key: Tensor) -> None:
        width = self.width
        for x, y in ((self.query, new_query), (self.key, new_key)):
            if width < x.shape[-1]:
                y[..., width:] = x[..., width:]
                x, y = x[..., :width], y[..., :width]
            rotation.rotate(x, self.cos, self.sin, rotation.span_of(self.rotary_mode, width), "plain", y)

    @limit(_PAGE)
    def one_dtype(self, given: Operands) -> None:
        """The tables have the dtype of `query`."""
        given.check_dtype((self.query.dtype,), "cos", "sin")

    @limit(_PAGE)
    def a_row_for_each_token(self, given: Operands) -> None:
        """The tables have one shape, with N of 1 and the B, S or T of `query`. On the 950, their B may also be 1."""
        sizes = dict(zip(self.layout, self.query.shape, strict=True)) | {"N": 1, "D": self.cos.shape[-1]}
        choices = [sizes] if self.chip == ASCEND_910B else [sizes, sizes | {"B": 1}]
        given.check_shape("cos", *dict.fromkeys(tuple(choice[letter] for letter in self.layout) for choice in choices))
        given.check_same_shape("cos", "sin")

    @limit(_TILING_950, chips=ONLY_950)
    def head_size(self, given: Operands) -> None:
        """A head has at most 1024 elements."""
        rotation.check_head_size(given, "query", 1024, INVALID)

    @limit(_TILING_910B, chips=ONLY_910B)
    def heads_of_64_or_128(self, given: Operands) -> None:
        """No tensor is empty, and each has a last dimension of 64 or 128."""
        given.check_not_empty("query", "key")
        for role in ("query", "cos"):
            if (shape := tuple(given[role].shape))[-1] not in (64, 128):
                raise given.refusal(role, "must have a last dimension of 64 or 128", f"shape {shape}")

    @limit(f"{_TILING}.cpp at c29bc10", chips=ONLY_910B)
    def heads_in_the_buffer(self, given: Operands) -> None:
        """With tables of 128, `query` and `key` each have at most 95 heads, or 191 in float16.

        A token's heads must fit in the unified buffer. Depending on CANN's version, fewer may already be too many.
        """
        most = 191 if self.query.dtype == torch.float16 else 95
        for role in ("query", "key") if self.cos.shape[-1] == 128 else ():
            if (heads := given[role].shape[self.layout.index("N")]) > most:
                raise given.refusal(role, f"must have at most {most} heads", heads, TILING)

    @staticmethod
    def samples() -> Iterator[Sample]:
        def sample(number: int, width: int, rotated: int, **arguments: Any) -> Sample:
            def tensor(heads: int, size: int) -> Tensor:
                return normal(*({"N": heads, "D": size}.get(letter, 2) for letter in _LAYOUTS[number]))

            tensors = {"query": tensor(3, width), "key": tensor(1, width)}
            tensors |= {"cos": tensor(1, rotated), "sin": tensor(1, rotated)}
            return Sample(tensors, layout=_LAYOUTS[number], in_c={"layout": number}, **arguments)

        yield sample(1, 72, 72)
        yield sample(2, 8, 8, rotary_mode="interleave")
        yield sample(3, 24, 16, rotary_mode="quarter")
        yield sample(4, 128, 64, chip=ASCEND_910B)
        yield sample(3, 64, 64, chip=ASCEND_910B, refused=(INVALID, "layout"))
        yield sample(1, 64, 64, rotary_mode="quarter", chip=ASCEND_910B, refused=(INVALID, "rotary_mode"))
        yield sample(1, 8, 16, refused=(INVALID, "cos"))
        yield sample(1, 8, 3, refused=(INVALID, "cos"))
        yield sample(4, 8, 8, key=normal(3, 1, 8), refused=(INVALID, "key"))
        yield sample(4, 8, 8, cos=torch.randn(2, 1, 8), exceeds="one_dtype")
        yield sample(4, 8, 8, cos=normal(1, 1, 8), exceeds="a_row_for_each_token")
        yield sample(4, 1026, 8, exceeds="head_size")
        yield sample(4, 32, 32, chip=ASCEND_910B, exceeds="heads_of_64_or_128")
        yield sample(4, 128, 128, key=normal(2, 192, 128), chip=ASCEND_910B, exceeds="heads_in_the_buffer")
