"""gpt-oss's layout, which is only read: stacks of MXFP4 experts, and nothing else quantised."""

from collections.abc import Collection
from pathlib import Path

from uncann.models.layouts.layout import Scheme, Source
from uncann.models.recipe import Recipe


class GptOss(Source):
    name = "gpt-oss"
    stacked = True

    def read(self, folder: Path, layers: Collection[str]) -> dict[str, Scheme]:
        """Each stack's scheme. `modules_to_not_convert` is not needed: a module that it names has no codes."""
        stacks = (layer for layer in layers if layer.endswith((".experts.gate_up_proj", ".experts.down_proj")))
        return dict.fromkeys(stacks, Scheme(Recipe("e2m1")))
