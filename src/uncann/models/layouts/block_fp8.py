"""DeepSeek-V4's layout, which is only read: MXFP4 experts, and elsewhere FP8 with a scale for each 128 x 128 tile.

A scale that is a power of two serves every MX block of its tile, so those layers are MXFP8 exactly. Other models'
"fp8" checkpoints are read too, if their scales are such.
"""

from collections.abc import Collection
from pathlib import Path
from types import MappingProxyType

from uncann.models.fusion import experts_of
from uncann.models.layouts.layout import Scheme, Source, expect
from uncann.models.reading import CONFIG, read_json
from uncann.models.recipe import Recipe


class BlockFP8(Source):
    name = "deepseek"
    scales = ("scale", "weight_scale_inv")
    code_dtypes = MappingProxyType({"e4m3": ("F8_E4M3",), "e2m1": ("I8", "U8")})
    scale_dtypes = ("F8_E8M0", "U8", "F32")

    def read(self, folder: Path, layers: Collection[str]) -> dict[str, Scheme]:
        settings = read_json(folder / CONFIG)
        description = settings["quantization_config"]
        subject = "an fp8 checkpoint is MX only if its"
        if (found := description.get("scale_fmt")) != "ue8m0":
            raise ValueError(f"{subject} scales are powers of two, so scale_fmt must be 'ue8m0', got {found!r:.40}")
        expect("fmt", description.get("fmt", "e4m3"), "e4m3")
        expect("activation_scheme", description.get("activation_scheme", "dynamic"), "dynamic")
        expect("moe_quant_algo", description.get("moe_quant_algo"), None)
        implied = "fp4" if settings.get("model_type") == "deepseek_v4" else "fp8"
        experts = settings.get("expert_dtype") or description.get("expert_dtype") or implied
        expect("expert_dtype", experts, "fp4", "fp8")
        # Its activations are FP8 throughout, and their scales are rounded up to a power of two.
        fp8 = Scheme(Recipe("e4m3", "e4m3", "rceil"), tuple(description["weight_block_size"]))
        fp4 = Scheme(Recipe("e2m1", "e4m3", "rceil"))
        return {layer: fp4 if experts == "fp4" and experts_of(layer) else fp8 for layer in layers}
