"""A call on host views, kept to be made later on the same memory, and how its results come to exist before that.

Their layouts come from a fake kernel, or from a trial of the call in which stand-ins take whatever it writes.
"""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils import _pytree

from uncann.ascend.device import capture, generators, memory, pages, private

_SMALL = 1 << 16
"""The size up to which a storage's stand-in has its values, which may be counters or indices. A larger is zeros."""

# These only allocate, or say where a tensor lies.
_WITHOUT_WORK = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_WITHOUT_WORK |= {"resize_", "resize_as_", "_resize_output_", "is_set_to"}
_READ_ON_THE_HOST = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select"}
_COPIES = {"copy_", "_to_copy", "_foreach_copy_"}
_NEVER_INDEXING = {"_to_copy", "clone", "cat", "stack", "sum", "cumsum", "zeros_like", "ones_like", "full_like"}
_PLAIN = {Tensor, type(None), bool, int, float, str}


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in _leaves(values) if isinstance(leaf, Tensor)]


def _leaves(value: Any) -> list[Any]:
    """`tree_leaves`, which is too slow for each step of each replay, with a short cut for what operators pass."""
    kind = type(value)
    if kind in _PLAIN:
        return [value]
    if kind not in (tuple, list, dict):
        return _pytree.tree_leaves(value)
    return [leaf for each in (value.values() if kind is dict else value) for leaf in _leaves(each)]


def _key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return (
        tensor.stride(),
        tensor.storage_offset(),
        tensor.untyped_storage().nbytes(),
        tensor.is_conj(),
        tensor.is_neg(),
    )


def _described(value: Any) -> str:
    return f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)


class Step:
    """A recorded call.

    `function` is called on the same tensors each time, and its results are copied into `results`.
    """

    def __init__(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any, results: Any = None) -> None:
        self.name, self._function, self._args, self._kwargs = name, function, args, kwargs
        self._grad_enabled = torch.is_grad_enabled()
        self._results = [
            (place, kept.detach() if isinstance(kept, Tensor) else kept)
            for place, kept in enumerate(_leaves(results))
            if kept is not None
        ]
        tensors = _tensors((args, kwargs, self._results))
        self._memory = [(tensor, tensor.untyped_storage(), tensor.untyped_storage().nbytes()) for tensor in tensors]
        self.written: list[tuple[Tensor, torch.Size, Callable[[], Any]]] = []
        """Each view that the step writes, with its shape and a weak reference to its npu storage."""
        self.held: list[Any] = []

    def check_memory(self) -> None:
        for tensor, storage, nbytes in self._memory:
            if storage.nbytes() < nbytes:
                memory.check_within(f"a tensor that an NPUGraph gives {self.name}", tensor, storage)

    def __call__(self) -> None:
        self.check_memory()
        with private.as_in_a_kernel(self._grad_enabled):
            try:
                results = _leaves(self._function(*self._args, **self._kwargs))
            finally:
                self._check_written()
            for place, kept in self._results:
                self._keep(kept, results[place])

    def _check_written(self) -> None:
        resized = [(view, shape, storage()) for view, shape, storage in self.written if view.shape != shape]
        for view, _, storage in resized:
            if storage is not None:
                memory.point(storage, view.untyped_storage())  # which may have moved
        if resized:
            raise RuntimeError(self._changed(f"shape {tuple(resized[0][1])}", _described(resized[0][0])))

    def _keep(self, kept: Any, new: Any) -> None:
        if not isinstance(kept, Tensor) or not isinstance(new, Tensor):
            is_same = type(kept) is type(new) and kept == new
        elif is_same := kept.shape == new.shape and kept.dtype == new.dtype:
            if _layout(kept) == _layout(new) and not new._is_zerotensor():  # elements may overlap, or be packed
                target = kept.untyped_storage()
                ctypes.memmove(target.data_ptr(), new.untyped_storage().data_ptr(), target.nbytes())
            else:
                kept.copy_(new)
        if not is_same:
            raise RuntimeError(self._changed(_described(kept), _described(new)))

    def _changed(self, before: str, now: str) -> str:
        why = "An NPUGraph cannot hold a shape or a number that depends on values"
        return f"{self.name} must give {before}, as when it was captured, but gave {now}. {why}"


