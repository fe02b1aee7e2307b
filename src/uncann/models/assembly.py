"""Putting a model of any architecture together from a checkpoint's tensors. Packed matrices never exist as floats."""

import itertools
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from uncann.models import matrices
from uncann.models.naming import Naming
from uncann.models.patching import install
from uncann.models.reading import CONFIG, blaming
from uncann.models.recipe import Recipe
from uncann.models.rehearsal import Destination, converted, moves_rows
from uncann.mx.tensor import MXTensor, wrap


class Assembly:
    """Give it every tensor, under its stored name, through `add` or `add_packed`. Then `finish` returns the model.

    Names are converted as transformers converts them. A tensor that has no place is passed over: see `naming.unused`.
    """

    def __init__(self, folder: Path, config: Any, dtype: torch.dtype, device: torch.device) -> None:
        with blaming(folder / CONFIG):
            self.naming = Naming(config, dtype)
        self.folder, self.device, self._dtypes = folder, device, self.naming.model._get_dtype_plan(dtype)
        self._floats: dict[str, Tensor] = {}
        self._packed: dict[str, tuple[MXTensor, Recipe]] = {}
        self._waiting: dict[str, list[tuple[str, Destination, Tensor]]] = {}
        self._waiting_packed: dict[str, list[tuple[str, Destination, MXTensor, Recipe]]] = {}

    def _dtype(self, name: str) -> torch.dtype:
        """Some tensors stay float32 in a model of 16 bits."""
        kept = (dtype for pattern, dtype in self._dtypes.items() if re.search(pattern.replace("*", ".*"), name))
        return next(kept, self.naming.tensor(name).dtype)

    def _check_shape(self, name: str, found: torch.Size, wanted: torch.Size) -> None:
        if found != wanted:
            raise ValueError(
                f"cannot load {self.folder}: by its config, {name} must be {tuple(wanted)}, got {tuple(found)}"
            )

    def _convert(self, sources: list[tuple[str, Destination, Tensor]]) -> dict[str, Tensor]:
        with blaming(f"{sources[0][0]} of {self.folder}"):
            return converted(self.naming.model, sources)

    def _put(self, name: str, tensor: Tensor) -> None:
        naming = self.naming
        self._check_shape(name, tensor.shape, naming.tensor(name).shape)
        tensor = tensor.to(self.device, self._dtype(name))
        if name in naming.stacks:
            module, order = naming.stacks[name]
            self._floats |= {f"{module}.{part}": view for part, view in order.cut(order.upright(tensor)).items()}
        else:
            self._floats[name] = tensor

    def add(self, name: str, tensor: Tensor) -> None:
        """A tensor that is not packed, as it is stored."""
        if (place := self.naming.place(name)) and place.converter:
            self._waiting.setdefault(place.parameters[0], []).append((name, place, tensor))
        elif place:
            self._put(place.parameters[0], tensor)

    def add_packed(self, name: str, weight: MXTensor, recipe: Recipe) -> None:
        """A packed matrix, [out, in], or a stack of them, [experts, out, in], even if the model's floats are [in, out].

        `name` is that of the floats that it stands for: "h.0.mlp.c_fc.weight", "layers.0.mlp.experts.gate_up_proj".
        """
        if not (place := self.naming.place(name)):
            return
        if not moves_rows(place.converter):
            raise ValueError(f"cannot load {self.folder}: {name} must not be quantised, as transformers reshapes it")
        self._waiting_packed.setdefault(place.parameters[0], []).append((name, place, weight.to(self.device), recipe))
        if not place.converter:
            self._share_out(place.parameters[0])

    def _share_out(self, target: str) -> None:
        """Share out the rows of what has come for one parameter, as they would be if they were floats."""
        sources = self._waiting_packed.pop(target)
        name, place, weight, recipe = sources[0]
        if target in self._waiting or any(other != recipe for *_, other in sources):
            raise ValueError(
                f"cannot load {self.folder}: the layers that make {target} must all be quantised like {name}"
            )

        def pieces(part: str) -> dict[str, Tensor]:
            stored = [(name, place, getattr(weight, part).view(torch.uint8)) for name, place, weight, _ in sources]
            made = self._convert(stored) if place.converter else {target: stored[0][2]}
            if target not in self.naming.stacks:
                return made
            module, order = self.naming.stacks[target]
            self._check_shape(name, weight.shape, order.upright(self.naming.tensor(target)).shape)
            return {f"{module}.{part}": view for part, view in order.cut(made[target]).items()}

        codes, scales = pieces("codes"), pieces("scales")
        for layer in codes:
            piece = wrap(codes[layer].contiguous(), scales[layer].contiguous(), weight.fmt)
            self._put_packed(layer.removesuffix(".weight"), piece, recipe)

    def _put_packed(self, layer: str, weight: MXTensor, recipe: Recipe) -> None:
        modules = self.naming.survey.modules
        if matrices.is_linear(modules.get(layer)) and not matrices.hindrance(layer, modules):
            self._check_shape(f"{layer}.weight", weight.shape, matrices.weight_of(modules[layer]).shape)
            self._packed[layer] = (weight, recipe)
        else:  # its module needs floats, and gets them as it would in transformers
            self._put(f"{layer}.weight", matrices.decoded(weight, recipe))

    def _compute_buffers(self) -> None:
        """As transformers does once it has loaded a model: rotary frequencies and masks are computed, not stored."""
        model = self.naming.model
        for module in model.modules():
            module._is_hf_initialized = False
            for parameter in module.parameters(recurse=False):
                parameter._is_hf_initialized = True
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        with torch.random.fork_rng(devices=[]):
            model.initialize_weights()

    def _fill(self) -> None:
        modules, tied = self.naming.survey.modules, self.naming.tied
        tensors: dict[str, Tensor] = {}
        for name, tensor in self._floats.items():
            owner, _, last = name.rpartition(".")
            is_parameter = last in modules[owner]._parameters
            tensors[name] = nn.Parameter(tensor, tensor.is_floating_point()) if is_parameter else tensor
        for name, other in (*((source, twin) for twin, source in tied.items()), *tied.items()):
            if other in tensors and name.removesuffix(".weight") not in self._packed:
                tensors.setdefault(name, tensors[other])
        for name, tensor in tensors.items():
            owner, _, last = name.rpartition(".")
            setattr(modules[owner], last, tensor)

    def finish(self) -> Any:
        """Patched, as by `patch`."""
        model, survey = self.naming.model, self.naming.survey
        for target in list(self._waiting_packed):
            self._share_out(target)
        while self._waiting:
            for name, tensor in self._convert(self._waiting.popitem()[1]).items():
                self._put(name, tensor)
        self._compute_buffers()
        self._fill()
        quantised: dict[str, nn.Module] = dict(survey.apart)
        unfilled = {f"{layer}.weight" for layer in self._packed}
        for layer, (weight, recipe) in self._packed.items():
            module: Any = survey.modules[layer]
            module.weight = nn.Parameter(module.weight.to(self._dtype(f"{layer}.weight")))
            quantised[layer] = matrices.packed(module, weight, recipe)
        parameters = (module.named_parameters(name, recurse=False) for name, module in survey.modules.items())
        absent = (name for name, tensor in itertools.chain.from_iterable(parameters) if tensor.is_meta)
        if missing := sorted(set(absent) - unfilled):
            raise ValueError(f"cannot load {self.folder}: it lacks {len(missing)} of its tensors, such as {missing[0]}")
        install(model, quantised)
        return model.to(self.device).eval()
