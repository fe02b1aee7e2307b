"""Runs a compiled kernel's PTX in NumPy, with each register as an array over all threads of the grid.

This reaches what Triton's interpreter cannot: inline PTX, the hardware's conversions, pipelined loops, and the layouts
that the compiler chose. An access that is misaligned, or outside the operands' storages, raises. The threads go in
step, so no race shows. An instruction that is not known here raises.
"""

import operator
import re

import numpy as np
import torch

_TYPES = {
    f"{kind}{bits}": np.dtype(f"{code}{bits // 8}") for kind, code in ("bu", "uu", "si") for bits in (8, 16, 32, 64)
}
_TYPES |= {"f16": np.dtype("f2"), "f32": np.dtype("f4"), "f64": np.dtype("f8"), "pred": np.dtype(bool)}
_NARROW = {"f16": torch.float16, "bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_UNSET = 0xFFFFFFFFFFFFFFFF  # NaN in every format

_ARITHMETIC = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert, "sqrt": np.sqrt, "rem": np.fmod},
    **{"min": np.fmin, "max": np.fmax, "min.NaN": np.minimum, "max.NaN": np.maximum, "rcp": np.reciprocal},
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a.astype("f8") * b + c,
}
_NO_EFFECT = ("fence", "membar", "cp.async.commit", "cp.async.wait", "wgmma.fence", "wgmma.commit", "wgmma.wait")


def _decode(bits, name):
    dtype = _NARROW[name]
    return torch.from_numpy(bits.astype(f"i{dtype.itemsize}")).view(dtype).double().numpy()


def _encode(values, name, saturate=False):
    """Rounds once, to nearest even. PyTorch only encodes the result, which is exact."""
    limits, values = torch.finfo(dtype := _NARROW[name]), values.astype("f8")
    spacing = np.ldexp(limits.eps / 2, np.frexp(np.maximum(abs(values), limits.smallest_normal))[1])
    values = np.rint(values / spacing) * spacing
    values = torch.from_numpy(values.clip(-limits.max, limits.max) if saturate else values).float().to(dtype)
    bits = values.view(torch.uint8).numpy().view(f"u{dtype.itemsize}").astype("u4")
    return np.where(values.float().isnan().numpy(), (1 << limits.bits - 1) - 1, bits)


def _truncated(sums):
    """The matrix units cut their sums off. This does so once for each instruction."""
    rounded = sums.astype("f4")
    return np.where(np.isfinite(rounded) & (abs(rounded) > abs(sums)), np.nextafter(rounded, 0), rounded)


def parse(ptx):
    """The instructions as (guard, words, operands), and the labels' positions."""
    body = re.sub(r"//.*|\.loc\s.*", "", ptx[ptx.index(".entry") :].partition(".section")[0]).partition("{")[2]
    instructions, labels = [], {}
    for statement in body.split(";"):
        labels |= dict.fromkeys(re.findall(r"(\$\w+):", statement), len(instructions))
        statement = re.sub(r"\$\w+:", "", statement).lstrip("{} \t\n")
        if found := re.fullmatch(r"(?:@(\S+)\s+)?([a-z][\w.:]*)(.*)", statement, re.DOTALL):
            operands = re.findall(r"\{[^}]*\}|[^,]+", re.sub(r"\s", "", found[3]))
            instructions.append((found[1], found[2].split("."), operands))
    return instructions, labels