class DeferredCall:
    """A call that is not to run now.

    `storages` has the npu storage of each host view, and `op` is None for a function.
    """

    def __init__(
        self, name: str, op: Any, args: Any, kwargs: Any, written: list[Tensor], storages: Mapping[int, Any]
    ) -> None:
        self.name, self.op, self.args, self.kwargs = name, op, args, kwargs
        self.written, self.storages = written, storages
        self.base = op._opname if op is not None and op.namespace == "aten" else ""
        self.tensors = _tensors((args, kwargs))

    def _has_tag(self, tag: torch.Tag) -> bool:
        return self.op is not None and tag in self.op.tags

    def _is_on_host(self, tensor: Tensor) -> bool:
        return _key(tensor) not in self.storages

    def _depends_on_values(self) -> bool:
        if self.base == "index":
            return any(index.dtype in (torch.bool, torch.uint8) for index in self.tensors[1:])
        return self._has_tag(torch.Tag.dynamic_output_shape) and self.kwargs.get("output_size") is None

    def _takes_any_values(self) -> bool:
        """Whether the operator is one of PyTorch's, and is given nothing that could be an index."""
        if self._has_tag(torch.Tag.pointwise) or self.base in _NEVER_INDEXING:
            return True
        return bool(self.base) and all(t.is_floating_point() or t.is_complex() for t in self.tensors)

    def _only_writes(self, recorder: capture.Recorder) -> bool:
        """Whether the operator's schema alone says what it returns.

        Another library's operator still has its fake kernel check it, but not in an update, which precedes each replay.
        """
        arguments, returns = self.op._schema.arguments, self.op._schema.returns
        is_in_place = self.base.endswith("_") and len(returns) == 1 and returns[0].alias_info is not None
        is_trusted = not any(each.is_out for each in arguments) if self.base else recorder.is_update
        return is_in_place or (is_trusted and not returns)

    def _with(self, function: Callable[..., Any], stand_in: Callable[[Tensor], Tensor]) -> Any:
        """Call `function` on stand-ins. Returns the results, and each tensor with its stand-in."""
        pairs = {id(tensor): (tensor, stand_in(tensor)) for tensor in self.tensors}
        args, kwargs = _pytree.tree_map_only(Tensor, lambda tensor: pairs[id(tensor)][1], (self.args, self.kwargs))
        return function(*args, **kwargs), pairs

    def _adopt(self, results: Any, pairs: Mapping[int, tuple[Tensor, Tensor]], *, keeps_values: bool) -> Any:
        """The results of a call on stand-ins, as they would be for the real tensors."""
        originals = {id(other): real for real, other in pairs.values()}
        storages = {_key(other): real.untyped_storage() for real, other in pairs.values()}

        def adopted(result: Tensor) -> Tensor:
            if id(result) in originals:
                return originals[id(result)]
            if result.layout != torch.strided or result.is_quantized or result.is_nested:
                raise NotImplementedError(f"{self.name}: uncann's npu device has only dense, unquantized tensors")
            if (storage := storages.get(_key(result))) is None:
                storage = result.untyped_storage()
                if not keeps_values:
                    storage = _zeros(storage.nbytes())
                storages[_key(result)] = storage
            return private.tensor_on(storage, None, result)

        with private.unobserved():
            for view in self.written:
                if (other := pairs[id(view)][1]).shape != view.shape:  # an `out` that was resized
                    if (storage := view.untyped_storage()).nbytes() < (nbytes := other.untyped_storage().nbytes()):
                        storage.resize_(nbytes)
                    private.point_at(view, storage, other)
            return _pytree.tree_map_only(Tensor, adopted, results)

    def _faked(self) -> Any:
        with private.faking() as fake:
            found = self._with(self.op, fake)
        return self._adopt(*found, keeps_values=False)

    def _tried(self, function: Callable[..., Any], *, keeps_values: bool) -> Any:
        scratch = {_key(view): _scratch(view.untyped_storage()) for view in self.written}

        def stand_in(tensor: Tensor) -> Tensor:
            if (storage := scratch.get(_key(tensor))) is None:
                return tensor
            return private.tensor_on(storage, None, tensor).requires_grad_(tensor.requires_grad)

        with private.unobserved():
            found = self._with(function, stand_in)
        return self._adopt(*found, keeps_values=keeps_values)

    def _planned(self, recorder: capture.Recorder, function: Callable[..., Any]) -> tuple[Any, bool]:
        """The call's results, and whether they have their values."""
        if self.op is not None and self._only_writes(recorder):
            return self.args[0] if self.op._schema.returns else None, False
        ways: list[Callable[[], Any]] = []
        if self.op is not None and not self._depends_on_values():
            ways = [self._faked]
            if self._takes_any_values():  # a fake kernel may differ from the CPU's in strides, and even in dtypes
                ways.insert(0, functools.partial(self._tried, function, keeps_values=False))
        for way in ways:
            try:
                return way(), False
            except (capture.Refused, torch.OutOfMemoryError):
                raise
            except Exception:  # the last way raises the eager call's error
                continue
        _rehearse(recorder)
        return self._tried(function, keeps_values=True), not self.written

    def _fix_host_tensors(self, recorder: capture.Recorder, waits: bool) -> tuple[Any, Any]:
        """The arguments for later, with a copy of each CPU tensor that counts as a number.

        A CPU tensor without dimensions is a number to any operator but a copy. Others are read at each replay.
        """

        def fixed(tensor: Tensor) -> Tensor:
            if not self._is_on_host(tensor):
                return tensor
            is_written = any(tensor is view for view in self.written)
            if not (tensor.ndim or is_written or (self.base in _COPIES and not waits)):
                return tensor.detach().clone()
            if waits and not is_written and not tensor.is_inference():
                recorder.checks.append(functools.partial(_check_unchanged, self.name, tensor, tensor._version))
            return private.tensor_on(tensor.untyped_storage(), None, tensor)

        if not any(map(self._is_on_host, self.tensors)):
            return self.args, self.kwargs
        with private.unobserved():
            return _pytree.tree_map_only(Tensor, fixed, (self.args, self.kwargs))

    def defer(self, recorder: capture.Recorder, function: Callable[..., Any], *, waits: bool, to_host: bool) -> Any:
        """Record the call, and return its results, which have no values yet.

        `waits` is false for a copy with `non_blocking`.
        """
        to_host = to_host and self.base == "_to_copy"
        waits = waits and not (self.base in _COPIES and len(self.args) > 2 and self.args[2])
        on_host = any(self._is_on_host(tensor) and (tensor.ndim or self.base in _COPIES) for tensor in self.tensors)
        if self.base in _WITHOUT_WORK:
            with capture.running(), private.unobserved():
                results = function(*self.args, **self.kwargs)
                for tensor in () if self.written else _tensors(results):
                    recorder.own[_key(tensor)] = storage = tensor.untyped_storage()
                    pages.clear(storage)
            return results
        if (
            self.base in _READ_ON_THE_HOST
            or (waits and to_host)
            or (not recorder.is_capture and ((waits and on_host) or self.op is None or self._depends_on_values()))
        ):
            recorder.wait("a copy to the CPU without non_blocking" if to_host else self.name)
            return function(*self.args, **self.kwargs)

        with capture.running(planning=True):
            results, has_values = self._planned(recorder, function)
        step = Step(self.name, function, *self._fix_host_tensors(recorder, waits), new := self._new(results))
        step.held = [storage for storage in self.storages.values() if not memory.is_owned(storage)]
        options = (*self.args, *self.kwargs.values())
        step.held += [generators.as_npus(each) for each in options if isinstance(each, generators.HostGenerator)]
        for view in self.written:
            if not self._is_on_host(view):
                step.written.append((view, view.shape, weakref.ref(self.storages[_key(view)])))
        recorder.own.update((_key(tensor), tensor.untyped_storage()) for tensor in _tensors(new))
        if recorder.is_capture and not has_values and all(_key(view) in recorder.own for view in self.written):
            recorder.unrehearsed.append(step)
        recorder.checks.append(step.check_memory)
        recorder.add(step)
        return results

    def _new(self, results: Any) -> list[Any]:
        """Each result, with None for one that lies in an argument's memory."""
        given = set(map(_key, self.tensors))
        return [None if isinstance(each, Tensor) and _key(each) in given else each for each in _leaves(results)]


