"""Sparse attention over the 8-bit cache that the prolog writes by tiles."""

from collections.abc import Iterator

import torch
from torch import Tensor

from uncann.ascend.contract import C, Operands, Outputs, Sample, Spec, Torch, normal, vendor
from uncann.ascend.operators.latent import elements
from uncann.ascend.operators.latent import sparse_attention as plain
from uncann.ascend.operators.latent import sparse_steps as steps
from uncann.ascend.operators.latent.sequences import Chosen, gather
from uncann.ascend.operators.latent.sparse_steps import LATENT, ROPE
from uncann.ascend.operators.quant.codes import decode
from uncann.ascend.status import TILING

_TILE, _LARGEST_BLOCK = 128, 16
_SCALE_BYTES = 4 * LATENT // _TILE


def _in_c(version: str, further: str) -> C:
    return C(
        f"KvQuantSparseFlashAttention{version}(query, key, value, sparseIndices, keyDequantScaleOptional, "
        f"valueDequantScaleOptional, blockTableOptional, {plain.C_LENGTHS}, {further}double scaleValue, "
        f"int64_t keyQuantMode, int64_t valueQuantMode, {plain.C_OPTIONS}, int64_t quantScaleRepoMode, "
        "int64_t tileSize, int64_t ropeHeadDim, attentionOut)",
        **plain.C_NAMES,
    )


@vendor(
    Torch(
        "npu_kv_quant_sparse_flash_attention(Tensor query, Tensor key, Tensor value, Tensor sparse_indices, "
        "float scale_value, int key_quant_mode, int value_quant_mode, *, Tensor? key_dequant_scale=None, "
        f"Tensor? value_dequant_scale=None, {plain.SEQUENCES}, {plain.OPTIONS}, int quant_scale_repo_mode=1, "
        "int tile_size=128, int rope_head_dim=64, int? key_dtype=None, int? value_dtype=None, Tensor? sinks=None)"
        " -> Tensor",
        **plain.NAMES,
    ),
    _in_c("", ""),
    _in_c("V2", "sinksOptional, "),
)
class KvQuantSparseFlashAttention(steps.SparseAttentionBase):
    """`npu_sparse_flash_attention` over keys that the prolog has written with `kv_cache_quant_mode=3`.

    A head of `query` is 512 latent values and then 64 rotary ones. A token of `key` is 656 bytes: 512 quantised values,
    64 rotary ones in the dtype of `query`, and a float32 scale for each 128 of the first. The 512 times their scales,
    rounded to the dtype of `query`, serve as both key and value. So only the dtype of `value` counts, and the two
    `*_dequant_scale`, which the vendor reserves, are not read. The output has heads of 512. With `rope_head_dim=0`,
    both tensors lack their rotary part.

    `key` is int8. The 950 also takes E4M3, and hifloat8 as uint8 with `torch_npu.hifloat8` as `key_dtype` and
    `value_dtype`. Both `*_quant_mode` and `attention_mode` must be 2, and `quant_scale_repo_mode` and `tile_size` keep
    their defaults. `sparse_block_size` is at most 16.

    ```python
    scales = torch.full((1, 4, 1, 4), 0.5).view(torch.int8)
    kv = torch.cat([torch.ones(1, 4, 1, 512), torch.zeros(1, 4, 1, 128), scales], -1).char().npu()
    query, indices = torch.randn(1, 1, 2, 576).half().npu(), torch.tensor([[[[2, 0]]]]).int().npu()
    out = torch_npu.npu_kv_quant_sparse_flash_attention(query, kv, kv, indices, 0.04, 2, 2, attention_mode=2)
    assert out.eq(0.5).all()
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/KvQuantSparseFlashAttentionKernelNpuOpApi.cpp",
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_kv_quant_sparse_flash_attention.md",
        "vllm-ascend: csrc/attention/kv_quant_sparse_flash_attention",
    )

    value: Tensor
    key_quant_mode: int
    value_quant_mode: int
    attention_mode: int
    key_dequant_scale: Tensor | None = None
    value_dequant_scale: Tensor | None = None
    quant_scale_repo_mode: int = 1
    tile_size: int = _TILE
    rope_head_dim: int = ROPE
    key_dtype: int | None = None
    value_dtype: int | None = None

    def plan(self, given: Operands) -> Outputs:
        self.check_forward(given, _LARGEST_BLOCK)
        self.kind = elements.check_pair(given, "key", "value")
        options = {"key_quant_mode": [2], "value_quant_mode": [2], "quant_scale_repo_mode": [1], "tile_size": [_TILE]}
        for role, choices in (options | {"rope_head_dim": [ROPE, 0]}).items():
            given.check_option(role, choices, status=TILING)
        self.check_head_size(given, LATENT + self.rope_head_dim, "query")
        self.check_head_size(given, LATENT + 2 * self.rope_head_dim + _SCALE_BYTES, "key")
        return {"attention": Spec((*self.query.shape[:-1], LATENT), self.query.dtype)}

    def stored(self, tile: Chosen) -> tuple[list[Tensor], Tensor | None]:
        stored, dtype = gather(self.key, tile.slots)[:, None], self.query.dtype
        tiles = decode(stored[..., :LATENT], self.kind).unflatten(-1, (-1, _TILE))
        latent = tiles.mul_(stored[..., -_SCALE_BYTES:].view(torch.float32)[..., None]).flatten(-2).to(dtype)
        return [latent, latent, stored.view(dtype)[..., LATENT // 2 : -_SCALE_BYTES // 2]], None

    def compute(self, attention: Tensor) -> None:
        self.attend(self.query.split(LATENT, -1), attention)

    @staticmethod
    def samples() -> Iterator[Sample]:
        parts = (normal(4, 1, LATENT) * 20).char(), normal(4, 1, ROPE), torch.rand(4, 1, 4) / 20
        key = torch.cat([part.view(torch.int8) for part in parts], -1)
        call = {role: value for role, value in steps.sample().items() if "rope" not in role} | steps.sample_lengths()
        call |= {"query": normal(2, 2, LATENT + ROPE), "key": key, "value": key, "layout_key": "TND"}
        call |= {"key_quant_mode": 2, "value_quant_mode": 2, "attention_mode": 2}
        yield Sample(call)
        yield Sample(call, key=parts[0], refused=(TILING, "key"))