class Machine:
    """One launch. `parameters` are bit patterns, and `storages` maps each storage's address to its bytes."""

    def __init__(self, programs, threads, shared_bytes, parameters, storages):
        self.thread = np.arange(programs * threads)
        self.threads, self.program, self.parameters, self.storages = (
            threads,
            self.thread // threads,
            parameters,
            storages,
        )
        self.shared = np.full((programs, shared_bytes + -shared_bytes % 16), 0xFF, "u1")
        special = {"%tid.x": self.thread % threads, "%ctaid.x": self.program, "%nctaid.x": programs, "global_smem": 0}
        special |= {"%laneid": self.thread % 32, "%ntid.x": threads}
        self.registers = {name: np.broadcast_to(np.uint64(v), self.thread.shape) for name, v in special.items()}

    def run(self, ptx):
        """Of threads that have branched apart, those furthest behind go first. So they meet again.

        A program that polls gives way to all the others.
        """
        instructions, labels = parse(ptx)
        waiting, polling = {0: np.ones(len(self.thread), bool)}, {}
        while waiting or polling:
            if not waiting:
                waiting, polling = polling, {}
            here = waiting.pop(at := min(waiting))
            guard, words, operands = instructions[at]
            self.active = here & self.get(guard, "pred") if guard else here
            moves = [(at + 1, here)]
            if words[0] in ("bra", "ret"):
                moves = [(at + 1, here & ~self.active), *[(labels[label], self.active) for label in operands]]
            elif self.active.any() and not ".".join(words).startswith(_NO_EFFECT):
                getattr(self, f"_{words[0]}", self._arithmetic)(words, *operands)
            queue = polling if "acquire" in words else waiting
            for target, threads in moves:
                if threads.any():
                    queue[target] = queue.get(target, False) | threads

    def get(self, operand, kind):
        dtype = _TYPES[kind]
        if operand[0] == "!":
            return ~self.get(operand[1:], kind)
        if operand[0] in "-0123456789":
            number = int(re.sub("^0[fd]", "0x", operand).rstrip("U"), 0)
            bits = np.full(len(self.thread), number % (1 << 64), "u8")
        elif (bits := self.registers.get(operand)) is None:
            assert re.fullmatch(r"%(p|r|rs|rd|f|fd)\d+", operand), f"{operand} is not emulated"
            bits = np.full(len(self.thread), _UNSET, "u8")
        return bits.astype(f"u{dtype.itemsize}").view(dtype) if dtype.kind == "f" else bits.astype(dtype)

    def put(self, name, values):
        bits = (values.view(f"u{values.itemsize}") if values.dtype.kind == "f" else values).astype("u8")
        self.registers[name] = np.where(self.active, bits, self.registers.get(name, np.uint64(_UNSET)))

    def _together(self, count):
        groups = self.active.reshape(-1, count)
        assert (groups == groups[:, :1]).all(), f"{count} threads must reach this instruction together"

    def _bar(self, words, *_):
        self._together(32 if "warp" in words else self.threads)

    def _createpolicy(self, words, target, *_):
        self.put(target, self.thread * 0)

    def _arithmetic(self, words, target, *sources):
        assert not {"ftz", "approx", "full", "sat", "rz", "rm", "rp", "cc"} & set(words), words
        function, kind = _ARITHMETIC[words[0] + ".NaN" * ("NaN" in words)], words[-1]
        if kind == "bf16x2":
            halves = [function(*(_decode(self.get(s, "b32") >> at, "bf16") for s in sources)) for at in (0, 16)]
            return self.put(target, _encode(halves[0], "bf16") | _encode(halves[1], "bf16") << 16)
        if "wide" in words or "hi" in words:
            wide = f"{kind[0]}{2 * int(kind[1:])}"
            factors = [self.get(source, kind).astype(_TYPES[wide]) for source in sources[:2]]
            result = function(*factors, *(self.get(source, wide) for source in sources[2:]))
            return self.put(target, result >> int(kind[1:]) if "hi" in words else result)
        return self.put(target, function(*(self.get(source, kind) for source in sources)).astype(_TYPES[kind]))

    def _setp(self, words, target, a, b):
        _, test, kind = words
        a, b = self.get(a, kind), self.get(b, kind)
        unordered = (a != a) | (b != b)
        holds = test == "num" or (test != "nan" and getattr(operator, test[:2])(a, b))
        self.put(target, np.where(unordered, test == "nan" or test.endswith("u"), holds))

    def _selp(self, words, target, a, b, choice):
        self.put(target, np.where(self.get(choice, "pred"), self.get(a, words[-1]), self.get(b, words[-1])))

    def _shl(self, words, target, a, count):
        self.put(target, self.get(a, words[-1]).astype("u8") << self.get(count, "u32"))

    def _shr(self, words, target, a, count):
        a = self.get(a, words[-1])
        self.put(target, a >> self.get(count, "u32").clip(0, 64).astype(a.dtype))

    def _shf(self, words, target, low, high, count):
        assert words[2] == "wrap"
        both, count = self.get(high, "u64") << 32 | self.get(low, "u32"), self.get(count, "u32") & 31
        self.put(target, both << count >> 32 if words[1] == "l" else both >> count)

    def _bfe(self, words, target, a, position, length):
        a, position, length = self.get(a, words[-1]), int(position), int(length)
        self.put(target, a << (8 * a.itemsize - position - length) >> (8 * a.itemsize - length))

    def _bfi(self, words, target, field, into, position, length):
        mask = ((1 << int(length)) - 1) << int(position)
        self.put(target, self.get(field, "u64") << int(position) & mask | self.get(into, "u64") & (_UNSET ^ mask))

    def _prmt(self, words, target, a, b, selectors):
        assert words == ["prmt", "b32"]
        both, selectors, result = self.get(b, "u64") << 32 | self.get(a, "u32"), self.get(selectors, "u32"), 0
        for byte in range(4):
            selector = selectors >> 4 * byte
            chosen = both >> 8 * (selector & 7) & 255
            result |= np.where(selector & 8, (chosen >> 7) * 255, chosen) << 8 * byte
        self.put(target, result)

    def _mov(self, words, target, source):
        targets, sources = _listed(target), _listed(source)
        if len(targets) == len(sources):
            return self.put(target, self.get(source, words[-1]))
        bits = int(words[-1][1:]) // max(len(targets), len(sources))
        whole = sum(self.get(part, f"b{bits}").astype("u8") << bits * at for at, part in enumerate(sources))
        for at, part in enumerate(targets):
            self.put(part, self.get(source, "u64") >> bits * at if len(sources) == 1 else whole)
        return None

    def _cvt(self, words, target, *sources):
        """Of two sources, the first goes to the high half."""
        *modifiers, to, of = words[1:]
        assert set(modifiers) <= {"rn", "satfinite"}, words
        values = [_decode(self.get(s, "b16"), of) if of in _NARROW else self.get(s, of) for s in sources]
        if (name := to.removesuffix("x2")) in _NARROW:
            codes = [_encode(v, name, "satfinite" in words) for v in reversed(values)]
            self.put(target, sum(code << at * 8 * _NARROW[name].itemsize for at, code in enumerate(codes)))
        else:
            self.put(target, values[0].astype(_TYPES[to]))

    def _shfl(self, words, target, value, lane, clamp, members):
        self._together(32)
        assert clamp == "31"
        lane = self.get(lane, "u32") & 31
        source = {"bfly": self.thread ^ lane, "idx": self.thread & -32 | lane}[words[2]]
        self.put(target, self.get(value, "b32")[source])

    def _redux(self, words, target, value, members):
        self._together(32)
        reduce = {"add": np.sum, "max": np.max, "min": np.min}[words[2]]
        self.put(target, reduce(self.get(value, words[-1]).reshape(-1, 32), 1).repeat(32))

    def _address(self, operand, space):
        base, _, offset = operand[1:-1].partition("+")
        address = self.get(base, "s64") + int(offset or 0)
        return address if space == "global" else address.astype("i4")

    def _access(self, space, address, size, active, data=None):
        """Reads or writes `size` bytes for each active thread."""
        assert not (address[active] % size).any(), f"misaligned access to {size} bytes of {space} memory"
        regions = self.storages
        if space == "shared":
            assert ((address >= 0) & (address + size <= self.shared.shape[1]))[active].all(), "outside shared memory"
            address, regions = address + self.program * self.shared.shape[1], {0: self.shared.ravel()}
        found, served = np.zeros((len(address), size), "u1"), ~active
        for start, memory in regions.items():
            inside = active & (address >= start) & (address + size <= start + len(memory))
            index = address[inside, None] - start + np.arange(size)
            if data is None:
                found[inside] = memory[index]
            else:
                memory[index] = np.ascontiguousarray(data).view("u1")[inside]
            served |= inside
        assert served.all(), f"thread {served.argmin()} accesses memory outside the operands"
        return found

    def _ld(self, words, targets, source, *_):
        dtype, targets = _TYPES[words[-1]], _listed(targets)
        if "param" in words:
            bits = self.parameters[int(source[:-1].rpartition("_")[2])]
            return self.put(targets[0], self.get(str(bits), words[-1]))
        space = "global" if "global" in words else "shared"
        found = self._access(space, self._address(source, space), len(targets) * dtype.itemsize, self.active)
        for target, values in zip(targets, found.view(dtype).T, strict=True):
            self.put(target, values)
        return None

    def _st(self, words, target, sources, *_):
        space = "global" if "global" in words else "shared"
        data = np.stack([self.get(source, words[-1]) for source in _listed(sources)], 1)
        self._access(space, self._address(target, space), data[0].nbytes, self.active, data)

    def _atom(self, words, target, pointer, term):
        """An addition, by one thread after another."""
        assert {"global", "add", "u32"} <= set(words), words
        address, term, found = self._address(pointer, "global"), self.get(term, "u32"), self.get("0", "u32")
        for thread in np.flatnonzero(self.active):
            alone = (address[thread, None], 4, self.active[thread, None])
            old = self._access("global", *alone).view("u4")
            found[thread] = old.item()
            self._access("global", *alone, old + term[thread])
        self.put(target, found)

    def _cp(self, words, target, source, size, wanted=None):
        """An asynchronous copy, made at once. One that reads nothing writes zeros."""
        wanted, size = self.get(wanted or size, "u32"), int(size, 0)
        assert np.isin(wanted[self.active], (0, size)).all()
        data = self._access("global", self._address(source, "global"), size, self.active & (wanted > 0))
        self._access("shared", self._address(target, "shared"), size, self.active, data)

    # A *fragment* is an 8 x 8 matrix of 16-bit values in one register of a warp: each thread has two neighbours.

    def _ldmatrix(self, words, targets, source):
        """Thread 8m + r gives the address of row r of fragment m."""
        self._together(32)
        targets = _listed(targets)
        giving = self.active & (self.thread % 32 < 8 * len(targets))
        rows = self._access("shared", self._address(source, "shared"), 16, giving).view("u2").reshape(-1, 4, 8, 8)
        rows = rows.swapaxes(2, 3) if "trans" in words else rows
        for at, target in enumerate(targets):
            self.put(target, rows[:, at].flatten().view("u4"))

    def _stmatrix(self, words, target, sources):
        self._together(32)
        sources = _listed(sources)
        rows = np.stack([self.get(s, "b32").view("u2").reshape(-1, 8, 8) for s in (sources * 4)[:4]], 1)
        rows = rows.swapaxes(2, 3) if "trans" in words else rows
        giving = self.active & (self.thread % 32 < 8 * len(sources))
        self._access("shared", self._address(target, "shared"), 16, giving, rows.reshape(-1, 8))

    def _fragments(self, operand):
        return [_decode(self.get(name, "b32").view("u2"), "bf16").reshape(-1, 8, 8) for name in _listed(operand)]

    def _left(self, operand):
        a = self._fragments(operand)
        return np.block([[a[0], a[2]], [a[1], a[3]]])

    def _accumulate(self, targets, product, sums, keep=True):
        """Each warp's product is 16 x N. Four registers hold eight columns of sums: two above, and two 8 rows below."""
        product = (
            product.reshape(len(product), 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(-1, len(self.thread))
        )
        before = [np.where(keep, self.get(name, "f32"), 0) for name in _listed(sums)]
        for target, old, new in zip(_listed(targets), before, product, strict=True):
            self.put(target, _truncated(old + new))

    def _mma(self, words, targets, a, b, sums):
        self._together(32)
        assert words[3:] == ["m16n8k16", "row", "col", "f32", "bf16", "bf16", "f32"], words
        self._accumulate(targets, self._left(a) @ np.block(self._fragments(b)).swapaxes(1, 2), sums)

    def _described(self, descriptor, across, transposed):
        """For each warp, the rows `across` of a swizzled matrix in shared memory, with 16 columns along the sum."""
        descriptor, active = self.get(descriptor, "s64")[::32, None, None], self.active[::32, None, None]
        start, leading, stride = ((descriptor >> at & 0x3FFF) << 4 for at in (0, 16, 32))
        line, k = 256 >> (descriptor >> 62 & 3), np.arange(16)  # the bytes that are swizzled together
        assert (line[active] < 256).all(), "the matrix must be swizzled"
        if transposed == "1":
            address = start + 2 * across // line * leading + 2 * across % line + k // 8 * stride + k % 8 * line
        else:
            address = start + across // 8 * stride + across % 8 * line + 2 * k
        address ^= (address >> 7 & (line // 16 - 1)) << 4
        return _decode(self.shared.view("u2")[self.program[::32, None, None], address // 2 * active], "bf16")

    def _wgmma(self, words, sums, a, b, keep, *flags):
        """Four warps take 16 rows each."""
        self._together(128)
        assert words[5:] == ["f32", "bf16", "bf16"] and flags[:2] == ("1", "1"), (words, flags)
        rows = (self.thread[::32, None] // 32 % 4 * 16 + np.arange(16))[:, :, None]
        a = self._left(a) if a.startswith("{") else self._described(a, rows, flags[2])
        b = self._described(b, np.arange(2 * len(_listed(sums)))[:, None], flags[-1]).swapaxes(1, 2)
        self._accumulate(sums, a @ b, sums, self.get(keep, "pred"))


def _listed(operand):
    return operand.strip("{}").split(",")
