"""From the names in a checkpoint to those in the model that uncann runs, whose experts are apart."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from uncann.models import experts, matrices
from uncann.models.fusion import EXPERT
from uncann.models.rehearsal import Destination, Reader, model_classes
from uncann.models.shards import HARMLESS, Shards


class Naming:
    """The model that `load` makes of a configuration, without its weights.

    Attributes:
        model: As transformers builds it, with its experts stacked.
        model_config: The part of the configuration that it takes.
        stacks: Their parameters, each with the name of its module and its order.
        state: The tensors that it has once they are apart.
        tied: Each of those that shares another's values, and that other.
    """

    def __init__(self, config: Any, dtype: torch.dtype = torch.float32) -> None:
        self.config, self.reader = config, Reader(model_classes(config)[0], config, dtype=dtype, quantised=False)
        self.model = self.reader.model
        self.model_config = config if type(self.model.config) is type(config) else config.get_text_config()
        self.stacks, self.survey = experts.orders(self.model), matrices.survey(self.model)
        pairs = self.reader.tied
        self.tied = dict(zip(self._apart(pairs), self._apart(pairs.values()), strict=True))
        self.state = {name: tensor for name, tensor in self.reader.state.items() if name not in self.stacks}
        for name, apart in self.survey.apart.items():
            self.state |= apart.state_dict(prefix=f"{name}.")

    def tensor(self, name: str) -> torch.Tensor:
        """One of `state` or of `stacks`."""
        return self.state[name] if name in self.state else self.reader.state[name]

    def _expert(self, stacks: Sequence[str], index: int, part: str) -> Destination | None:
        """Where there are several stacks, as for ERNIE's text and vision, the experts are numbered through them all."""
        for module, order in (self.stacks[stack] for stack in stacks):
            if index < order.experts:
                return Destination((name,)) if (name := f"{module}.{index}.{part}") in self.state else None
            index -= order.experts
        return None

    def place(self, name: str) -> Destination | None:
        """Where a stored tensor goes. One expert's goes straight to its own layer, and a whole stack to the stack."""
        place, found = self.reader.place(name), EXPERT.fullmatch(name)
        if not place and name in self.state:  # one expert's, under the name that it has here
            return Destination((name,))
        if not found:
            return place
        if not place:  # transformers wants the stack that uncann took apart
            stacks = (self.reader.place(f"{found[1]}.{stack}") for stack in experts.PARTS)
            stack = next((to.parameters[0] for to in stacks if to and to.parameters[0] in self.stacks), None)
            return self._expert([stack], int(found[2]), found[3]) if stack else None
        if place.converter and (first := place.parameters[0]) in self.stacks:
            source = place.converter.source_patterns.index(place.pattern)
            return self._expert(place.parameters, int(found[2]), self.stacks[first][1].parts[source])
        return place

    def targets(self, name: str) -> list[str]:
        """The tensors of `state` that a stored one fills."""
        return self._apart(place.parameters) if (place := self.place(name)) else []

    def _apart(self, parameters: Iterable[str]) -> list[str]:
        found: list[str] = []
        for parameter in parameters:
            module, order = self.stacks.get(parameter, (None, None))
            found += [f"{module}.{part}" for part in order.names()] if order else [parameter]
        return found

    def layers(self, layer: str) -> list[str]:
        """The linear layers that a stored one becomes. Several share out its rows, in this order."""
        names = [name.removesuffix(".weight") for name in self.targets(f"{layer}.weight")]
        is_stack = (place := self.place(f"{layer}.weight")) and place.parameters[0] in self.stacks
        return (
            names
            if names and not is_stack and all(matrices.is_linear(self.survey.modules.get(n)) for n in names)
            else []
        )

    def is_transposed(self, layer: str) -> bool:
        """Whether a stored layer's floats are [in, out], as GPT-2's are."""
        return any(matrices.is_transposed(self.survey.modules[name]) for name in self.layers(layer))

    def matrix_shape(self, layer: str) -> tuple[int, int]:
        """[out, in] of a stored layer that has `layers`."""
        shapes = [matrices.weight_of(self.survey.modules[name]).shape for name in self.layers(layer)]
        place = self.place(f"{layer}.weight")
        merged = len(place.converter.source_patterns) if place and place.converter else 1  # as gate and up may be
        return sum(rows for rows, _ in shapes) // merged, shapes[0][1]

    def shapes(self, names: Iterable[str]) -> dict[str, tuple[int, ...]]:
        """What these stored tensors must be, where that is known before transformers has converted them."""
        places = {name: place for name in names if (place := self.place(name)) and not place.converter}
        return {name: tuple(self.tensor(place.parameters[0]).shape) for name, place in places.items()}

    def holds_floats(self, name: str) -> bool:
        """Whether a stored tensor has a place that is not a mask or a table of integers."""
        return any(self.state[target].is_floating_point() for target in self.targets(name)[:1] if target in self.state)

    def missing(self, names: Iterable[str]) -> list[str]:
        """The tensors that these stored ones leave unfilled."""
        fed = {target for name in names for target in self.targets(name)}
        fed |= {source for copy, source in self.tied.items() if copy in fed}
        optional = self.model._keys_to_ignore_on_load_missing or ()
        absent = (name for name in self.state if name not in fed and name not in self.tied)
        return [name for name in absent if not any(re.search(pattern, name) for pattern in optional)]

    def require(self, shards: Shards) -> None:
        """Check that an unquantised checkpoint has every tensor, in its shape."""
        shards.require_names(self.missing(shards.entries))
        shards.require(self.shapes(shards.entries))

    def unused(self, names: Iterable[str]) -> list[str]:
        """Those stored tensors that are no part of the model, nor of a tower beside it, nor known to be left over."""
        known = self.model._keys_to_ignore_on_load_unexpected or ()
        unused = [name for name in names if not self.place(name) and not HARMLESS.fullmatch(name)]
        unused = [name for name in unused if not any(re.search(pattern, name) for pattern in known)]
        for model_class in model_classes(self.config)[1:] if unused else ():
            whole = Reader(model_class, self.config)
            known = whole.model._keys_to_ignore_on_load_unexpected or ()
            unused = [name for name in unused if not whole.place(name) and not any(re.search(p, name) for p in known)]
        return unused
