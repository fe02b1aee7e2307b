"""`torch.npu.FloatTensor` and its kin."""

from typing import Any

import torch

DTYPES = {
    "BFloat16Tensor": torch.bfloat16,
    "BoolTensor": torch.bool,
    "ByteTensor": torch.uint8,
    "CharTensor": torch.int8,
    "DoubleTensor": torch.float64,
    "FloatTensor": torch.float32,
    "HalfTensor": torch.float16,
    "IntTensor": torch.int32,
    "LongTensor": torch.int64,
    "ShortTensor": torch.int16,
}


class _TensorType(type):
    dtype: torch.dtype
    layout, is_npu, is_cuda, is_sparse = torch.strided, True, False, False

    @property
    def __name__(cls) -> str:  # type: ignore[override]
        """The short name. The one that C++ sees is the whole path, by which `Tensor.type` knows the device."""
        return cls.__qualname__

    def __call__(cls, *args: Any, device: Any = None, **kwargs: Any) -> torch.Tensor:
        like = torch.empty(0, dtype=cls.dtype, device="npu" if device is None else device)
        if not like.is_npu:  # type: ignore[attr-defined]
            raise RuntimeError(f"device must be an npu device for torch.npu.{cls.__name__}, got {device}")
        return like.new(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.is_npu and value.dtype == cls.dtype  # type: ignore[attr-defined]


TYPES = {
    name: _TensorType(f"torch.npu.{name}", (), {"dtype": dtype, "__module__": "torch.npu", "__qualname__": name})
    for name, dtype in DTYPES.items()
}
