"""SwiGLU between two quantised products."""

import math
import reprlib
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from uncann.ascend.contract import (
    FLOATS,
    HALVES,
    MAX_RANK,
    C,
    DType,
    Operands,
    Outputs,
    Packed,
    Placeholder,
    Sample,
    Spec,
    Torch,
    VendorOperator,
    limit,
    normal,
    vendor,
)
from uncann.ascend.dtypes import GE_NUMBERS
from uncann.ascend.operators.quant import codes, fp4
from uncann.ascend.settings import ASCEND_910B, ASCEND_950, ONLY_950
from uncann.ascend.status import INVALID, NULL

_ADAPTER = "op-plugin: op_plugin/ops/opapi/DequantSwigluQuantOpApi.cpp"
_C_INPUTS = (
    "x, weightScaleOptional, activationScaleOptional, biasOptional, quantScaleOptional, quantOffsetOptional, "
    "groupIndexOptional, bool activateLeft, const char* quantModeOptional"
)
_C_FURTHER = (
    "int64_t dstType, const char* roundModeOptional, int64_t activateDim, int64_t swigluMode, double clampLimit, "
    "double gluAlpha, double gluBias"
)
_QUANT_MODES = ("static", "dynamic")
_PLAIN, _INTERLEAVED, _CLAMPED_AFTER = 0, 1, 3
_GROUPED_910B_MULTIPLE = 64

_Groups = list[tuple[int, slice]]
"""Each group's row of the scales, and its tokens."""


def _without_the_950s_options(call: "DequantSwigluQuant", given: Operands) -> None:
    if given.chip == ASCEND_910B:
        call.dst_type = call.round_mode = call.activate_dim = None


