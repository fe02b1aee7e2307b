"""Ascend code, without the Ascend: the npu device and the vendor's packages. Nothing happens until `install`."""

import importlib
import os
import sys
import warnings

from uncann.ascend import environment, settings

__all__ = ["install"]


def _transformers_has_looked() -> bool:
    detect = getattr(sys.modules.get("transformers.utils.import_utils"), "is_torch_npu_available", None)
    return hasattr(detect, "cache_info") and detect.cache_info().currsize > 0  # type: ignore[union-attr]


def install(
    chip: str | None = None, device: str | None = None, devices: int | None = None, *, strict: bool | None = None
) -> None:
    """Give this process, and those that it starts, the npu device, `torch_npu` and the vendor's other packages.

    This is what `uncann run` does, from inside a program. Call it before importing anything that looks for an NPU. It
    cannot be undone, but a further call may change `chip` and `strict`.

    Args:
        chip: "Ascend950" or "Ascend910B". The default is `UNCANN_CHIP`, or else "Ascend950".
        device: "cpu" or "cuda": what computes for the npu. The default is `UNCANN_DEVICE`, or else "cpu".
        devices: How many npu devices there are. The default is `UNCANN_DEVICES`, or `LOCAL_WORLD_SIZE`, or else 1.
        strict: Whether a call that the chip would refuse raises an error. Otherwise it runs, and is reported as a
            finding. The default is `UNCANN_STRICT`, or else False.
    """
    if strict is not None and not isinstance(strict, bool):
        raise TypeError(f"strict must be True, False or None, got {strict!r}")
    variables = environment.variables(chip, device, devices)
    variables |= {} if strict is None else {"UNCANN_STRICT": str(int(strict))}
    if (loaded := sys.modules.get("torch_npu")) is not None:
        if not environment.is_ours(getattr(loaded, "__file__", None)):
            raise RuntimeError(
                f"another torch_npu is already imported, {loaded!r}: call install() before it and before torch, "
                "or start the program with `uncann run`"
            )
        for name, wanted, actual in (("device", device, settings.backing()), ("devices", devices, settings.devices())):
            if wanted is not None and str(wanted) != str(actual):
                raise ValueError(f"{name} must stay {actual!r} now that the npu device exists, got {wanted!r}")
        os.environ.update(variables)
        environment.announce_change()
        return
    if notice := environment.shadowing():
        warnings.warn(notice, stacklevel=2)
    if _transformers_has_looked():
        message = "transformers has already looked for an NPU, and remembers finding none: call install() earlier"
        warnings.warn(message, stacklevel=2)

    before = dict(os.environ)
    os.environ.update(variables)
    sys.path.insert(0, str(environment.SITE))
    try:
        importlib.import_module("torch_npu")
    except ValueError:  # a setting that this machine cannot serve, found before anything was registered
        sys.path.remove(str(environment.SITE))
        for name in variables:
            os.environ.pop(name)
        os.environ.update(before)
        raise
