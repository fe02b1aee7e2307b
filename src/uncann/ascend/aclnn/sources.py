"""The headers and the C library's source, from the table."""

import os
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources

from uncann.ascend.aclnn import enums
from uncann.ascend.aclnn.entries import ENTRIES
from uncann.ascend.aclnn.signatures import CParameter, Entry
from uncann.ascend.aclnn.table import ACLNN_HEADER, BASE_HEADER, IN_C, META_HEADER, RUNTIME_HEADER

_OPAQUE = ("Tensor", "Scalar", "IntArray", "FloatArray", "BoolArray", "TensorList", "ScalarList", "OpExecutor")
_SIGNED = ("int", "int8_t", "int16_t", "int32_t", "int64_t", "bool", *enums.ENUMS)
_BY_HAND = ("securec.h", "aclnn/opdev/fp16_t.h", "aclnn/opdev/float4_e2m1.h")

_INCLUDES = {
    BASE_HEADER: ["<stdbool.h>", "<stddef.h>", "<stdint.h>"],
    RUNTIME_HEADER: [f'"{BASE_HEADER}"'],
    META_HEADER: ["<stdlib.h>", f'"{BASE_HEADER}"'],
    ACLNN_HEADER: [f'"{META_HEADER}"'],
}
_OTHER_NAMES = {
    "acl/acl.h": RUNTIME_HEADER,
    **dict.fromkeys(("acl/acl_base_rt.h", "acl/acl_op.h", "acl/acl_mdl.h"), BASE_HEADER),
    **dict.fromkeys(("acl/error_codes/rt_error_codes.h", "aclnn/opdev/op_errno.h"), BASE_HEADER),
}
"""The vendor's headers that here only include another."""


def _packaged(path: str) -> str:
    return resources.files(__package__).joinpath(path).read_text(encoding="utf-8")


def _constants(macros: Mapping[str, int], enumerations: Mapping[str, Mapping[str, int]]) -> list[str]:
    lines = [f"#define {name} {value}" for name, value in macros.items()]
    for name, members in enumerations.items():
        entries = [f"    {member} = {value}," for member, value in sorted(members.items(), key=lambda pair: pair[1])]
        lines += ["", f"typedef enum {name} {{", *entries, f"}} {name};"]
    return [*lines, ""]


def _in_cpp(*lines: str) -> list[str]:
    return ["#ifdef __cplusplus", 'extern "C++" {', *lines, "}", "#endif", ""]


def _declarations() -> dict[str, list[str]]:
    """What headers hold before their functions."""
    types = ["typedef int32_t aclError;", "typedef int32_t aclnnStatus;", "typedef uint16_t aclFloat16;"]
    types += [f"typedef void* aclrt{name};" for name in ("Context", "Stream", "Event")]
    types += [f"typedef struct acl{name} acl{name};" for name in _OPAQUE]
    return {
        BASE_HEADER: [*types, "", *_constants(enums.ERROR_CODES, enums.BASE_ENUMS)],
        RUNTIME_HEADER: _constants(enums.FLAGS, enums.RUNTIME_ENUMS),
        META_HEADER: _in_cpp("#include <cstdint>", "#include <cstdlib>", "static const aclnnStatus OK = 0;"),
        ACLNN_HEADER: _in_cpp("#include <array>", "#include <string>"),  # as some of the operators' headers do
    }


def _header(path: str, includes: Iterable[str], lines: Sequence[str] = ()) -> str:
    guard = re.sub(r"\W", "_", f"uncann_{path}").upper()
    body = ["", "#ifdef __cplusplus", 'extern "C" {', "#endif", "", *lines, "", "#ifdef __cplusplus", "}", "#endif"]
    return "\n".join(
        [
            "/* Written by `uncann sdk`. */",
            *(f"#ifndef {guard}", f"#define {guard}", ""),
            *(f"#include {include}" for include in includes),
            *(body if lines else ()),
            *("#endif", ""),
        ]
    )


def _declaring() -> list[str]:
    """The headers that declare functions."""
    return list(dict.fromkeys(header for entry in ENTRIES for header in entry.headers))


def headers() -> dict[str, str]:
    """The text of each header, by its path under include/."""
    found = {path: _packaged(f"include/{path}") for path in _BY_HAND}
    declarations, other_names = _declarations(), dict(_OTHER_NAMES)
    for path in _declaring():
        prototypes = [f"{entry.prototype};" for entry in ENTRIES if path in entry.headers]
        wrapped = [textwrap.fill(text, 120, subsequent_indent="    ") for text in prototypes]
        found[path] = _header(path, _INCLUDES.get(path, [f'"{ACLNN_HEADER}"']), declarations.get(path, []) + wrapped)
        if path.startswith("aclnnop/"):
            other_names[path.replace("/", "/level2/", 1)] = path
    return found | {path: _header(path, [f'"{included}"']) for path, included in other_names.items()}


def _passing(parameter: CParameter) -> tuple[str, str]:
    """A parameter's letter for `Py_BuildValue`, and the expression that goes with that."""
    if parameter.type in ("const char*", "double", "float"):  # a variadic call passes a float as a double
        return "y" if parameter.type == "const char*" else "d", parameter.name
    if parameter.type.removeprefix("const ") in _SIGNED:
        return "L", f"(long long){parameter.name}"
    return "K", f"(unsigned long long)(uintptr_t){parameter.name}"


def _stub(entry: Entry) -> str:
    passed = [_passing(parameter) for parameter in entry.parameters]
    arguments = ", ".join(
        [f'"(s{"".join(letter for letter, _ in passed)})"', f'"{entry.name}"', *(c for _, c in passed)]
    )
    if entry.returns == "const char*":
        body = f"static __thread char text[TEXT_BYTES];\n    forward(0, text, {arguments});\n"
        body += "    return or_null_if_strict(text);"
    else:
        failure = "RUNTIME_ERROR" if entry.returns_status else "0"
        body = f"return ({entry.returns})(uintptr_t)forward({failure}, NULL, {arguments});"
    return f"{entry.prototype} {{\n    {body}\n}}\n"


def library(constants: Mapping[str, str]) -> str:
    """The C library's source.

    `constants` are the strings that bridge.c asks for. They are written byte by byte, so any path is safe.
    """
    escaped = {name: "".join(f"\\{byte:03o}" for byte in os.fsencode(text)) for name, text in constants.items()}
    return "\n".join(
        [
            *(f'#define {name} "{text}"' for name, text in escaped.items()),
            *map(_packaged, ("bridge.c", "float16.c")),
            *(f'#include "{path}"' for path in _declaring()),
            *(_stub(entry) for entry in ENTRIES if entry.prototype not in IN_C),
        ]
    )