@vendor(
    Torch(
        "npu_dequant_swiglu_quant(Tensor x, *, Tensor? weight_scale=None, Tensor? activation_scale=None, "
        "Tensor? bias=None, Tensor? quant_scale=None, Tensor? quant_offset=None, Tensor? group_index=None, "
        "bool activate_left=False, int quant_mode=0, int? dst_type=None, int? round_mode=None, int? activate_dim=None, "
        "int swiglu_mode=0, float clamp_limit=7.0, float glu_alpha=1.702, float glu_bias=1.0) -> (Tensor, Tensor)",
        adapt=_without_the_950s_options,
    ),
    C(f"DequantSwigluQuant({_C_INPUTS}, yOut, scaleOut)"),
    C(f"DequantSwigluQuantV2({_C_INPUTS}, {_C_FURTHER}, yOut, scaleOut)"),
)
class DequantSwigluQuant(VendorOperator):
    """Dequantises a product's int32 result, applies SwiGLU, and quantises each token again. It computes in float32.

    `x` is `[..., 2H]`, of rank 2 to 8. An int32 `x` becomes `x * weight_scale * activation_scale`, with a float32 scale
    for each column and for each token. An int32 `bias` is added before that, and a float one after. A float16 or
    bfloat16 `x` takes none of the three: the 950 refuses them, and the 910B ignores them.

    The gate is the right half, or with `activate_left` the left one, and `up` is the other. With `L` as `clamp_limit`:

    | `swiglu_mode` | The activation `v` |
    |---|---|
    | 0 | `silu(gate) * up` |
    | 1 | As 2, but the gate is the even entries and `up` the odd ones |
    | 2 | `g * sigmoid(glu_alpha * g) * (clamp(up, -L, L) + glu_bias)`, where `g = min(gate, L)` |
    | 3, only in C on the 910B | `min(silu(gate), L) * clamp(up, -L, L)` |

    | `quant_mode` | `scale` | `y` |
    |---|---|---|
    | 0, in C `"static"` | Not computed, and zeros here | `v / quant_scale + quant_offset` |
    | 1, in C `"dynamic"` | `max(abs(v * quant_scale)) / largest`, for each token | `v * quant_scale / scale` |

    `quant_scale` and `quant_offset` hold one value, or one for each column. `y` is int8, rounded with ties to even, and
    saturates. The 950 also takes a `dst_type` of FP8, hifloat8 or FP4, and an `activate_dim` to halve in place of the
    last. Its `round_mode`, from 0 to 4, is `"rint"`, `"round"`, `"floor"`, `"ceil"` or `"trunc"`. FP4 takes any,
    hifloat8 needs 1, and the rest need 0. On the 910B, PyTorch ignores those three arguments.

    An int64 `group_index` of `[G]` **counts** each group's tokens. `weight_scale`, `bias`, `quant_scale` and
    `quant_offset` then have a row for each group. With `[G, 2]`, each entry is the row to use and the count. uncann
    gives zeros after the last group, where the chip writes nothing, and refuses counts that exceed the tokens. With
    groups, the 910B needs an int32 or bfloat16 `x` whose width is a multiple of 64.

    ```python
    x, scales = torch.randint(-99, 99, (4, 64), dtype=torch.int32).npu(), torch.full((64,), 0.01).npu()
    y, scale = torch_npu.npu_dequant_swiglu_quant(x, weight_scale=scales, activate_left=True, quant_mode=1)
    assert y.shape == (4, 32) and scale.shape == (4,)
    ```
    """

    sources = (_ADAPTER, "ops-nn: quant/dequant_swiglu_quant")

    x: Tensor
    weight_scale: Tensor | None
    activation_scale: Tensor | None
    bias: Tensor | None
    quant_scale: Tensor | None
    quant_offset: Tensor | None
    group_index: Tensor | None
    activate_left: bool
    quant_mode: int | str = "static"
    dst_type: int | None = GE_NUMBERS["int8"]
    round_mode: int | str | None = None
    activate_dim: int | None = -1
    swiglu_mode: int = _PLAIN
    clamp_limit: float = 7.0
    glu_alpha: float = 1.702
    glu_bias: float = 1.0

    def _choose_modes(self, given: Operands) -> None:
        given.check_option("quant_mode", _QUANT_MODES if given.in_c else (0, 1))
        self.is_dynamic = self.quant_mode in (1, "dynamic")
        given.check_option("swiglu_mode", range(4 if given.in_c and self.chip == ASCEND_910B else 3))
        if not 0 < self.clamp_limit < math.inf:
            raise given.refusal("clamp_limit", "must be positive and finite", self.clamp_limit)
        for role in ("glu_alpha", "glu_bias"):
            if not math.isfinite(given[role]):
                raise given.refusal(role, "must be finite", given[role])

    def _choose_result(self, given: Operands) -> None:
        others = ("int8", *(fp4.MAGNITUDES if self.chip == ASCEND_950 else ()))
        self.kind = "int8" if self.dst_type is None else codes.choose_kind(given, "dst_type", others)
        names = fp4.ROUND_MODES if self.kind in fp4.MAGNITUDES else ("round" if self.kind == "hifloat8" else "rint",)
        if self.round_mode is not None or "rint" not in names:
            numbers = [fp4.ROUND_MODES.index(name) for name in names]
            given.check_option("round_mode", names if given.in_c else numbers, f"for {self.kind}")
        self.rounding = self.round_mode if isinstance(self.round_mode, str) else fp4.ROUND_MODES[self.round_mode or 0]

    def _choose_dim(self, given: Operands) -> None:
        self.dim = last = self.x.ndim - 1
        if self.activate_dim is not None:
            given.check_axis("activate_dim", "x")
            self.dim = self.activate_dim % self.x.ndim
        if self.dim != last and (self.chip == ASCEND_910B or self.group_index is not None):
            case = "on the 910B" if self.chip == ASCEND_910B else f"with {given.name('group_index')}"
            raise given.refusal("activate_dim", f"must be the last dimension {case}", self.activate_dim)
        if self.x.shape[self.dim] % 2:
            raise given.refusal("x", f"must have an even size in dimension {self.dim}", f"shape {list(self.x.shape)}")

    def _count_groups(self, given: Operands) -> int:
        if self.group_index is None:
            return 1
        given.check_dtype((torch.int64, torch.int32) if self.chip == ASCEND_950 else (torch.int64,), "group_index")
        given.check_rank((1, 2), "group_index")
        given.check_not_empty("group_index")
        given.check_shape("group_index", (groups := self.group_index.shape[0],), (groups, 2))
        if self.chip == ASCEND_910B:
            given.check_dtype((torch.int32, torch.bfloat16), "x")
            if self.x.shape[-1] % _GROUPED_910B_MULTIPLE:
                expected = f"must have a width that is a multiple of {_GROUPED_910B_MULTIPLE} with groups on the 910B"
                raise given.refusal("x", expected, self.x.shape[-1])
        return groups

    def _check_dequantizing(self, given: Operands, groups: int) -> None:
        if self.x.dtype != torch.int32:
            for role in ("weight_scale", "activation_scale", "bias") if self.chip == ASCEND_950 else ():
                if given[role] is not None:
                    raise given.refusal(role, f"must be left out unless {given.name('x')} is int32", "a tensor")
            return
        if self.chip == ASCEND_950:
            given.require("weight_scale", why=f" where {given.name('x')} is int32")
        given.check_dtype((torch.float32,), "weight_scale", "activation_scale")
        given.check_dtype((*FLOATS, torch.int32), "bias")
        *tokens, width = self.x.shape
        for role in ("weight_scale", "bias"):
            given.check_shape(role, (groups, width), *([(width,)] if groups == 1 else []))
        if self.activation_scale is not None and self.activation_scale.numel() != math.prod(tokens):
            given.check_shape("activation_scale", tokens)

    def _check_quantizing(self, given: Operands, groups: int, width: int) -> None:
        if self.is_dynamic and self.quant_offset is not None:
            raise given.refusal("quant_offset", "must be left out in the dynamic mode", "a tensor")
        if not self.is_dynamic and self.chip == ASCEND_950:
            given.require("quant_scale", why=" in the static mode")
        given.check_dtype((torch.float32,) if self.chip == ASCEND_950 else FLOATS, "quant_scale", "quant_offset")
        for role in ("quant_scale", "quant_offset"):
            given.check_shape(role, (groups, width), (groups, 1), (groups,), *([(width,)] if groups == 1 else []))

    def plan(self, given: Operands) -> Outputs:
        given.check_dtype((torch.int32, *HALVES), "x")
        given.check_rank((2, MAX_RANK), "x")
        self._choose_modes(given)
        self._choose_result(given)
        self._choose_dim(given)
        groups, shape = self._count_groups(given), list(self.x.shape)
        shape[self.dim] //= 2
        self._check_dequantizing(given, groups)
        self._check_quantizing(given, groups, shape[-1])
        scale = (Spec if self.is_dynamic else Placeholder)(shape[:-1], torch.float32)
        if self.kind not in fp4.MAGNITUDES:
            return {"y": codes.described(given, shape, self.kind), "scale": scale}
        if shape[-1] % 2:
            raise given.refusal("x", "must give a result of even width for FP4", f"shape {list(self.x.shape)}")
        return {"y": Packed((*shape[:-1], shape[-1] // 2), torch.uint8, self.kind), "scale": scale}

    @limit(_ADAPTER, chips=ONLY_950)
    def swiglu_mode_is_not_alone(self, given: Operands) -> None:
        """In PyTorch, a `swiglu_mode` but 0 comes with `dst_type`, `round_mode` or `activate_dim`. Without any of them,
        the vendor's adapter drops it, and the chip computes mode 0. uncann computes the mode that was asked for."""
        if self.swiglu_mode and all(given[role] is None for role in ("dst_type", "round_mode", "activate_dim")):
            raise given.refusal("swiglu_mode", "must come with dst_type, round_mode or activate_dim", self.swiglu_mode)

    def _groups(self) -> _Groups:
        if self.group_index is None:
            return [(0, slice(None))]
        entries, tokens = self.group_index.tolist(), math.prod(self.x.shape[:-1])
        groups, start = [], 0
        for row, count in enumerate(entries) if self.group_index.ndim == 1 else entries:
            if not 0 <= count <= tokens - start or (count and not 0 <= row < len(entries)):
                expected = f"must describe at most the {tokens} tokens of x, in groups from 0 to {len(entries) - 1}"
                raise self.given.refusal("group_index", expected, reprlib.repr(entries))
            if count:
                groups.append((row, slice(start, start := start + count)))
        return groups

    def _by_group(self, rows: Tensor, groups: _Groups, table: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
        """Each group's rows, with its row of `table`."""
        if table is not None:
            table = table.reshape(1 if self.group_index is None else len(self.group_index), -1)
            yield from ((rows[tokens], table[row]) for row, tokens in groups)

    def _dequantized(self, rows: Tensor, groups: _Groups) -> Tensor:
        if rows.dtype != torch.int32:
            return rows.float()
        is_exact = self.bias is not None and self.bias.dtype == torch.int32
        if is_exact:
            for group, bias in self._by_group(rows := rows.clone(), groups, self.bias):
                group.add_(bias)
        rows = codes.widened(rows)
        for group, scales in self._by_group(rows, groups, self.weight_scale):
            group.mul_(scales)
        if self.activation_scale is not None:
            rows.mul_(self.activation_scale.reshape(-1, 1)[: len(rows)])
        for group, bias in self._by_group(rows, groups, None if is_exact else self.bias):
            group.add_(bias)
        return rows

    def _activated(self, x: Tensor, dim: int) -> Tensor:
        if self.swiglu_mode == _INTERLEAVED:
            gate, up = x.unflatten(dim, (-1, 2)).unbind(dim + 1)
        else:
            gate, up = x.chunk(2, dim)[:: 1 if self.activate_left else -1]
        gate = gate.contiguous()  # PyTorch's vector and scalar loops differ in the last bit
        if self.swiglu_mode == _PLAIN:
            return F.silu(gate, inplace=True).mul_(up)
        most = min(self.clamp_limit, torch.finfo(torch.float32).max)
        if self.swiglu_mode == _CLAMPED_AFTER:
            return F.silu(gate, inplace=True).clamp_(max=most).mul_(up.clamp(-most, most))
        gate.clamp_(max=most)
        return gate.mul_((gate * self.glu_alpha).sigmoid_()).mul_(up.clamp(-most, most).add_(self.glu_bias))

    def _scale(self, rows: Tensor, groups: _Groups, scale: Tensor | None) -> None:
        for group, factors in self._by_group(rows, groups, self.quant_scale):
            (group.div_ if scale is None else group.mul_)(factors)
        for group, offsets in self._by_group(rows, groups, self.quant_offset):
            group.add_(offsets)
        if scale is not None:
            largest = fp4.MAGNITUDES[self.kind][-1] if self.kind in fp4.MAGNITUDES else codes.RANGES[self.kind][1]
            amax = codes.largest_magnitudes(rows)
            found = amax * (1 / largest) if self.chip == ASCEND_910B else codes.divided(amax, largest)
            scale.view(-1, 1)[: len(rows)] = found
            rows.div_(found)

    def compute(self, y: Tensor, scale: Tensor | None) -> None:
        groups, out = self._groups(), y.flatten(0, -2)
        done = (groups[-1][1].stop or len(out)) if groups and self.x.numel() else 0
        out[done:].view(torch.uint8).zero_()
        if scale is not None:
            scale.view(-1)[done:] = 0
        if not done:
            return
        if self.dim == self.x.ndim - 1:
            rows = self._activated(self._dequantized(self.x.flatten(0, -2)[:done], groups), 1)
        else:
            rows = self._dequantized(self.x.flatten(0, -2), groups).reshape(self.x.shape)
            rows = self._activated(rows, self.dim).flatten(0, -2)
        self._scale(rows, groups, scale)
        if self.kind in fp4.MAGNITUDES:
            out[:done] = fp4.encode(rows, self.kind, self.rounding)
        else:
            codes.round_into(out[:done], rows, self.kind)

    @staticmethod
    def samples() -> Iterator[Sample]:
        dynamic, in_c = {"x": normal(4, 8), "activate_left": True, "quant_mode": 1}, {"quant_mode": "dynamic"}
        grouped = dynamic | {"x": torch.randint(-9, 9, (4, 64), dtype=torch.int32), "weight_scale": torch.rand(2, 64)}
        yield Sample(grouped, group_index=torch.tensor([1, 2]), chip=ASCEND_910B, in_c=in_c)
        yield Sample(dynamic, dst_type=DType("float4_e2m1fn_x2"), activate_dim=0, swiglu_mode=1, in_c=in_c)
        yield Sample(dynamic, swiglu_mode=1, exceeds="swiglu_mode_is_not_alone", in_c={"x": ...})
        yield Sample(grouped, group_index=torch.tensor([1, 4]), in_c=in_c, refused=(INVALID, "group_index"))
        yield Sample(x=normal(4, 8), activate_left=True, refused=(NULL, "quant_scale"))
