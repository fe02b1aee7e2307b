"""The base class of the vendor's tests."""

import contextlib
import os
import random
import unittest
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from torch_npu.testing.common_utils import set_npu_device
from uncann.ascend.missing import attribute_hook

__all__ = ["TestCase", "run_tests"]
__getattr__ = attribute_hook(__name__)

_SEED = 666
_ARRAYS = (torch.Tensor, np.ndarray, np.generic)


def _on_host(value: Any) -> torch.Tensor:
    return value.detach().cpu() if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _holds_arrays(value: Any) -> bool:
    if isinstance(value, list | tuple | Mapping):
        return any(map(_holds_arrays, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, _ARRAYS)


def _are_inexact(x: Any, y: Any) -> bool:
    return all(isinstance(v, int | float) for v in (x, y)) and any(isinstance(v, float) for v in (x, y))


class TestCase(unittest.TestCase):
    precision = 1e-5
    """How far apart `assertEqual` lets floats be."""
    exact_dtype = False
    maxDiff = None
    npu_device: str

    def __init__(self, method_name: str = "runTest", *, methodName: str | None = None) -> None:
        super().__init__(methodName or method_name)

    @classmethod
    def setUpClass(cls) -> None:
        cls.npu_device = set_npu_device()

    def setUp(self) -> None:
        seed = int(text) if (text := os.environ.get("SEED", "")).isdecimal() else _SEED
        torch.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)

    def _require(self, condition: Any, finding: str, message: str | None) -> None:
        if not condition:
            self.fail(f"{finding}: {message}" if message else finding)

    def _alike(self, x: torch.Tensor, y: torch.Tensor, message: str | None) -> None:
        self._require(x.shape == y.shape, f"the shapes differ, {tuple(x.shape)} and {tuple(y.shape)}", message)
        self._require(torch.equal(_wide(x).isnan(), _wide(y).isnan()), "the NaNs are in different places", message)

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """Compare two results within a tolerance p, which is `prec16` for float16 and otherwise `prec`.

        It fails if more than the share p of the elements miss a relative error of p, and more than that share miss an
        absolute error of p. bfloat16 must be `allclose` at `prec16`.
        """
        if isinstance(x, list | tuple) and isinstance(y, list | tuple):
            self._require(len(x) == len(y), f"the lengths differ, {len(x)} and {len(y)}", message)
            for pair in zip(x, y, strict=True):
                self.assertRtolEqual(*pair, prec, prec16, auto_trans_dtype, message)
            return
        if isinstance(x, torch.Tensor) and isinstance(y, list | tuple):
            y = torch.tensor(y, dtype=x.dtype)
        elif isinstance(y, torch.Tensor) and isinstance(x, list | tuple):
            x = torch.tensor(x, dtype=y.dtype)
        x, y = _on_host(x), _on_host(y)
        x = x.to(y.dtype) if auto_trans_dtype else x
        self._require(x.dtype == y.dtype, f"the dtypes differ, {x.dtype} and {y.dtype}", message)
        self._alike(x, y, message)
        if x.dtype == torch.bfloat16:
            close = torch.allclose(x, y, rtol=prec16, atol=prec16, equal_nan=True)
            self._require(close, f"the values are not within {prec16}", message)
            return
        p = prec16 if x.dtype == torch.float16 else prec
        x, y = _wide(x), _wide(y)
        error = torch.where((x == y) | x.isnan(), 0, (x - y).abs())
        relative = (error / torch.maximum(x.abs(), y.abs())).nan_to_num(nan=torch.inf).where(error > 0, 0)
        misses = min(int((relative > p).sum()), int((error > p).sum()))
        self._require(misses <= p * x.numel(), f"{misses} of {x.numel()} values are not within {p}", message)

    def assertEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        prec: Any = None,
        message: Any = None,
        allow_inf: bool | None = None,
        exact_dtype: bool | None = None,
        *,
        msg: Any = None,
    ) -> None:
        """Compare values, also tensors and arrays, whose dtypes may differ unless `exact_dtype`.

        Numbers may be `prec` apart.

        Equal infinities pass, unless `allow_inf` is given as False.
        """
        x, y = (v.tolist() if isinstance(v, torch.TypedStorage | torch.UntypedStorage) else v for v in (x, y))
        rules = allow_inf, self.exact_dtype if exact_dtype is None else exact_dtype
        if isinstance(prec, str):  # unittest's third argument
            prec, message = None, prec
        prec, message = self.precision if prec is None else prec, message or msg
        if isinstance(x, _ARRAYS) or isinstance(y, _ARRAYS) or _are_inexact(x, y):
            if rules[1] and isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor):
                self._require(x.dtype == y.dtype, f"the dtypes differ, {x.dtype} and {y.dtype}", message)
            scalar = isinstance(x, int | float) or isinstance(y, int | float)
            x, y = (_on_host(value).squeeze() if scalar else _on_host(value) for value in (x, y))
            self._alike(x, y, message)
            self._require(allow_inf is not False or not _wide(x).isinf().any(), "a value is infinite", message)
            whole = not any(t.is_floating_point() or t.is_complex() for t in (x, y))
            x, y = (t.long() if whole else _wide(t) for t in (x, y))
            far = (x != y) & ((x - y).abs() > prec)
            self._require(
                not far.any(), f"{int(far.sum())} of {far.numel()} values are more than {prec} apart", message
            )
        elif (_holds_arrays(x) or _holds_arrays(y)) and isinstance(x, Mapping) and isinstance(y, Mapping):
            super().assertEqual(set(x), set(y), message)
            for key in x:
                self.assertEqual(x[key], y[key], prec, message, *rules)
        elif isinstance(x, list | tuple) and isinstance(y, list | tuple):
            self._require(len(x) == len(y), f"the lengths differ, {len(x)} and {len(y)}", message)
            for first, second in zip(x, y, strict=True):
                self.assertEqual(first, second, prec, message, *rules)
        else:
            super().assertEqual(x, y, message)

    def assertAlmostEqual(
        self, x: Any, y: Any, places: int | None = None, msg: Any = None, delta: Any = None, allow_inf: Any = None
    ) -> None:
        if not (_holds_arrays(x) or _holds_arrays(y) or isinstance(x, list | tuple)):
            with contextlib.suppress(self.failureException):  # unittest also knows complex numbers and times
                return super().assertAlmostEqual(x, y, places, msg, delta)
        return self.assertEqual(x, y, 10**-places if places else delta, msg, allow_inf)

    def assertNotEqual(self, x: Any, y: Any, prec: Any = None, message: Any = None, *, msg: Any = None) -> None:  # type: ignore[override]
        if isinstance(prec, str):
            prec, message = None, prec
        if not (_holds_arrays(x) or _holds_arrays(y)):
            return super().assertNotEqual(x, y, message or msg)
        try:
            self.assertEqual(x, y, prec, exact_dtype=False)
        except self.failureException:
            return None
        return self._require(False, "the values are equal", message or msg)

    def assertTensorsSlowEqual(self, x: torch.Tensor, y: torch.Tensor, prec: Any = None, message: Any = "") -> None:
        self.assertEqual(x, y, prec, message, exact_dtype=True)

    def assertExpectedInline(self, actual: str, expect: str, skip: int = 0) -> None:
        """Compare two strings. The test's source is never rewritten, so `skip` has no frames to count."""
        self.assertMultiLineEqual(expect, actual)

    def assertObjectIn(self, obj: Any, iterable: Iterable[Any]) -> None:
        self._require(any(obj is item for item in iterable), f"{obj!r} is not among them", None)

    def assertNotWarn(self, call_fn: Callable[[], Any], msg: str = "") -> None:
        with warnings.catch_warnings(record=True, action="always") as caught:
            call_fn()
        self._require(not caught, f"it warned: {[str(warning.message) for warning in caught]}", msg)

    def assertWarns(self, call_fn: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """The vendor's assertion, which takes a function and a message. With a kind of warning, it is unittest's."""
        if isinstance(call_fn, tuple) or (isinstance(call_fn, type) and issubclass(call_fn, Warning)):
            return super().assertWarns(call_fn, *args, **kwargs)
        with super().assertWarns(Warning, msg=args[0] if args else kwargs.get("msg")):
            return call_fn()


def run_tests() -> None:
    """Run the tests of the main module."""
    unittest.main()
