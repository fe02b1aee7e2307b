"""Random numbers on the npu. As on the chip, a generator is a seed and an offset, and each device has one.

An operator moves the offset on, and draws from a CPU generator of its own, seeded from the two. So threads share no
stream, and sixteen bytes are all that a checkpoint keeps. The first operator after seeding draws what the CPU would.
"""

import functools
import itertools
import secrets
import struct
import threading
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from uncann.ascend import findings
from uncann.ascend.device import capture, private, rules, state
from uncann.runtime import hooks

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]

HostGenerator = torch.Generator

_STATE = struct.Struct("=Qq")
_STEP = 4
"""Offsets are multiples of this, as Philox's are."""
_GOLDEN = 0x9E3779B97F4A7C15
"""2^64 over the golden ratio. It is odd, so each step changes the low 32 bits: all that the CPU's seed uses."""

_tokens = itertools.count(0x7ACE << 48, _STEP)
_saved: dict[int, tuple[int, int]] = {}
"""The states that were asked for during a capture, as the latest replay left them.

Such a state exists only in a replay, so the program gets a token in place of its offset, which is the key here.
"""

_lock = threading.Lock()
# A kernel gets another Python object over the same C++ one.
_by_address: "weakref.WeakValueDictionary[int, NPUGenerator]" = weakref.WeakValueDictionary()


