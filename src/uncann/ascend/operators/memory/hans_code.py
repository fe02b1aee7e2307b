"""The code of HANS, on bytes. `HansEncode` describes it. All cores take each step at once."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

ROW, SYMBOLS, HEADER_BYTES, LEAST_PER_CORE = 64, 256, 512, 32768

_TILE = 64
"""The rows in a tile."""
_LINE_BYTES = 2 * ROW
"""A core's stream is made of lines of 64 words of 16 bits."""
_TAIL_LINES = _TILE + 2
_TAIL_BYTES = _TAIL_LINES * _LINE_BYTES
_MARK, _UNCODED = 12138, -1
_SIZES_AT, _LEFT_AT = 8, 64
"""Where the header's two lists start, each with a number for every core."""


class Damaged(ValueError):
    """The buffers are not what `encode` wrote."""


def bound(count: int, cores: int) -> int:
    """The bytes that the vendor reckons with for `count` symbols."""
    return count + count // ROW + _TAIL_BYTES * cores + HEADER_BYTES


def _shares(total: int, cores: int) -> list[int]:
    """Each core's share of the total. They are equal, but that the last core takes the remainder too."""
    return [total // cores] * (cores - 1) + [total // cores + total % cores]


def _by_rank(pdf: Tensor) -> Tensor:
    return pdf.flatten().sort(descending=True, stable=True).indices


def _starts(sizes: Sequence[int], room: int, *, packed: bool) -> list[int]:
    """Where the cores' streams start, in a `fixed` of `room` bytes."""
    steps = sizes[:-1] if packed else [(room - HEADER_BYTES) // len(sizes)] * (len(sizes) - 1)
    return list(accumulate(steps, initial=HEADER_BYTES))


def _streams(ranks: Tensor, rows: list[int], rooms: list[int]) -> tuple[list[Tensor], list[int]]:
    """Each core's bytes, and how many of its symbols they hold. `ranks` is `[cores, tiles, 64, 64]`, padded with 0."""
    cores, tiles, device = *ranks.shape[:2], ranks.device
    is_real = torch.arange(tiles * _TILE, device=device) < torch.tensor(rows, device=device)[:, None]
    is_real = is_real.view(cores, tiles, _TILE)
    lengths = torch.tensor([max(rank.bit_length(), 1) for rank in range(SYMBOLS)], dtype=torch.int32, device=device)
    widths = lengths[ranks.amax(3).long()] * is_real

    # A row's states give up a word each time that their bits pass a multiple of 16.
    words_so_far = (widths.cumsum(1) - 1) // 16
    spills = words_so_far.diff(dim=1, prepend=torch.zeros_like(words_so_far[:, :1])) > 0
    # A tile is coded if its lines, one more, and the tail fit.
    needed = ((spills.sum(2) + 1).cumsum(1) + 1) * _LINE_BYTES + _TAIL_BYTES
    is_coded = (needed <= torch.tensor(rooms, device=device)[:, None]) & is_real[..., 0]
    widths, spills = widths * is_coded[..., None], spills & is_coded[..., None]

    lines = ranks.new_empty((cores, tiles, _TILE + 1, ROW), dtype=torch.int16)
    lines[:, :, _TILE] = widths
    state = ranks.new_zeros((cores, _TILE, ROW), dtype=torch.int32)
    shifts, drops = widths[..., None], 16 * spills[..., None].int()
    for tile in range(int(is_coded.sum(1).max())):
        state.bitwise_left_shift_(shifts[:, tile]).add_(ranks[:, tile] * is_coded[:, tile, None, None])
        lines[:, tile, :_TILE] = state
        state >>= drops[:, tile]
    bits = (widths.sum(1) - 16 * spills.sum(1)).int()

    is_kept, streams = torch.cat([spills, is_coded[..., None]], 2), []
    for core, room in enumerate(rooms):
        parts = [lines[core][is_kept[core]], state[core].short(), bits[core]]
        stream = torch.cat([part.flatten().view(torch.uint8) for part in parts])
        streams.append(stream if room >= _TAIL_BYTES else stream[:0])
    return streams, ((widths > 0).sum((1, 2)) * ROW).tolist()


def _write_header(fixed: Tensor, totals: Sequence[int], sizes: Sequence[int] = (), left: Sequence[int] = ()) -> None:
    words = [0] * (HEADER_BYTES // 4)
    for start, numbers in ((0, totals), (_SIZES_AT, sizes), (_LEFT_AT, left)):
        words[start : start + len(numbers)] = numbers
    fixed[:HEADER_BYTES] = torch.tensor(words, dtype=torch.int32, device=fixed.device).view(torch.uint8)


def encode(symbols: Tensor, pdf: Tensor, fixed: Tensor, var: Tensor, *, cores: int, packed: bool) -> None:
    """Compress `symbols` into `fixed` and `var`, all vectors of bytes.

    The last two together hold at least `bound` of them.
    """
    count = len(symbols)
    rows, room = _shares(count // ROW, cores), bound(count, cores) if packed else len(fixed)
    parts, rank_of = symbols.split([ROW * share for share in rows]), _by_rank(pdf).argsort().to(torch.uint8)
    ranks = symbols.new_zeros((cores, -(-rows[-1] // _TILE), _TILE, ROW))
    for own, part in zip(ranks, parts, strict=True):
        torch.index_select(rank_of, 0, part.int(), out=own.view(-1)[: len(part)])
    streams, coded = _streams(ranks, rows, _shares(room - HEADER_BYTES, cores))
    rests = [part[done:] for part, done in zip(parts, coded, strict=True)]

    if (left := count - sum(coded)) > (0 if packed else len(var)):
        _write_header(fixed, [_UNCODED, 0, count // ROW])
        first, second = symbols[: len(fixed) - HEADER_BYTES], symbols[len(fixed) - HEADER_BYTES :]
        fixed[HEADER_BYTES:][: len(first)], var[: len(second)] = first, second
        return
    sizes, totals = list(map(len, streams)), [_MARK * cores, cores, count // ROW, sum(coded) // ROW, left // ROW]
    _write_header(fixed, totals, sizes, list(map(len, rests)))
    for start, stream in zip(_starts(sizes, room, packed=packed), streams, strict=True):
        fixed[start : start + len(stream)] = stream
    var[:left] = torch.cat(rests)


def _ranks(streams: Sequence[Tensor], coded: Sequence[int]) -> Tensor:
    """The inverse of `_streams`, from the last tile to the first, for cores that have coded something."""
    device, lengths = streams[0].device, [len(stream) // _LINE_BYTES for stream in streams]
    lines = torch.cat([*streams]).view(torch.int16).view(-1, ROW)
    ends = torch.tensor(list(accumulate(lengths)), device=device)
    tails = lines[ends[:, None] + torch.arange(-_TAIL_LINES, 0, device=device)]
    state, bits = tails[:, :_TILE].int() & 0xFFFF, tails[:, _TILE:].flatten(1).view(torch.int32)
    place, rows = ends - _TAIL_LINES, torch.tensor(coded, device=device)[:, None] // ROW

    tiles, last = -(-max(coded) // (_TILE * ROW)), len(lines) - 1
    ranks = lines.new_empty((len(streams), tiles, _TILE, ROW), dtype=torch.uint8)
    is_sound, in_tile = torch.ones_like(bits, dtype=torch.bool), torch.arange(_TILE, device=device)
    for tile in reversed(range(tiles)):
        is_real = tile * _TILE + in_tile < rows
        place = place - is_real[:, 0].long()
        stated = lines[place.clamp(0, last)].int() * is_real
        widths = stated.clamp(1, 8) * is_real
        is_sound &= widths == stated
        # A row that kept no more bits than it was just given has spilled, unless these were its first.
        spills = (bits <= widths) & is_real & (tile > 0)
        place = place - spills.sum(1)
        words = lines[(place[:, None] + spills.cumsum(1) - 1).clamp(0, last)].int()
        taken = spills.int()
        state.bitwise_left_shift_(16 * taken[..., None]).add_(words.bitwise_and_(0xFFFF * taken[..., None]))
        ranks[:, tile] = state & ((1 << widths) - 1)[..., None]
        state >>= widths[..., None]
        bits = bits + 16 * taken - widths
    if not is_sound.all() or bits.any() or (ends - place).tolist() != lengths:
        raise Damaged("a stream whose lines do not add up")
    return ranks


def decode(fixed: Tensor, var: Tensor, pdf: Tensor, count: int, *, packed: bool) -> Tensor:
    """The `count` symbols. Whatever the buffers hold, it reads only within them."""
    header = fixed[:HEADER_BYTES].clone().view(torch.int32).tolist()
    mark, cores, all_rows = header[:3]
    if mark != _UNCODED and not (0 < cores <= _LEFT_AT - _SIZES_AT and mark == _MARK * cores):
        raise Damaged("bytes that do not start with a header")
    if all_rows * ROW != count:
        raise Damaged(f"a header for {all_rows * ROW} elements, where {count} are wanted")
    if mark == _UNCODED:
        first = fixed[HEADER_BYTES:][:count]
        if len(first) + len(var) < count:
            raise Damaged("fewer bytes than the header counts")
        return torch.cat([first, var[: count - len(first)]])

    sizes, left = header[_SIZES_AT:][:cores], header[_LEFT_AT:][:cores]
    coded = [ROW * share - rest for share, rest in zip(_shares(all_rows, cores), left, strict=True)]
    starts = _starts(sizes, len(fixed), packed=packed)
    if min(*sizes, *left, *coded) < 0 or any(rest % ROW for rest in left):
        raise Damaged("a header with impossible sizes")
    if sum(left) > len(var) or any(start + size > len(fixed) for start, size in zip(starts, sizes, strict=True)):
        raise Damaged("fewer bytes than the header counts")
    busy = [core for core in range(cores) if coded[core]]
    if any(sizes[core] <= _TAIL_BYTES or sizes[core] % _LINE_BYTES for core in busy):
        raise Damaged("a header with impossible sizes")
    streams = [fixed[starts[core] :][: sizes[core]] for core in busy]
    ranks = dict(zip(busy, _ranks(streams, [coded[core] for core in busy]), strict=True)) if busy else {}

    by_rank, parts = _by_rank(pdf).to(torch.uint8), []
    for core, rest in enumerate(var[: sum(left)].split(left)):
        if core in ranks:
            parts.append(by_rank.index_select(0, ranks[core].view(-1)[: coded[core]].int()))
        parts.append(rest)
    return torch.cat(parts)
