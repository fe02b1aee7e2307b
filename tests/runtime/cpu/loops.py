"""What the loops of a kernel's assembly do, read with the help of LLVM's comments."""

import re
from collections import Counter, defaultdict

# An instruction is of the first kind that it matches. Each has a pattern for x86, and one for Arm.
_PATTERNS = {
    "call": (r"call", r"blr?\s"),
    "lane": (
        r"v?(pextr|pinsr|extractps|insertps)|v?mov[dq]\s+(%xmm\d+, %[er]\w+|%[er]\w+, %xmm\d+)",
        r"\w+\s.*\.[bhs](\[\d+\],|\s\}\[)|[us]?mov\s+w\d+, v",
    ),
    "scalar": (
        r"v(add|sub|mul|div|sqrt|min|max|cmp\w*|u?comi|fn?m(add|sub)\d+)s[sd]\s|vcvt\w*s[sd]\w*\s",
        r"(f(?!mov)\w+|[su]cvtf)\s+[hsdw]\d",
    ),
    "vector": (r".*%[xyz]mm", r".*\b(v\d+\.|q\d)"),
}
_KINDS = {kind: re.compile("|".join(patterns)) for kind, patterns in _PATTERNS.items()}


def loops(assembly):
    """The instructions of each loop, without those of the loops inside it, by the label of its header."""
    found = defaultdict(list)
    for block in re.split(r"^(?=\.LBB|(?:#|//) %bb\.|\.Lfunc_end)", assembly, flags=re.MULTILINE):
        header = (
            re.match(r"\.L(BB\w+)", block) if "Loop Header" in block else re.search(r"in Loop: Header=(\w+)", block)
        )
        if header:
            lines = (re.split(r"\s(?:# |//)", line)[0].strip() for line in block.splitlines() if line[:1] == "\t")
            found[header[1]] += [line for line in lines if line[:1].isalpha()]
    return found


def kinds(instructions):
    return Counter(
        next((kind for kind, pattern in _KINDS.items() if pattern.match(line)), "other") for line in instructions
    )
