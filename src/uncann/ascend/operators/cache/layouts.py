"""Which layout a paged cache has, for operators that take both."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from uncann.ascend.contract import Operands
from uncann.ascend.operators.cache.paged import STRIP_BYTES, nz_pages
from uncann.ascend.operators.format.labels import Format, format_of
from uncann.ascend.settings import ASCEND_910B
from uncann.runtime.checks import either

INDICES = (torch.int32, torch.int64)
_ELEMENTS_910B = ("float16", "bfloat16", "int8")
_ELEMENTS = (*_ELEMENTS_910B, "float32", "uint8", "int16", "uint16", "int32", "uint32")
_ELEMENTS_950 = (*_ELEMENTS, "hifloat8", "float8_e5m2", "float8_e4m3fn")
FP4 = ("float4_e2m1fn_x2", "float4_e1m2fn_x2")

_SHAPES = {
    "ND": "[blocks, block_size, N, D]",
    "NZ": "[blocks, N * D / C, block_size, C]",
    "NHSD": "[blocks, N, block_size, D]",
}


def check_element(given: Operands, role: str, names: Sequence[str]) -> None:
    """`check_dtype`, by the names of types that PyTorch may lack."""
    if (name := given.element_type(role)) not in names:
        raise given.refusal(role, f"dtype must be {either(map(str.upper, names))} on the {given.chip}", name.upper())


def check_elements(given: Operands, role: str, cache: str, also_on_950: Sequence[str] = ()) -> None:
    """Check that tokens have a type that the chip's caches may have, and that their cache has the same."""
    check_element(given, role, _ELEMENTS_910B if given.chip == ASCEND_910B else (*_ELEMENTS_950, *also_on_950))
    if (name := given.element_type(cache)) != (expected := given.element_type(role)):
        raise given.refusal(cache, f"dtype must be that of {given.name(role)}, {expected.upper()}", name.upper())


def pages_of(cache: Tensor, layout: str) -> Tensor:
    return cache if layout == "ND" else nz_pages(cache)


def _problem(given: Operands, widths: Mapping[str, int], layout: str) -> str | None:
    """The first cache that does not have this layout."""
    first = pages_of(given[next(iter(widths))], layout)
    for role, width in widths.items():
        pages = pages_of(given[role], layout)
        if layout == "NZ" and pages.shape[-1] * pages.itemsize != STRIP_BYTES:
            return role
        if (layout != "NZ" and pages.ndim != 4) or (*pages.shape[:2], math.prod(pages.shape[2:])) != (
            *first.shape[:2],
            width,
        ):
            return role
    return None


def fitting(given: Operands, widths: Mapping[str, int], layouts: Sequence[str]) -> list[str]:
    """Those of `layouts` in which the caches, by role, have the same blocks, with tokens of so many elements."""
    given.check_rank((4, 5 if "NZ" in layouts else 4), *widths)
    problems = {layout: _problem(given, widths, layout) for layout in layouts}
    if found := [layout for layout in layouts if problems[layout] is None]:
        return found
    role = [role for role in widths if role in problems.values()][-1]
    expected = f"shape must be {either(_SHAPES[layout] for layout in layouts)}, where N * D is {widths[role]}"
    expected += f" and C is {STRIP_BYTES // given[role].itemsize}" if "NZ" in layouts else ""
    expected += f", with the blocks of {given.name(first)}" if role != (first := next(iter(widths))) else ""
    raise given.refusal(role, expected, list(given[role].shape))


def chosen(layouts: Sequence[str], cache: Tensor) -> str:
    """A cache's layout. Where the shapes fit both ND and NZ, the format of its storage decides."""
    if len(layouts) == 1:
        return layouts[0]
    return "NZ" if format_of(cache) == Format.FRACTAL_NZ else "ND"
