"""`Stored`: an MX checkpoint's quantised layers as `MXTensor`s, whichever tool wrote them and whatever the model.

A layer is quantised if it has codes or scales. The description must agree, and says in what formats.
"""

import collections
import contextlib
import copy
import dataclasses
import reprlib
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from uncann.models import layouts
from uncann.models.layouts import transforms
from uncann.models.layouts.layout import Scheme, Source
from uncann.models.reading import read_json
from uncann.models.recipe import Recipe
from uncann.models.shards import FLOAT_DTYPES, HeaderEntry, Shards
from uncann.mx.formats import BLOCK, FORMATS, NAN_SCALE
from uncann.mx.tensor import MXTensor, wrap
from uncann.runtime.checks import either

_BLOCKS, _SCALES = "_blocks", "_scales"
"""What the names of a stack's codes and scales end in."""


class Layer(NamedTuple):
    recipe: Recipe
    shape: tuple[int, ...]
    """Of its values: [rows, width], or for a stack [experts, rows, width]."""
    codes: str
    scales: str
    block: tuple[int, int]


class Stored:
    """An MX checkpoint. Opening reads the headers and the description, and refuses all that does not fit.

    Attributes:
        layers: The quantised layers and stacks, by their stored names.
        recorded: The recipe, if uncann wrote one.
        outline: The headers as they would be if nothing were quantised. Its tensors cannot be read.
    """

    def __init__(self, shards: Shards, source: Source) -> None:
        self.shards, self.source = shards, source
        read_json(shards.folder / source.file)  # whose errors name the file themselves
        names = self._candidates()
        with self._describing():
            schemes = source.read(shards.folder, names)
            self._matrices = source.rotations(shards.folder, schemes)
            if not schemes:
                raise ValueError("it quantises none of the model's linear layers")
            if stray := next((name for name in names if name not in schemes), None):
                raise ValueError(f"it does not quantise {stray}, which has codes or scales")
        self.recorded = layouts.read_recipe(shards.folder)
        self.layers = {name: self._layer(name, scheme) for name, scheme in schemes.items()}
        self.outline = self._outline()

    @contextlib.contextmanager
    def _describing(self) -> Iterator[None]:
        path = self.shards.folder / self.source.file
        try:
            yield
        except ValueError as error:
            raise ValueError(f"cannot load {path}: {error}") from error
        except Exception as error:  # a field that is absent or of another type, or a pattern that does not compile
            raise ValueError(f"cannot load {path}: it is damaged ({type(error).__name__}: {error})") from error

    def _refusal(self, name: str, fault: str) -> ValueError:
        return ValueError(f"cannot load {self.shards.folder / self.shards.entries[name].file}: {fault}")

    def _candidates(self) -> list[str]:
        entries, found = self.shards.entries, set()
        for name, entry in entries.items():
            layer, _, part = name.rpartition(".")
            is_codes = part in self.source.codes.values() and (part != "weight" or entry.dtype not in FLOAT_DTYPES)
            is_scales = part in self.source.scales and len(entry.shape) > 1  # norms and mHC have a vector "scale"
            if self.source.stacked:
                found |= {name.removesuffix(end) for end in (_BLOCKS, _SCALES) if name.endswith(end)}
            elif is_codes or is_scales:
                found.add(layer)
        return sorted(found)

    def _recipe(self, name: str, described: Recipe) -> Recipe:
        """A layer's recipe. The description says what a layer is quantised to. A recorded recipe adds how."""
        described = dataclasses.replace(described, rotate=True) if name in self._matrices else described
        for field in ("weights", "activations", "rotate") if self.recorded else ():
            if getattr(self.recorded, field) != getattr(described, field):
                path, what = self.shards.folder / layouts.RECIPE, "rotation" if field == "rotate" else "formats"
                raise ValueError(f"{path} must agree with {self.source.file}, but they differ on {name}'s {what}")
        return self.recorded or described

    def _layer(self, name: str, scheme: Scheme) -> Layer:
        source, entries, recipe = self.source, self.shards.entries, self._recipe(name, scheme.recipe)
        if source.stacked:
            codes, scales = name + _BLOCKS, name + _SCALES
        else:
            spellings = [f"{name}.{part}" for part in source.scales]
            codes, scales = f"{name}.{source.codes[recipe.weights]}", next(filter(entries.get, spellings), spellings[0])
        self.shards.require_names([codes, scales])
        for part, allowed in ((codes, source.code_dtypes[recipe.weights]), (scales, source.scale_dtypes)):
            if (dtype := entries[part].dtype) not in allowed:
                raise self._refusal(part, f"by {source.file}, {part} must be {either(allowed)}, got {dtype}")

        shape, block = entries[codes].shape, scheme.block
        if len(shape) != (4 if source.stacked else 2) or 0 in shape or (source.stacked and shape[-1] != BLOCK // 2):
            form = f"[experts, rows, blocks, {BLOCK // 2}]" if source.stacked else "a matrix"
            raise self._refusal(codes, f"{codes} must be {form}, and not empty, got {shape}")
        *experts, rows, size = (*shape[:2], shape[2] * shape[3]) if source.stacked else shape
        width = size * 8 // FORMATS[recipe.weights].bits
        if len(block) != 2 or not all(type(side) is int and side > 0 for side in block) or block[1] % BLOCK:
            with self._describing():
                raise ValueError(f"a scale must serve rows and whole blocks of {BLOCK}, got {reprlib.repr(block)}")
        if (found := entries[scales].shape) != (expected := (*experts, -(-rows // block[0]), -(-width // block[1]))):
            raise self._refusal(scales, f"for codes of {shape}, {scales} must be {expected}, got {found}")
        if width % (multiple := BLOCK if recipe.rotate else 2 if recipe.activations == "e2m1" else 1):
            need = "its rotation" if recipe.rotate else "FP4 activations"
            raise self._refusal(codes, f"for {need}, {name}'s width must be a multiple of {multiple}, got {width}")
        return Layer(recipe, (*experts, rows, width), codes, scales, block)

    def _outline(self) -> Shards:
        """The headers as they would be if nothing were quantised.

        A tensor too many in a layer, such as a zero point, would mean that the codes stand for something else.
        """
        parts = {part for layer in self.layers.values() for part in (layer.codes, layer.scales)}
        parts |= {*self._matrices.values(), *(f"{name}.weight_shape" for name in self.layers)}
        outline = copy.copy(self.shards)
        outline.entries = {name: entry for name, entry in self.shards.entries.items() if name not in parts}
        for name, entry in outline.entries.items():
            parent, _, part = name.rpartition(".")
            is_inside = (parent in self.layers and part != "bias") or parent.rpartition(".")[0] in self.layers
            if is_inside or entry.dtype.startswith(("F8", "F6", "F4")):
                raise self._refusal(name, f"it holds {name}, which is no part of an MX layer by {self.source.file}")
        outline.check_unquantised()
        for name, layer in self.layers.items():
            file, (*experts, rows, width) = self.shards.entries[layer.codes].file, layer.shape
            if experts and name in outline.entries:
                raise self._refusal(name, f"it holds {name} beside {layer.codes}")
            plain = HeaderEntry(file, "BF16", (*experts, width, rows) if experts else layer.shape)
            outline.entries[name if experts else f"{name}.weight"] = plain
        return outline

    def check_left(self, linears: Collection[str]) -> None:
        """Check that none of these linear layers, by their stored names, rotates its input without being quantised."""
        with self._describing():
            left = sorted(name for name in linears if name not in self.layers)
            for name in self.source.rotations(self.shards.folder, left):
                raise ValueError(f"transform_config must rotate only quantised layers' inputs, but has {name} too")

    def _exponents(self, name: str, scales: Tensor) -> Tensor:
        if scales.dtype == torch.float32:
            # A positive power of two has no bit set outside its exponent field, which is biased as E8M0 is.
            bits = scales.view(torch.int32)
            if (bits & ~0x7F800000).any() or not bits.all():
                raise self._refusal(name, f"{name} must hold powers of two for its layer to be MX, but does not")
            scales = (bits >> 23).to(torch.uint8)
        if (scales := scales.view(torch.uint8)).max() == NAN_SCALE:
            raise self._refusal(name, f"{name} holds a NaN")
        return scales

    def _weight(self, layer: Layer, codes: Tensor, scales: Tensor) -> MXTensor:
        scales, (rows, width) = self._exponents(layer.scales, scales), layer.shape[-2:]
        if layer.block != (1, BLOCK):
            tall, wide = min(layer.block[0], rows), min(layer.block[1], width + BLOCK)
            scales = scales[torch.arange(rows) // tall][:, torch.arange(0, width, BLOCK) // wide]
        return wrap(codes.view(torch.uint8).flatten(len(layer.shape) - 1), scales.contiguous(), layer.recipe.weights)

    def read(self, file: str) -> Iterator[tuple[str, Tensor | MXTensor]]:
        """A shard's tensors. A quantised layer comes under its own name, with the shard that has its codes."""
        entries, matrices = self.shards.entries, set(self._matrices.values())
        here = {layer.codes: name for name, layer in self.layers.items() if entries[layer.codes].file == file}
        wanted = collections.defaultdict(set)  # a writer may end a shard between a layer's codes and its scales
        for scales in (self.layers[name].scales for name in here.values()):
            wanted[entries[scales].file].add(scales)
        found = {name: tensor for other, names in wanted.items() for name, tensor in self.shards.read(other, names)}
        sylvester = transforms.hadamard()
        for name, tensor in self.shards.read(file, {*here, *matrices, *self.outline.entries}):
            if name in here:
                layer = self.layers[here[name]]
                yield here[name], self._weight(layer, tensor, found.pop(layer.scales))
            elif name not in matrices:
                yield name, tensor
            elif not torch.equal(tensor.float(), sylvester):
                raise self._refusal(
                    name, f"{name} must be Sylvester's Hadamard matrix of {BLOCK} x {BLOCK}, but is not"
                )
