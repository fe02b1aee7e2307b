"""The base class of the vendor's tests."""

import random
import unittest
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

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


class TestCase(unittest.TestCase):
    precision = 1e-5
    """How far apart `assertEqual` lets floats be."""

    def setUp(self) -> None:
        torch.manual_seed(_SEED)
        np.random.seed(_SEED)
        random.seed(_SEED)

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
        """With p = `prec16` for float16 and else `prec`: fails if more than the share p of the elements miss a relative
        error of p, and more than that share miss an absolute error of p. bfloat16 must be `allclose` at `prec16`.
        """
        if isinstance(x, list | tuple) and isinstance(y, list | tuple):
            self._require(len(x) == len(y), f"the lengths differ, {len(x)} and {len(y)}", message)
            for pair in zip(x, y, strict=True):
                self.assertRtolEqual(*pair, prec, prec16, auto_trans_dtype, message)
            return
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

    def assertEqual(self, x: Any, y: Any, prec: Any = None, message: Any = None, *, msg: Any = None) -> None:  # type: ignore[override]
        """Also for tensors and arrays, whose dtypes may differ. Floats may be `prec` apart."""
        if isinstance(prec, str):  # unittest's third argument
            prec, message = None, prec
        prec, message = self.precision if prec is None else prec, message or msg
        if isinstance(x, _ARRAYS) or isinstance(y, _ARRAYS) or (isinstance(x, float) and isinstance(y, float | int)):
            scalar = isinstance(x, int | float) or isinstance(y, int | float)
            x, y = (_on_host(value).squeeze() if scalar else _on_host(value) for value in (x, y))
            self._alike(x, y, message)
            whole = not any(t.is_floating_point() or t.is_complex() for t in (x, y))
            x, y = (t.long() if whole else _wide(t) for t in (x, y))
            far = (x != y) & ((x - y).abs() > prec)
            self._require(
                not far.any(), f"{int(far.sum())} of {far.numel()} values are more than {prec} apart", message
            )
        elif (_holds_arrays(x) or _holds_arrays(y)) and isinstance(x, Mapping) and isinstance(y, Mapping):
            super().assertEqual(set(x), set(y), message)
            for key in x:
                self.assertEqual(x[key], y[key], prec, message)
        elif isinstance(x, list | tuple) and isinstance(y, list | tuple):
            self._require(len(x) == len(y), f"the lengths differ, {len(x)} and {len(y)}", message)
            for first, second in zip(x, y, strict=True):
                self.assertEqual(first, second, prec, message)
        else:
            super().assertEqual(x, y, message)


def run_tests() -> None:
    """Run the tests of the main module."""
    unittest.main()
