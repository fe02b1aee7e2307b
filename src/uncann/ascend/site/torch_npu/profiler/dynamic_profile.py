"""Profiling that a daemon or a watched file turns on. Servers import this whether or not they use it."""

from uncann.ascend import missing as _missing

__getattr__ = _missing.attribute_hook(__name__)

init, step, start, set_state = (
    _missing.unimplemented(f"{__name__}.{name}", "use torch_npu.profiler.profile")
    for name in ("init", "step", "start", "set_state")
)
