"""How many instructions a compiled kernel spends on an element, and how many the memory's pace leaves time for.

These are counts of machine code, not timings. An *element* is one of the launch's largest operand. A loop that walks
that operand, or one like it, counts once for each tile of it. All other code counts once for each program, on both
sides of any branch, except for subroutines, which are the rare paths of division and of the square root.
"""

import math
import re

# An H100 has 132 multiprocessors, taken at 1.75 GHz. Each issues to 128 lanes a cycle, of which 64 do integer work.
# At 3 TB/s that leaves so many instructions for each byte that is read or written.
BUDGET = 132 * 128 * 1.75e9 / 3e12
INTEGER_BUDGET = BUDGET / 2

# What those 64 lanes run, which includes comparing, selecting and packing floats. IMAD runs on the others.
_INTEGER = re.compile(r"IADD|VIADD|LOP|SHF\b|PRMT|LEA|[IF]SETP|F?SEL|V?IMNMX|FMNMX|IABS|BMSK|SGXT|PLOP|MOV\b|F2FP")
_ACCESS = ("LDG", "STG")


def bits_moved(instruction):
    found = re.search(r"\.[US]?(8|16|64|128)\b", instruction)
    return int(found[1]) if found else 32


def parse(assembly):
    """The instructions before the first subroutine, and each loop's range among them."""
    instructions, labels, loops = [], {}, {}
    for line in assembly.splitlines():
        if line.startswith("$"):
            break
        if label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = len(instructions)
        elif (found := re.search(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+ )?([\w.]+)", line)) and found[1] != "NOP":
            instructions.append(found[1])
            if found[1].startswith("BRA") and (start := labels.get(re.search(r"\.L_\w+", line)[0])) is not None:
                loops[start] = range(start, len(instructions))
    return instructions, list(loops.values())


def tiles_of_loops(ttir, operands):
    """For each loop that reads or writes through a pointer argument of these indices, the elements of an iteration."""
    tiles = {}
    for operand in operands:
        for (loop, _), tile in _accesses(ttir, operand).items():
            tiles[loop] = max(tiles.get(loop, 0), tile)
    return [tiles[loop] for loop in sorted(tiles)]


def _accesses(ttir, operand):
    """The elements that an iteration moves through this argument, by the loop's line and "load" or "store"."""
    header = next(line for line in ttir.splitlines() if "tt.func" in line)
    derived = {re.findall(r"(%[\w.]+): !tt\.ptr", header)[operand]}
    open_loops, tiles = [], {}
    for number, line in enumerate(ttir.splitlines()):
        depth, names = len(line) - len(line.lstrip()), re.findall(r"%[\w.]+", line)
        if open_loops and depth <= open_loops[-1][0] and not line.lstrip().startswith(("} do", "^")):
            open_loops.pop()
        if re.search(r"scf\.(for|while)\b", line):
            open_loops.append((depth, number))
            derived |= {inner for inner, first in re.findall(r"(%[\w.]+) = (%[\w.]+)", line) if first in derived}
        elif access := re.search(r"tt\.(load|store) (%[\w.]+).*?tensor<([\dx]+)x!tt\.ptr", line):
            if access[2] in derived and open_loops:
                key = (open_loops[-1][1], access[1])
                tiles[key] = tiles.get(key, 0) + math.prod(map(int, access[3].split("x")))
        elif line.lstrip().startswith("%"):
            derived.discard(names[0])  # another region may have had this name
            if "!tt.ptr" in line and derived.intersection(names[1:]):
                derived.add(names[0])
    return tiles


def count(assembly, tiles, threads, programs, elements):
    """Instructions, and integer ones, for each element. `tiles` is from `tiles_of_loops`."""
    instructions, loops = parse(assembly)

    def own(loop):
        return set(loop).difference(*(inner for inner in loops if inner != loop and inner.start in loop))

    def traffic(loop):
        return sum(bits_moved(instructions[at]) for at in own(loop) if instructions[at].startswith(_ACCESS))

    # The compiler unrolls some short loops whole, and adds small ones of its own.
    walking = sorted(sorted(filter(traffic, loops), key=traffic, reverse=True)[: len(tiles)], key=lambda r: r.start)
    weights = [threads * programs / elements] * len(instructions)
    for loop, tile in zip(walking, tiles, strict=False):
        for at in own(loop):
            weights[at] = threads / tile
    integer = sum(weight for weight, word in zip(weights, instructions, strict=True) if _INTEGER.match(word))
    barriers = [sum(instructions[at].startswith("BAR") for at in loop) for loop in walking]
    return {"per_element": sum(weights), "integer_per_element": integer, "barriers_in_loops": barriers}
