"""`npu_hans_encode` and `npu_hans_decode`. The caller chooses their results' sizes, so each is an input too."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import FLOATS, C, Operands, Outputs, Sample, Torch, VendorOperator, like, normal, vendor
from uncann.ascend.device.properties import vector_cores
from uncann.ascend.operators.memory import hans_code
from uncann.ascend.operators.memory.hans_code import HEADER_BYTES, LEAST_PER_CORE, ROW, SYMBOLS
from uncann.ascend.settings import ONLY_910B
from uncann.ascend.status import INVALID, Refusal

_SCHEMAS = "op-plugin: op_plugin/config/op_plugin_functions.yaml"
_BUFFERS = ("pdf", "mantissa", "fixed", "var")
_ENCODED = "Tensor input, bool statistic=False, bool reshuff=False"


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


@contextlib.contextmanager
def _editing(tensor: Tensor) -> Iterator[Tensor]:
    """A context that gives a tensor's bytes to edit, in the order of its elements. Those that are not written stay."""
    own = tensor.contiguous()
    yield _bytes(own)
    if own is not tensor:
        tensor.copy_(own)


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.itemsize


def _check(given: Operands, whole: str) -> None:
    """Check what both operators share. `whole` is the role of the tensor that is not compressed."""
    given.check_dtype(FLOATS, whole)
    given.check_dtype((given[whole].dtype,), "mantissa", "fixed", "var")
    given.check_dtype((torch.int32,), "pdf")
    if given["pdf"].numel() != SYMBOLS:
        raise given.refusal("pdf", f"must have {SYMBOLS} elements", given["pdf"].numel())
    if (count := given[whole].numel()) % ROW or count < LEAST_PER_CORE:
        raise given.refusal(whole, f"must have a multiple of {ROW} elements, and at least {LEAST_PER_CORE}", count)
    if _size(given["mantissa"]) != (wanted := _size(given[whole]) - count):
        raise given.refusal("mantissa", f"must have {wanted} bytes", _size(given["mantissa"]))
    if _size(given["fixed"]) < HEADER_BYTES:
        raise given.refusal("fixed", f"must have at least {HEADER_BYTES} bytes", _size(given["fixed"]))


