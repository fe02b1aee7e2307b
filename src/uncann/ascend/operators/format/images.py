"""The private formats of images and of filters, in which C keeps channels in groups of C0, padded with zeros."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from uncann.ascend.aclnn.tiles import TILE_ROWS
from uncann.ascend.operators.format.labels import Format

PLAIN_FORMATS = {
    Format.NC1HWC0: (Format.NCHW, Format.NHWC),
    Format.NDC1HWC0: (Format.NCDHW, Format.NDHWC),
    Format.FRACTAL_Z: (Format.NCHW, Format.HWCN),
    Format.FRACTAL_Z_3D: (Format.NCDHW,),
}
"""The plain formats that each private one is cast from and to. Their names list their dimensions."""


class ChannelGroups(NamedTuple):
    private: Format
    plain: Format
    width: int
    """C0: the channels in a group."""

    @property
    def _is_filter(self) -> bool:
        return self.private in (Format.FRACTAL_Z, Format.FRACTAL_Z_3D)

    def _padded_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The sizes N, C1, C0, D, H and W."""
        sizes = {"D": 1} | dict(zip(self.plain.name, shape, strict=True))
        count = -(-sizes["N"] // TILE_ROWS) * TILE_ROWS if self._is_filter else sizes["N"]
        return count, -(-sizes["C"] // self.width), self.width, sizes["D"], sizes["H"], sizes["W"]

    def stored_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        count, groups, width, depth, rows, columns = self._padded_shape(shape)
        if self._is_filter:
            return depth * groups * rows * columns, count // TILE_ROWS, TILE_ROWS, width
        return count, *([depth] if self.private == Format.NDC1HWC0 else []), groups, rows, columns, width

    def _views(self, plain: Tensor) -> tuple[Tensor, Tensor]:
        """Two views of new, padded zeros: the part that stands for `plain`, and all in the private format's order."""
        padded, letters = plain.new_zeros(self._padded_shape(plain.shape)), self.plain.name
        own = padded.flatten(1, 2)[: plain.shape[letters.index("N")], : plain.shape[letters.index("C")]]
        own, order = (own, "NCDHW") if "D" in letters else (own[:, :, 0], "NCHW")
        own = own.permute([order.index(letter) for letter in letters])
        return own, padded.permute((3, 1, 4, 5, 0, 2) if self._is_filter else (0, 3, 1, 4, 5, 2))

    def store(self, plain: Tensor, stored: Tensor) -> None:
        own, ordered = self._views(plain)
        own.copy_(plain)
        stored.view(ordered.shape).copy_(ordered)

    def load(self, stored: Tensor, plain: Tensor) -> None:
        own, ordered = self._views(plain)
        ordered.copy_(stored.view(ordered.shape))
        plain.copy_(own)