def by_address(name: str, task: Callable[[], None], addresses: Iterable[int]) -> Step:
    """A step for a task that knows its memory only by pointers.

    The memory of npu tensors is kept alive, and must not move.
    """
    hosts = [(host, host.data_ptr(), host.nbytes()) for host in map(memory.keep, addresses) if host is not None]

    def run() -> None:
        if any(host.data_ptr() != address or host.nbytes() < nbytes for host, address, nbytes in hosts):
            raise memory.FreedStorageError(
                f"the tensors that an NPUGraph gives {name} must not be resized, but one was"
            )
        task()

    return Step(name, run, (), {})


def _zeros(nbytes: int) -> UntypedStorage:
    pages.clear(storage := torch.empty(nbytes, dtype=torch.uint8, device="cpu").untyped_storage())
    return storage


def _scratch(storage: UntypedStorage) -> UntypedStorage:
    return storage.clone() if storage.nbytes() <= _SMALL else _zeros(storage.nbytes())


def _rehearse(recorder: capture.Recorder) -> None:
    """Give the graph's own tensors likely values, for a call that has to run. Nothing else is written."""
    for step in recorder.unrehearsed:
        with contextlib.suppress(Exception):  # the replay will raise it, unless the values were to blame
            step()
    recorder.unrehearsed.clear()


def _check_unchanged(name: str, tensor: Tensor, version: int) -> None:
    if tensor._version != version:
        raise capture.Refused(f"the CPU tensor that {name} read must not change while an NPUGraph captures, but did")
