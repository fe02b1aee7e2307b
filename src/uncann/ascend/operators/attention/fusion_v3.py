"""`npu_fusion_attention_v3` and its backward pass, whose seed is a tensor, so that a graph can hold their dropout."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import Operands, Outputs, Sample, Spec, Torch, vendor
from uncann.ascend.device import generators
from uncann.ascend.operators.attention.fusion import FlashAttentionScore, FlashAttentionScoreGrad
from uncann.ascend.operators.attention.fusion_forms import GRAD_START, IN_TORCH, MASKS, MODES, WINDOW
from uncann.ascend.operators.attention.training import ADAPTER
from uncann.ascend.settings import ONLY_910B
from uncann.ascend.status import INVALID, NULL, Refusal
from uncann.runtime.aliasing import overlaps_itself

_LENGTHS = ("actual_seq_qlen", "actual_seq_kvlen")
_OPERANDS = "Tensor query, Tensor key, Tensor value, int head_num, str input_layout"
_FORWARD = f"{_OPERANDS}, {MASKS}, float scale=1., {WINDOW}, {MODES}"
_BACKWARD = f"{GRAD_START}, float scale_value=1., {WINDOW}, Tensor? seed=None, Tensor? offset=None, {MODES}"
_GRADS = ("dq", "dk", "dv", "dpse", "dsink")


def _with_lists(name: str, *args: Any, **kwargs: Any) -> Any:
    """Call the form that takes lists. The lengths are on the host, and the seed may be, whatever the other tensors."""
    inner = getattr(torch.ops.npu, f"_{name}_of_lists").default
    given = dict(zip((argument.name for argument in inner._schema.arguments), args, strict=False)) | kwargs
    for key in _LENGTHS:
        if (totals := given.get(key)) is not None:
            if totals.ndim != 1 or totals.is_floating_point():
                raise Refusal(
                    INVALID, f"{key} must be a vector of integers, got {totals.dtype} of shape {list(totals.shape)}"
                )
            given[key] = totals.tolist()
    return inner(
        **given | {k: given[k].to(given["query"].device) for k in ("seed", "offset") if given.get(k) is not None}
    )


def _into(name: str, outputs: tuple[str, ...], inputs: int, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """The overload `.out`. The workspace, which follows the `inputs`, is not used."""
    passed = {key: kwargs.pop(key) for key in outputs}
    kwargs.pop("workspace", None)
    results = zip(passed.items(), _with_lists(name, *args[:inputs], **kwargs), strict=True)
    pairs = [(key, out, found) for (key, out), found in results if found is not None and found.numel()]
    for key, out, found in pairs:
        if out is None:
            raise Refusal(NULL, f"{key} must be a tensor, got None")
        if overlaps_itself(out):
            raise Refusal(INVALID, f"{key} must not overlap itself, got strides {out.stride()}")
        if (out.shape, out.dtype) != (found.shape, found.dtype):
            expected, got = (f"{t.dtype} of shape {list(t.shape)}" for t in (found, out))
            raise Refusal(INVALID, f"{key} must be {expected}, got {got}")
    for _, out, found in pairs:
        out.copy_(found)
    return tuple(passed.values())


def _forms(name: str, arguments: str, outputs: dict[str, str], **renamed: str) -> list[Torch]:
    """An operator's overloads. `outputs` gives each result's name in the overload `.out`, by role."""
    public = arguments.replace("SymInt[]? actual", "Tensor? actual")
    results, kinds = ", ".join(["Tensor"] * len(outputs)), [f"Tensor({letter}!)" for letter in "abcdef"[: len(outputs)]]
    declared = ", ".join(map(" ".join, zip(kinds, outputs.values(), strict=True)))
    keywords = declared if "*" in arguments else f"*, {declared}"
    private: dict[str, Any] = IN_TORCH | renamed | {"returns": list(outputs)}
    options = {role: own for role, own in private.items() if own not in _LENGTHS}
    options |= {"query_totals": _LENGTHS[0], "key_totals": _LENGTHS[1]}
    written: dict[str, Any] = options | outputs
    into = functools.partial(_into, name, tuple(outputs.values()), arguments.count(",") + 1)
    return [
        Torch(
            f"{name}({public.replace('int[]? prefix', 'SymInt[]? prefix')}) -> ({results})",
            composite=functools.partial(_with_lists, name),
            **options,
        ),
        Torch(
            f"{name}.out({public}, Tensor? workspace=None, {keywords}) -> ({', '.join(kinds)})",
            composite=into,
            **written,
        ),
        Torch(f"_{name}_of_lists({arguments}) -> ({results})", private=True, **private),
    ]


def _unseeded(samples: Iterator[Sample]) -> Iterator[Sample]:
    for sample in samples:
        sample.arguments = {role: value for role, value in sample.arguments.items() if role not in ("seed", "offset")}
        if sample.exceeds or "sink" in sample.arguments:
            yield sample


@vendor(
    *_forms(
        "npu_fusion_attention_v3",
        _FORWARD,
        {
            "attention_out": "attention_score",
            **{role: role for role in ("softmax_max", "softmax_sum", "softmax_out")},
            **{"drawn_seed": "seed", "drawn_offset": "offset"},
        },
    )
)
class FlashAttentionScoreV3(FlashAttentionScore):
    """`npu_fusion_attention` for graphs: each replay of an `NPUGraph` draws a new mask for dropout.

    `actual_seq_qlen` and `actual_seq_kvlen` are int64 tensors on the CPU. The results are that operator's first four,
    and then dropout's `seed` and `offset` as int64 `[1]`, which are zeros without dropout. Those two are always on the
    query's device, where the vendor's are on the CPU outside a capture. The overload `.out` does not use `workspace`.

    ```python
    query, key, value = torch.randn(3, 2, 4, 16, 64).half().npu()
    if "910" in torch.npu.get_device_name():
        out, *_, seed, offset = torch_npu.npu_fusion_attention_v3(query, key, value, 4, "BNSD", keep_prob=0.9)
    ```
    """

    chips = ONLY_910B
    sources = (ADAPTER, "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_fusion_attention_v3.md")
    missing = ()

    query_totals: Tensor | None = None
    key_totals: Tensor | None = None
    workspace: Tensor | None = None

    def plan(self, given: Operands) -> Outputs:
        return self.plan_tensors(given) | dict.fromkeys(("drawn_seed", "drawn_offset"), Spec((1,), torch.int64))

    def compute(  # type: ignore[override]
        self,
        attention_out: Tensor,
        softmax_max: Tensor,
        softmax_sum: Tensor,
        softmax_out: None,
        drawn_seed: Tensor,
        drawn_offset: Tensor,
    ) -> None:
        seed, offset = generators.state_for_kernel(self.query.device) if self.keep_prob < 1 else (0, 0)
        self.fill(attention_out, softmax_max, softmax_sum, seed, offset)
        drawn_seed.fill_(seed)
        drawn_offset.fill_(offset)

    def gradient(  # type: ignore[override]
        self,
        grad_attention_out: Tensor,
        attention_out: Tensor,
        softmax_max: Tensor,
        softmax_sum: Tensor,
        drawn_seed: Tensor,
        drawn_offset: Tensor,
    ) -> dict[str, Tensor]:
        saved = {"attention_in": attention_out, "softmax_max": softmax_max, "softmax_sum": softmax_sum}
        return self.backward(
            _GRAD_FORMS[-1], dy=grad_attention_out, drawn_seed=drawn_seed, drawn_offset=drawn_offset, **saved
        )

    @staticmethod
    def samples() -> Iterator[Sample]:
        return _unseeded(FlashAttentionScore.samples())


_GRAD_FORMS = _forms(
    "npu_fusion_attention_grad_v3",
    _BACKWARD,
    {role: role for role in _GRADS},
    scale="scale_value",
    drawn_seed="seed",
    drawn_offset="offset",
)


@vendor(*_GRAD_FORMS)
class FlashAttentionScoreGradV3(FlashAttentionScoreGrad):
    """`npu_fusion_attention_grad`, with the tensors that `npu_fusion_attention_v3` takes and returns.

    `seed` and `offset` may be on the CPU. The overload `.out` leaves `dpse` and `dsink` alone without their inputs.

    ```python
    query, key, value, dy = torch.randn(4, 2, 4, 16, 64).half().npu()
    if "910" in torch.npu.get_device_name():
        out, largest, total, *_ = torch_npu.npu_fusion_attention_v3(query, key, value, 4, "BNSD")
        saved = {"attention_in": out, "softmax_max": largest, "softmax_sum": total}
        dq, dk, dv, *_ = torch_npu.npu_fusion_attention_grad_v3(query, key, value, dy, 4, "BNSD", **saved)
    ```
    """

    chips = ONLY_910B
    sources = (ADAPTER,)
    missing = ()

    query_totals: Tensor | None = None
    key_totals: Tensor | None = None
    workspace: Tensor | None = None
    drawn_seed: Tensor | None = None
    drawn_offset: Tensor | None = None

    def check_seed(self, given: Operands) -> None:
        for role in ("drawn_seed", "drawn_offset"):
            given.require(role, why=", from the forward pass, with keep_prob below 1")
            given.check_dtype((torch.int64,), role)
            given.check_shape(role, (1,), ())

    def dropout_state(self) -> tuple[int, int]:
        if self.keep_prob == 1 or self.drawn_seed is None or self.drawn_offset is None:
            return 0, 0
        return int(self.drawn_seed), int(self.drawn_offset)

    @staticmethod
    def samples() -> Iterator[Sample]:
        for sample in _unseeded(FlashAttentionScoreGrad.samples()):
            if "keep_prob" in sample.arguments:
                sample.arguments |= {"drawn_seed": torch.tensor([3]), "drawn_offset": torch.tensor([4])}
                sample.arguments["pse"] = sample.arguments["query"].new_ones(1, 2, 1, 5)
            yield sample
