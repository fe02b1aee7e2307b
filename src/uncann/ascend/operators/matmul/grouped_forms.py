"""The forms of `npu_grouped_matmul`, in PyTorch and in C."""

from typing import Any

import torch

from uncann.ascend.contract import C, Operands, Torch
from uncann.ascend.operators.matmul.grouping import unsign_bytes
from uncann.ascend.operators.quant.mx_options import E8M0

_SCALING = ("bias", "scale", "offset", "antiquant_scale", "antiquant_offset")
ACTIVATION = ("activation_input", "activation_quant_scale", "activation_quant_offset")
FURTHER_OUTPUTS = ("activation_feature_out", "dyn_quant_scale_out")
OPERAND_DTYPES = ("x_dtype", "weight_dtype", "scale_dtype", "per_token_scale_dtype")


def _schema(overload: str, group_list: str) -> str:
    before, after = (
        ", ".join(f"Tensor[]? {role}=None" for role in roles) for roles in ((*_SCALING, "per_token_scale"), ACTIVATION)
    )
    return (
        f"npu_grouped_matmul{overload}(Tensor[] x, Tensor[] weight, *, {before}, {group_list}? group_list=None, "
        f"{after}, int? split_item=0, int? group_type=None, int? group_list_type=0, int? act_type=0, "
        f"int[]? tuning_config=None, int? output_dtype=None, {', '.join(f'int? {r}=None' for r in OPERAND_DTYPES)}) "
        "-> Tensor[]"
    )


def _lists(*roles: str) -> str:
    """The declarations of C's optional lists."""
    names = (role.split("_") for role in roles)
    return ", ".join(f"const aclTensorList* {first}{''.join(map(str.title, rest))}Optional" for first, *rest in names)


def _from_c(call: Any, given: Operands) -> None:
    """Adapt a C form, in which a list of one empty vector stands for none."""
    for role in (*_SCALING, "per_token_scale", *ACTIVATION, *FURTHER_OUTPUTS):
        if given[role] and len(given[role]) == 1 and given[role][0].shape == (0,):
            setattr(call, role, None)


def _from_torch(call: Any, given: Operands) -> None:
    """Adapt PyTorch's form.

    MX scales may be flat, as MXFP8 routing gives them and as releases took an E2M1 weight's.
    """
    unsign_bytes(call, given)
    if not call.per_token_scale or call.per_token_scale[0] is None:  # as in `gradient`
        return
    first, *others = call.per_token_scale
    is_mx = first.dtype == torch.float8_e8m0fnu or given.dtype_name("per_token_scale_dtype") == E8M0
    if not is_mx or first.ndim != 2 or first.shape[1] % 2:
        return
    call.per_token_scale, call.had_flat_scales = [first.unflatten(1, (first.shape[1] // 2, 2)), *others], True
    if call.antiquant_scale and all(t.ndim == 3 and t.shape[1] == first.shape[1] for t in call.antiquant_scale):
        call.antiquant_scale = [t.unflatten(1, (t.shape[1] // 2, 2)).mT for t in call.antiquant_scale]


_FIRST = f"const aclTensorList* x, const aclTensorList* weight, {_lists(*_SCALING)}"
_V4 = (
    f"{_FIRST}, {_lists('per_token_scale')}, groupListOptional, {_lists(*ACTIVATION)}, int64_t splitItem, "
    "int64_t groupType, int64_t groupListType, int64_t actType"
)
_V5 = f"{_V4}, const aclIntArray* tuningConfigOptional"
_OUT = f"const aclTensorList* out, {_lists(*FURTHER_OUTPUTS)}"
_LISTED = f"{_FIRST}, const aclIntArray* groupListOptional, int64_t splitItem"
_IN_C: dict[str, Any] = {"adapt": _from_c, "private_formats": ("weight",)}


FORMS = (
    Torch(_schema("", "Tensor"), adapt=_from_torch),
    Torch(_schema(".List", "int[]"), adapt=_from_torch, group_ints="group_list"),
    C(f"GroupedMatmulV5({_V5}, {_OUT})", y="out", **_IN_C),
    C(f"GroupedMatmulWeightNz({_V5}, int64_t quantGroupSize, {_OUT})", y="out", tiled="weight", **_IN_C),
    C(f"GroupedMatmulV4({_V4}, {_OUT})", y="out", **_IN_C),
    C(
        f"GroupedMatmulV3({_FIRST}, groupListOptional, int64_t splitItem, int64_t groupType, const aclTensorList* y)",
        **_IN_C,
    ),
    C(
        f"GroupedMatmulV2({_LISTED}, int64_t groupType, const aclTensorList* y)",
        group_ints="groupListOptional",
        **_IN_C,
    ),
    C(f"GroupedMatmul({_LISTED}, const aclTensorList* y)", group_ints="groupListOptional", **_IN_C),
)