class NPUGenerator(HostGenerator):
    """A generator of the npu. PyTorch's C++ takes it for a CPU generator, whose own stream serves a CPU tensor."""

    _cdata: int
    _device: torch.device
    _seed, _offset = HostGenerator().initial_seed(), 0
    device = property(lambda self: self._device)

    def manual_seed(self, seed: int) -> "NPUGenerator":
        super().manual_seed(seed)
        capture.now_or_later(functools.partial(self._set, super().initial_seed(), 0))
        return self

    def _set(self, seed: int, offset: int) -> None:
        self._seed, self._offset = _saved.get(offset, (seed, offset))

    def seed(self) -> int:
        self.manual_seed(seed := secrets.randbits(53))
        return seed

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        self._wait("Generator.get_offset")
        return self._offset

    def _wait(self, name: str) -> None:
        if found := capture.recorder():
            found.wait(name)

    def set_offset(self, offset: int) -> "NPUGenerator":
        _check_offset(offset)
        capture.now_or_later(lambda: self._set(self._seed, offset))
        return self

    def _state(self) -> tuple[int, int]:
        if not (found := capture.recorder()):
            return self._seed, self._offset
        token = next(_tokens)

        def save() -> None:
            _saved[token] = self._seed, self._offset

        save()
        found.add(save)
        return self._seed, token

    def get_state(self) -> Tensor:
        with private.unobserved():
            return torch.frombuffer(bytearray(_STATE.pack(*self._state())), dtype=torch.uint8).clone()

    def set_state(self, new_state: Tensor) -> "NPUGenerator":
        """Restore a state.

        It may also be the seed alone, or the CPU generator's state, as in earlier releases' checkpoints.
        """
        if not isinstance(new_state, Tensor) or new_state.dtype != torch.uint8:
            raise TypeError(f"the state must be a torch.ByteTensor, got {getattr(new_state, 'dtype', type(new_state))}")
        with private.unobserved():
            data = bytes(new_state.cpu().flatten().tolist())
            if len(data) not in (8, _STATE.size):
                first = HostGenerator().set_state(new_state.cpu()).initial_seed()
                data = _STATE.pack(first, _STEP * zlib.crc32(data))
        seed, offset = _STATE.unpack(data.ljust(_STATE.size, b"\0"))
        _check_offset(offset)
        return self.manual_seed(seed).set_offset(offset)

    def clone_state(self) -> "NPUGenerator":
        return _restored(self.device, *self._state())

    def __reduce__(self) -> tuple[Any, ...]:
        self._wait("pickling a Generator")
        return _restored, (self.device, self._seed, self._offset)

    def advance(self) -> tuple[int, int]:
        """Return the seed and the offset for one operator, and move the offset on."""
        if capture.is_planning():
            return self._seed, self._offset
        with _lock:
            self._offset += _STEP
            return self._seed, self._offset - _STEP

    def for_one_operator(self) -> torch.Generator:
        seed, offset = self.advance()
        return HostGenerator().manual_seed((seed + offset // _STEP * _GOLDEN) % 2**64)


def _check_offset(offset: Any) -> None:
    if not isinstance(offset, int) or offset % _STEP or not 0 <= offset < 2**63:
        raise RuntimeError(f"offset must be a multiple of {_STEP}, from 0 to 2^63, got {offset!r}")


def on_device(device: torch.device) -> NPUGenerator:
    generator = NPUGenerator()
    generator._device, _by_address[generator._cdata] = state.device_of(device), generator
    return generator.manual_seed(generator.initial_seed())  # in a capture, anew for each replay


def as_npus(generator: Any) -> NPUGenerator | None:
    """The npu generator that this is another object for, or None for a generator of the CPU."""
    return _by_address.get(generator._cdata)


def _restored(device: torch.device, seed: int, offset: int) -> NPUGenerator:
    return on_device(device).manual_seed(seed).set_offset(offset)


@functools.cache
def defaults() -> tuple[NPUGenerator, ...]:
    """`torch.npu.default_generators`"""
    generators = tuple(on_device(torch.device("npu", index)) for index in range(state.count))
    for generator in generators:
        generator.seed()
    return generators


@functools.cache
def _taking_a_generator(op: Any) -> tuple[Any, int] | None:
    """The overload that takes a generator and is otherwise `op`, or else is `op` itself, and that argument's place."""
    names = [argument.name for argument in op._schema.arguments]
    for other in (op, *(getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())):
        theirs = other._schema.arguments
        if "generator" in (found := [argument.name for argument in theirs]):
            place = found.index("generator")
            rest = [(argument.name, str(argument.type)) for argument in theirs if argument.name != "generator"]
            is_alike = theirs[place].kwarg_only and rest == [(a.name, str(a.type)) for a in op._schema.arguments]
            if other is op or (is_alike and "generator" not in names):
                return other, place
    return None


class _Supplying(TorchDispatchMode):
    """A mode for an operator that takes no generator: the random operators that it calls get one."""

    def __init__(self, default: NPUGenerator) -> None:
        super().__init__()
        self.default = default

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = functools.partial(draw, self.default, op) if is_random(op) else op
        return run(*args, **kwargs or {})


def is_random(op: Any) -> bool:
    """Whether an operator draws random numbers. The CPU's attention has the tag, but no dropout."""
    return torch.Tag.nondeterministic_seeded in op.tags and "flash_attention_for_cpu" not in op.name()


def draw(default: NPUGenerator, op: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a random operator on host tensors, with the generator that it was given or else with `default`."""
    # Dropout takes none either, but is too common for the mode's cost.
    if op is torch.ops.aten.native_dropout.default and 0 < args[1] < 1 and args[2] is not False:
        kept = torch.empty_like(args[0], dtype=torch.bool).bernoulli_(1 - args[1], generator=default.for_one_operator())
        return args[0].mul(kept).mul_(1 / (1 - args[1])), kept
    if (taking := _taking_a_generator(op)) is None:
        with _Supplying(default):
            return private.cpu_kernel(op)(*args, **kwargs)
    op, place = taking
    given = (args[place] if place < len(args) else kwargs.get("generator")) or default
    ours = default if capture.is_planning() else as_npus(given)  # so that a CPU generator stays as it is, too
    if ours is None:
        findings.found(rules.GENERATOR, "Expected a 'npu' device type for generator but found 'cpu'")
    generator = given if ours is None else ours.for_one_operator()
    if place < len(args):
        return op(*args[:place], generator, *args[place + 1 :], **kwargs)
    return op(*args, **kwargs | {"generator": generator})


def _on_the_cpu(kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    for value in (*args, *kwargs.values()):
        if isinstance(value, HostGenerator) and as_npus(value) is not None:
            findings.found(rules.GENERATOR, "Expected a 'cpu' device type for generator but found 'npu'")
    return kernel.call_boxed(keys, *args, **kwargs)


@functools.cache
def watch_the_cpus_draws() -> None:
    """Report an npu generator in a CPU operator.

    That slows those, so it waits until a program makes such a generator.
    """
    library = private.lasting_library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of overriding a kernel
        for op in private.aten_operators("CPU"):
            if any(argument.name == "generator" for argument in op._schema.arguments):
                kernel = functools.partial(_on_the_cpu, torch.library.get_kernel(op, "CPU"))
                library.impl(op, kernel, "CPU", with_keyset=True)


def drawing(op: Any, index: int) -> Callable[..., Any]:
    return functools.partial(draw, defaults()[index], op)


def state_for_kernel(device: torch.device) -> tuple[int, int]:
    """Like `seed_for_kernel`, but gives the npu's own seed and offset, as the vendor does. They are never both 0."""
    if not (hooks.run_on_host and device.type == "cpu"):
        return seed_for_kernel(device), 0
    generator = defaults()[state.current()]
    seed, offset = found if any(found := generator.advance()) else generator.advance()
    return (seed + 2**63) % 2**64 - 2**63, offset


def seed_for_kernel(device: torch.device) -> int:
    """A seed for an operator that draws inside its kernel, on tensors of this host device.

    It comes from the npu's generator, if there is an npu.
    """
    generator = defaults()[state.current()].for_one_operator() if hooks.run_on_host and device.type == "cpu" else None
    return int(torch.randint(1, 2**62, (), device=device, generator=generator))


def manual_seed(seed: int) -> None:
    defaults()[state.current()].manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for generator in defaults():
        generator.manual_seed(int(seed))


def seed() -> None:
    defaults()[state.current()].seed()


def seed_all() -> None:
    manual_seed_all(defaults()[0].seed())


def initial_seed() -> int:
    return defaults()[state.current()].initial_seed()


def get_rng_state(device: Any = "npu") -> Tensor:
    return defaults()[state.index_of(device)].get_state()


def set_rng_state(new_state: Tensor, device: Any = "npu") -> None:
    defaults()[state.index_of(device)].set_state(new_state)


def get_rng_state_all() -> list[Tensor]:
    return [generator.get_state() for generator in defaults()[: state.device_count()]]


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for index, new_state in enumerate(new_states):
        set_rng_state(new_state, index)
