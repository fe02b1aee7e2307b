"""How the tests run Triton's interpreter."""

import dataclasses
import os


def speed_up(monkeypatch):
    """It patches the whole language anew for every call of a helper. Once a launch for each module is enough."""
    from triton.runtime import interpreter

    patched, launch, call = set(), interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    def call_patching_once(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    # Outside debug mode, the overflow checks are computed and thrown away.
    options = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter.interpreter_builder, "options", options)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call_patching_once)


def tiles():
    """UNCANN_TEST_TILES is "large", or a number: every kernel then takes that candidate, with the GPU's own tiles."""
    from uncann.runtime.gpu.settings import forced

    tiles = os.environ.get("UNCANN_TEST_TILES", "large")
    if tiles == "large":
        return forced(large_tiles=True)
    return forced(lambda settings, _: settings.candidates[int(tiles) % len(settings.candidates)])
