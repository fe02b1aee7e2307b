"""The results of the inference operator without its work, which a graph's capture allocates ahead."""

from collections.abc import Iterator

import torch
from torch import Tensor

from uncann.ascend.contract import Operands, Outputs, Placeholder, Sample, Torch, VendorOperator, normal, vendor
from uncann.ascend.operators.attention.inference import LAYOUTS
from uncann.ascend.operators.attention.layouts import PAGED, sizes_of
from uncann.ascend.operators.quant.codes import NIBBLES
from uncann.ascend.status import INVALID

_NAME = "_npu_fused_infer_attention_score"
_RESULTS = {name: getattr(torch, name) for name in ("float16", "bfloat16", "int8", "float8_e4m3fn", "float8_e5m2")}


@vendor(
    Torch(
        f'{_NAME}_infer_output(Tensor query, Tensor value, *, str input_layout="BSH", Tensor? quant_scale2=None, '
        "Tensor? block_table=None, int num_heads=1, int num_key_value_heads=0, bool softmax_lse_flag=False, "
        "Tensor? query_rope=None) -> (Tensor, Tensor)",
        heads="num_heads",
    ),
    Torch(
        f"{_NAME}_v2_infer_output(Tensor query, Tensor value, *, int? query_dtype=None, int? value_dtype=None, "
        'str input_layout="BSH", Tensor? quant_scale_out=None, Tensor? block_table=None, int num_query_heads=1, '
        "int num_key_value_heads=0, bool return_softmax_lse=False, Tensor? query_rope=None, int? out_dtype=None) "
        "-> (Tensor, Tensor)",
        heads="num_query_heads",
        quant_scale2="quant_scale_out",
        softmax_lse_flag="return_softmax_lse",
    ),
)
class FusedInferAttentionScoreOutput(VendorOperator):
    """Two tensors for the `out` of `npu_fused_infer_attention_score.out`, from those of its arguments that shape them.

    They hold zeros here, and are not initialised on the chip.

    ```python
    query, key, value = torch.randn(3, 1, 4, 128).half().npu()
    out = torch_npu._npu_fused_infer_attention_score_infer_output(query, value)
    torch_npu.npu_fused_infer_attention_score.out(query, key, value, out=out)
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/FusedInferAttentionScoreKernelNpuOpApi.cpp",
        "op-plugin: op_plugin/ops/opapi/FusedInferAttentionScoreV2KernelNpuOpApi.cpp",
    )

    query: Tensor
    value: Tensor
    input_layout: str
    quant_scale2: Tensor | None
    block_table: Tensor | None
    heads: int
    num_key_value_heads: int
    softmax_lse_flag: bool
    query_rope: Tensor | None
    query_dtype: int | None = None
    value_dtype: int | None = None
    out_dtype: int | None = None

    def plan(self, given: Operands) -> Outputs:
        given.check_option("input_layout", LAYOUTS)
        given.check_between("heads", 1, 2**32)
        given.check_between("num_key_value_heads", 0, self.heads)
        layout, output_layout = self.input_layout.partition("_")[0], self.input_layout.rpartition("_")[2]
        if self.block_table is not None:
            given.check_rank((3, 5), "value")
        is_packed = self.value.dtype == torch.int32 or given.dtype_name("value_dtype") in NIBBLES
        value = sizes_of(
            given,
            "value",
            layout if self.block_table is None else PAGED[self.value.ndim],
            heads=self.num_key_value_heads or self.heads,
            packing=2 * self.value.itemsize if is_packed else 1,
        )
        query = sizes_of(given, "query", layout, heads=self.heads)
        rows = query._replace(width=1).shape("TND" if "T" in layout else "BNSD")
        return {
            "attention_out": Placeholder(query._replace(width=value.width).shape(output_layout), self._dtype(given)),
            "softmax_lse": Placeholder(rows if self.softmax_lse_flag else (0,), torch.float32),
        }

    def _dtype(self, given: Operands) -> torch.dtype:
        if self.quant_scale2 is None and self.query.itemsize > 1:
            return self.query.dtype
        if self.out_dtype is not None:
            return given.choose_dtype("out_dtype", _RESULTS | {"hifloat8": torch.uint8})
        if self.quant_scale2 is not None:
            return torch.int8
        return torch.float16 if self.query_rope is None else self.query_rope.dtype

    def compute(self, attention_out: None, softmax_lse: None) -> None:
        """Do nothing: neither result is computed."""

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield Sample(query=normal(2, 3, 16), value=normal(2, 5, 8), heads=2, softmax_lse_flag=True)
        yield Sample(query=normal(2, 3, 16), value=normal(2, 5, 9), heads=2, refused=(INVALID, "value"))