def _buffers(fixed: int, var: int) -> dict[str, Tensor]:
    """A sample's buffers, for the least input in float16."""
    sizes = {"mantissa": LEAST_PER_CORE // 2, "fixed": fixed, "var": var}
    return {"pdf": torch.arange(SYMBOLS).int(), **{role: torch.zeros(size).half() for role, size in sizes.items()}}


def _in_and_out(**names: str) -> dict[str, Any]:
    return {each: name for role, name in names.items() for each in (role, f"new_{role}")}


def _with_out(*args: Any, out: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Call the inner operator, whose schema shows the writes that torch_npu's one list of results hides."""
    if len(out) != len(_BUFFERS):
        raise Refusal(INVALID, f"out must hold pdf, mantissa, fixed and var, got {len(out)} tensors")
    torch.ops.npu._npu_hans_encode_in_place(*args, **dict(zip(_BUFFERS, out, strict=True)))
    return tuple(out)


@vendor(
    Torch(
        f"npu_hans_encode.out({_ENCODED}, *, Tensor[] out) -> (Tensor, Tensor, Tensor, Tensor)",
        composite=_with_out,
        x="input",
    ),
    Torch(
        f"_npu_hans_encode_in_place({_ENCODED}, *, Tensor(a!) pdf, Tensor(b!) mantissa, Tensor(c!) fixed, "
        "Tensor(d!) var) -> ()",
        private=True,
        returns=(),
        x="input",
        **_in_and_out(**{role: role for role in _BUFFERS}),
    ),
    C(
        "HansEncode(inputTensor, aclTensor* pdfRef, bool statistic, bool reshuff, mantissaOut, fixedOut, varOut)",
        x="inputTensor",
        **_in_and_out(pdf="pdfRef", mantissa="mantissaOut", fixed="fixedOut", var="varOut"),
    ),
)
class HansEncode(VendorOperator):
    """Compresses a float16, bfloat16 or float32 tensor without loss, into `out=(pdf, mantissa, fixed, var)`.

    The input has `n` elements, a multiple of 64 and at least 32768. The last three buffers have its dtype and any
    shape, and only their bytes count. An element's *symbol* is its most significant byte.

    | Buffer | Holds | Size |
    |---|---|---|
    | `pdf` | How often each symbol occurs. It is counted if `statistic` is set, and else only read | 256 of int32 |
    | `mantissa` | The other bytes of each element, as they are | Exactly those |
    | `fixed` | A header, and the coded symbols | At least 512 bytes |
    | `var` | The symbols that did not fit in `fixed`, as they are | With `fixed`, at least `bound` bytes |

    `bound = n + n / 64 + 8448 * cores + 512`, where `cores` is `n // 32768`, but at most the chip's `vector_core_num`.
    Each core codes an equal run of rows of 64 symbols, into an equal share of `fixed`, and the last takes the
    remainders. With `reshuff`, their streams follow one another without gaps, `fixed` alone must have `bound` bytes,
    and `var` is not used. Bytes that hold nothing are not written.

    **The format is the vendor's**, as read from its kernel. It has not been compared with a chip's output.

    1. A symbol becomes its rank by falling `pdf`. A row's width is the bits of its largest rank, and at least 1.
    2. A core has 64 rows of 64 states. For each tile of 64 rows, it shifts each state left by its row's width, and adds
       the rank. Rows that now have more than 16 bits give up their states' low 16. It writes those, and the 64 widths.
    3. It stops before a tile that would leave less than 8576 bytes of its share. It then writes the states, in 16 bits
       each, and the rows' counts of bits, in 32. A share of less than those 8448 bytes stays empty.
    4. The header is int32. It starts with `12138 * cores`, `cores`, and the numbers of all rows, of those in `fixed`,
       and of those in `var`. From word 8 it has each core's bytes in `fixed`, and from word 64 those in `var`.

    **Two things are uncann's.** Symbols with equal counts are ranked by their value, which the kernel leaves to the
    chip's sort. And nearly random symbols can need more than `bound`, where the vendor's kernel drops them or writes
    past `var`. uncann then writes a header that starts with -1, and all symbols as they are, in `fixed` and on in
    `var`. Only uncann decodes that.

    ```python
    if "910B" in torch.npu.get_device_name():
        x = torch.ones(65536, dtype=torch.bfloat16).npu()
        buffers = torch.zeros(256, dtype=torch.int32).npu(), *(x.new_empty(32768) for _ in range(3))
        pdf, mantissa, fixed, var = torch_npu.npu_hans_encode(x, True, out=buffers)
        assert pdf[0x3F] == 65536
    ```
    """

    chips = ONLY_910B
    sources = (_SCHEMAS, "pytorch: torchnpugen/custom_functions.py", "ops-math: math/hans_encode")
    in_place = {f"new_{role}": (role,) for role in _BUFFERS}

    x: Tensor
    statistic: bool
    reshuff: bool
    pdf: Any = None
    mantissa: Any = None
    fixed: Any = None
    var: Any = None
    out: list[Tensor] | None = None

    def plan(self, given: Operands) -> Outputs:
        _check(given, "x")
        self.cores = min(self.x.numel() // LEAST_PER_CORE, vector_cores(self.chip))
        bound, fixed = hans_code.bound(self.x.numel(), self.cores), _size(self.fixed)
        if self.reshuff and fixed < bound:
            raise given.refusal("fixed", f"must have at least {bound} bytes with reshuff", fixed)
        if (both := fixed + _size(self.var)) < bound:
            raise given.refusal("var", f"and {given.name('fixed')} must have at least {bound} bytes together", both)
        return {f"new_{role}": like(given[role]) for role in _BUFFERS}

    def compute(self, new_pdf: Tensor, new_mantissa: Tensor, new_fixed: Tensor, new_var: Tensor) -> None:
        elements = _bytes(self.x).view(-1, self.x.itemsize)
        symbols = elements[:, -1].contiguous()
        if self.statistic:
            new_pdf.copy_(symbols.bincount(minlength=SYMBOLS).view(new_pdf.shape))
        with _editing(new_mantissa) as mantissa, _editing(new_fixed) as fixed, _editing(new_var) as var:
            for place, column in enumerate(mantissa.view(len(elements), -1).unbind(1)):
                column.copy_(elements[:, place])
            hans_code.encode(symbols, new_pdf, fixed, var, cores=self.cores, packed=self.reshuff)

    @staticmethod
    def samples() -> Iterator[Sample]:
        x = normal(8, 4096, dtype=torch.float16)
        common = {"x": x, "statistic": True, "reshuff": False, **_buffers(8000, 16000)}
        yield Sample(common)
        yield Sample(x=x, out=list(_buffers(8000, 16000).values()))
        yield Sample(common, x=x[:4], refused=(INVALID, "x"))
        yield Sample(common, reshuff=True, refused=(INVALID, "fixed"))
        yield Sample(common, var=x[0].clone(), refused=(INVALID, "var"))
        yield Sample(common, mantissa=x[0].clone(), refused=(INVALID, "mantissa"))


@vendor(
    Torch(
        "npu_hans_decode.out(Tensor mantissa, Tensor fixed, Tensor var, Tensor pdf, bool reshuff=False, *, "
        "Tensor(a!) out) -> Tensor(a!)",
        **_in_and_out(x="out"),
    ),
    C("HansDecode(mantissa, fixed, var, pdf, bool reshuff, out)", **_in_and_out(x="out")),
)
class HansDecode(VendorOperator):
    """Restores the bits that `npu_hans_encode` was given, into `out`, which has their dtype and number, in any shape.

    The four buffers and `reshuff` must be the encoder's. Without `reshuff`, `fixed` must also have kept its size. The
    number of cores comes from the header. A header or a stream that does not add up is refused, and nothing is written.
    There is no checksum, so other damage gives other values.

    ```python
    if "910B" in torch.npu.get_device_name():
        x = torch.randn(65536, dtype=torch.bfloat16).npu()
        buffers = torch.zeros(256, dtype=torch.int32).npu(), *(x.new_empty(32768) for _ in range(3))
        pdf, mantissa, fixed, var = torch_npu.npu_hans_encode(x, True, out=buffers)
        assert torch.equal(torch_npu.npu_hans_decode(mantissa, fixed, var, pdf, out=torch.empty_like(x)), x)
    ```
    """

    chips = ONLY_910B
    sources = (_SCHEMAS, "ops-math: math/hans_decode")
    in_place = {"new_x": ("x",)}

    mantissa: Tensor
    fixed: Tensor
    var: Tensor
    pdf: Tensor
    reshuff: bool
    x: Tensor

    def plan(self, given: Operands) -> Outputs:
        _check(given, "x")
        return {"new_x": like(self.x)}

    def compute(self, new_x: Tensor) -> None:
        count = new_x.numel()
        try:
            symbols = hans_code.decode(_bytes(self.fixed), _bytes(self.var), self.pdf, count, packed=self.reshuff)
        except hans_code.Damaged as damage:
            expected = f"must be as the encoder left it, with the same {self.given.name('var')} and reshuff"
            raise self.given.refusal("fixed", expected, damage) from None
        columns = (*_bytes(self.mantissa).view(count, -1).unbind(1), symbols)
        with _editing(new_x) as elements:
            for place, column in enumerate(columns):
                elements[place :: len(columns)] = column

    @staticmethod
    def samples() -> Iterator[Sample]:
        x, buffers = normal(8, 4096, dtype=torch.float16), _buffers(8000, 16000)
        fixed, var = _bytes(buffers["fixed"]), _bytes(buffers["var"])
        hans_code.encode(_bytes(x)[1::2], buffers["pdf"], fixed, var, cores=1, packed=False)
        common = {"x": x, "reshuff": False, **buffers}
        yield Sample(common)
        yield Sample(common, pdf=buffers["pdf"][1:], refused=(INVALID, "pdf"))
        yield Sample(common, fixed=torch.zeros(8000).half(), refused=(INVALID, "fixed"))
