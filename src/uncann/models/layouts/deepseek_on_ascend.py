"""The layers of DeepSeek-V4 that vllm-ascend cannot run quantised. They were read from its 0.35 release."""

import re
from collections.abc import Iterator

from uncann.models.layouts.layout import Choice

_PLAIN = re.compile(r".*\.(compressor\.wkv|compressor\.wgate|indexer\.weights_proj)")
"""It builds these as unquantised layers, which have no place for scales."""


def warnings(choice: Choice, *, grouped_format: str | None) -> Iterator[str]:
    """`grouped_format` is the format in which it arranges the groups of `wo_a` from this layout, if there is one."""
    if not any(reader.model.config.model_type == "deepseek_v4" for reader in choice.readers):
        return
    if plain := sorted({found[1] for found in map(_PLAIN.fullmatch, choice.quantised) if found}):
        advice = "" if choice.given else ": leave them with --skip"
        yield f"vllm-ascend will refuse the output, as it takes {', '.join(plain)} only unquantised{advice}"
    if any(layer.endswith(".wo_a") and choice.recipe_of(layer).weights != grouped_format for layer in choice.quantised):
        yield "vllm-ascend cannot run the output, as it takes wo_a only unquantised, or in FP8 from --layout modelslim"
