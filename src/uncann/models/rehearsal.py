"""What transformers will do with a checkpoint's tensors, found on models without weights.

It renames, splits and merges tensors as it loads them, and differently for each class that can load the folder. It
looks for quantised layers under the names that result.
"""

import copy
import re
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from uncann.models.matrices import decoder_prefixes

CANNOT_LOAD = "transformers cannot load the output"
"""How every warning of that kind begins."""
_MAPPINGS = ("CAUSAL_LM", "MULTIMODAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ")
_BY_ROWS = {"Chunk", "Split", "Concatenate", "Interleave", "PermuteForRope"}
"""The steps of transformers' converters that move whole rows."""


class Destination(NamedTuple):
    """Where a stored tensor goes."""

    parameters: tuple[str, ...]
    converter: Any = None
    """What splits, merges or reorders it on the way."""
    pattern: str | None = None
    """Which of the converter's sources it is."""


def moves_rows(converter: object) -> bool:
    """Whether all that a converter does, if there is one, suits codes and scales too."""
    steps = getattr(converter, "operations", ())
    return all(type(step).__name__ in _BY_ROWS and getattr(step, "dim", 0) == 0 for step in steps)


def converted(model: Any, sources: Sequence[tuple[str, Destination, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """What transformers' converter makes of these stored tensors, which have one destination."""
    from transformers.core_model_loading import dot_natural_key

    first = sources[0][1]
    converter = copy.deepcopy(first.converter)
    for name, place, tensor in sorted(sources, key=lambda source: dot_natural_key(source[0])):
        converter.add_tensor(first.parameters[0], name, place.pattern, tensor)
    made = converter.convert(first.parameters[0], model=model, config=model.config)
    return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}


class Reader:
    """One of transformers' classes, as it stands when a checkpoint is about to be read into it.

    With `quantised`, that is a compressed-tensors checkpoint, for which transformers replaces some modules.
    """

    def __init__(
        self, model_class: Any, config: Any, *, dtype: torch.dtype | None = None, quantised: bool = True
    ) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter
        from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

        config = copy.deepcopy(config)
        if model_class.config_class is config.sub_configs.get("text_config"):
            config = config.get_text_config()
        with torch.device("meta"):
            self.model = model = model_class._from_config(config, **{"dtype": dtype} if dtype else {})
            for name, module in list(model.named_modules()):
                patch = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__)
                if quantised and patch and "compressed-tensors" in patch["quantization_methods"]:
                    model.set_submodule(name, patch["module_name"](config.get_text_config()))
        self.state: dict[str, torch.Tensor] = model.state_dict()
        self.modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
        transforms = get_model_conversion_mapping(model)
        self.converters = [item for item in transforms if isinstance(item, WeightConverter)]
        self._renamings = [item for item in transforms if not isinstance(item, WeightConverter)]
        self._places: dict[str, Destination | None] = {}

    def _find(self, name: str) -> Destination | None:
        from transformers.core_model_loading import rename_source_key

        prefix = self.model.base_model_prefix
        target, pattern = rename_source_key(name, self._renamings, self.converters, prefix, self.state)
        if target not in self.state:
            return Destination((name,)) if name in self.state else None
        if pattern is None:
            return Destination((target,))
        converter = next(item for item in self.converters if pattern in item.source_patterns)
        first, *others = converter.target_patterns
        return Destination((target, *(target.replace(first, other) for other in others)), converter, pattern)

    def place(self, name: str) -> Destination | None:
        """Where a stored tensor goes, or None if this class does not use it."""
        if name not in self._places:
            self._places[name] = self._find(name)
        return self._places[name]

    def fed_by(self, names: Iterable[str]) -> set[str]:
        """The parameters that these stored tensors fill."""
        return {parameter for name in names if (place := self.place(name)) for parameter in place.parameters}

    def owner(self, parameter: str) -> nn.Module | None:
        return self.modules.get(parameter.rpartition(".")[0])

    @cached_property
    def linears(self) -> dict[str, nn.Linear]:
        return {name: module for name, module in self.modules.items() if isinstance(module, nn.Linear)}

    @cached_property
    def tied(self) -> dict[str, str]:
        """Each parameter that shares another's values, and that other."""
        return dict(self.model.all_tied_weights_keys)

    @cached_property
    def decoders(self) -> tuple[str, ...]:
        return decoder_prefixes(self.model)

    def missing(self, names: Collection[str]) -> list[str]:
        """The parameters and stored buffers that would be left as they were initialised."""
        fed = self.fed_by(names)
        fed |= {source for copy, source in self.tied.items() if copy in fed}
        fed |= {copy for copy, source in self.tied.items() if source in fed}
        optional = self.model._keys_to_ignore_on_load_missing or ()
        stored = (*self.model.named_parameters(), *self.model.named_buffers())
        absent = (name for name, _ in stored if name in self.state and name not in fed)
        return sorted(name for name in absent if not any(re.search(pattern, name) for pattern in optional))

    def needs_weight_attribute(self, layers: Iterable[str]) -> bool:
        """Whether the initialiser, which also runs after loading, reads `weight` of one of these linear layers."""
        weights = {layer: layer._parameters.pop("weight") for layer in {self.linears[name] for name in layers}}
        try:
            for module in self.modules.values():
                module._is_hf_initialized = False  # type: ignore[assignment]
            with torch.device("meta"):
                self.model.initialize_weights()
        except AttributeError:
            return True
        except RuntimeError:  # it wants values, which this model lacks
            return False
        finally:
            for layer, weight in weights.items():
                layer._parameters["weight"] = weight
        return False


def auto_classes(config_class: type) -> list[Any]:
    """The classes that the auto classes choose for generating text. That of a causal language model is first."""
    mappings = (getattr(transformers, f"MODEL_FOR_{name}_MAPPING") for name in _MAPPINGS)
    found = [mapping[config_class] for mapping in mappings if config_class in mapping]
    return found[::-1] if found and found[0].__name__ == "Emu3ForCausalLM" else found  # it finds no tensor of Emu3's


def model_classes(config: Any) -> list[Any]:
    """Those, and the ones that the configuration names."""
    found = auto_classes(type(config))
    module = found[0].__module__.rpartition(".")[0] if found else None
    named = (getattr(transformers, str(name), None) for name in config.architectures or () if found)
    found += [kind for kind in named if getattr(kind, "__module__", "").rpartition(".")[0] == module]
    return [kind for kind in dict.fromkeys(found) if hasattr(kind, "_from_config")]
