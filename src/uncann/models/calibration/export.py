"""Calibrated weights under the names, and with the rows in the order, that a checkpoint stores."""

import collections
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from uncann.models import matrices
from uncann.models.calibration.calibrator import Calibrator, fallback_warnings
from uncann.models.loading import describe, load_pretrained
from uncann.models.naming import Naming
from uncann.models.patching import chosen_layers
from uncann.models.recipe import Recipe
from uncann.models.shards import Shards
from uncann.mx.tensor import MXTensor, wrap


def _keys(matrix: Tensor) -> list[bytes]:
    return [row.tobytes() for row in matrix.cpu().contiguous().view(torch.uint8).numpy()]


def _changed_on_loading(name: str) -> ValueError:
    advice = "leave the layers that read it with --skip"
    return ValueError(f"cannot smooth {name}, as transformers changes it as it loads: {advice}")


class Export:
    """The model is loaded whole and calibrated at once, and every rank ends with all the codes."""

    def __init__(
        self,
        shards: Shards,
        stored: Iterable[str],
        recipe: Recipe,
        device: torch.device,
        calibrator: Calibrator,
        text: str | None,
    ) -> None:
        def prepare() -> tuple[Any, list[str]]:
            model, tokenizer, _ = load_pretrained(shards.folder, shards.float_dtype, device)
            return model, [] if text is None else calibrator.read(model, tokenizer, text, recipe)

        model, self.warnings = calibrator.ranks.each(prepare)
        naming, layers = Naming(describe(shards.folder).config), chosen_layers(model, recipe)
        self._layers = {layer: [name for name in naming.layers(layer) if name in layers] for layer in stored}
        written = {name for names in self._layers.values() for name in names}
        layers = {name: layer for name, layer in layers.items() if name in written}
        self._floats = {name: matrices.weight_of(layer) for name, layer in layers.items()}
        self._weights, smoothing, warnings = calibrator.quantise(model, layers, recipe)
        smoothed = {name: (model.get_parameter(name), new) for name, new in smoothing.parameters(model)}
        targets = {name: found[0] for name in shards.entries if len(found := naming.targets(name)) == 1}
        self._norms = {name: smoothed[target] for name, target in targets.items() if target in smoothed}
        if lost := smoothed.keys() - targets.values():
            raise _changed_on_loading(min(lost))
        unused = (layer for layer, names in self._layers.items() if not names)
        self.warnings += warnings + fallback_warnings(dict.fromkeys(unused, "the model does not call it"))

    def other(self, name: str, stored: Tensor) -> Tensor:
        """What becomes of a tensor that is not quantised. Only the norms that were smoothed change."""
        if name not in self._norms:
            return stored
        old, new = (tensor.detach().cpu() for tensor in self._norms[name])
        if not torch.equal(old, stored.to(old.dtype)):
            raise _changed_on_loading(name)
        return (stored * (new.float() / old.float()).nan_to_num(1)).to(stored.dtype)  # it may be finer than the model's

    def weight(self, layer: str, stored: Tensor) -> MXTensor | None:
        """transformers splits, joins and reorders rows as it loads, so each is found again by its values."""
        if not (names := self._layers[layer]):
            return None
        floats = torch.cat([self._floats[name] for name in names]).cpu()
        weight = MXTensor.cat([self._weights[name] for name in names]).to("cpu")
        if torch.equal(floats, stored := stored.to(floats.dtype)):
            return weight
        places: dict[bytes, collections.deque[int]] = collections.defaultdict(collections.deque)
        for row, key in enumerate(_keys(floats)):  # equal rows keep their order
            places[key].append(row)
        if None in (rows := [places[key].popleft() if places[key] else None for key in _keys(stored)]):
            raise ValueError(f"cannot calibrate {layer}, as transformers changes it as it loads: leave it with --skip")
        order = torch.tensor(rows)
        return wrap(weight.codes.view(torch.uint8)[order], weight.scales[order], weight.fmt)
