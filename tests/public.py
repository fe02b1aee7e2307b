"""uncann's public surface as text, and what a change to it means. `python -m tests.public` records additions.

A line of `public.txt` is a name, with its parameters if it can be called. Commands are written the same way.
"""

import dataclasses
import inspect
import re
import sys
import tomllib
import typing
from pathlib import Path

import torch
import typer

import uncann
from uncann.cli.commands import app

ROOT, LISTING = Path(__file__).parents[1], Path(__file__).with_name("public.txt")
HEADER = "# Every later release must keep these working. After an addition, run: python -m tests.public\n"


def _ours(value):
    return value.__module__.partition(".")[0] == "uncann"


def result_fields(annotation):
    """Those of each named tuple in a return type. Users unpack them, so even one more is a break."""
    if hasattr(annotation, "_fields"):
        return [f"({', '.join(annotation._fields)})"]
    return [fields for part in typing.get_args(annotation) for fields in result_fields(part)]


def _callable(name, value):
    signature = inspect.signature(value)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    results = " | ".join(result_fields(signature.return_annotation))
    yield f"{name}{inspect.Signature(parameters)}" + f" -> {results}" * bool(results)
    if inspect.isclass(value):
        yield from _members(name, value)


def _members(name, kind):
    members = dict.fromkeys(field.name for field in dataclasses.fields(kind)) if dataclasses.is_dataclass(kind) else {}
    for base in filter(_ours, reversed(kind.__mro__)):
        members |= dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))
    for member in sorted(members):
        if not member.startswith("_") or member in ("__call__", "__enter__", "__exit__"):
            value = getattr(kind, member, None)
            yield from _callable(f"{name}.{member}", value) if inspect.isroutine(value) else [f"{name}.{member}"]


def _command(name, command):
    def spell(parameter, word):
        repeats = parameter.multiple or parameter.nargs == -1
        default = getattr(parameter.default, "value", parameter.default)
        return word + "..." * repeats + f"={default!r}" * (not parameter.required)

    arguments = [spell(p, p.metavar or p.name.upper()) for p in command.params if p.param_type_name == "argument"]
    options = [p for p in command.params if p.param_type_name == "option"]
    flags = [spell(p, flag) for p in options for flag in (*p.opts, *p.secondary_opts)]
    yield f"$ {name} ({', '.join([*arguments, *['*'] * bool(flags), *flags])})".replace("......", "...")
    for word, subcommand in sorted(getattr(command, "commands", {}).items()):
        yield from _command(f"{name} {word}", subcommand)


def _operators():
    """Exported graphs hold these schemas."""
    stems = [*uncann.__all__, "mx_dequantize", "mx_matmul", "mhc_step_mx_quant"]
    for name in sorted(stem + suffix for stem in stems for suffix in ("", "_out")):
        if hasattr(torch.ops.uncann, name):
            yield str(getattr(torch.ops.uncann, name).default._schema).replace("uncann::", "torch.ops.uncann.")


def surface():
    for module in (uncann, uncann.ascend, uncann.compiler, uncann.models, uncann.obfuscation):
        for name in sorted(module.__all__):
            yield from _callable(f"{module.__name__}.{name}", getattr(module, name))
    yield from _operators()
    yield from _command("uncann", typer.main.get_command(app))
    sources = "".join(path.read_text("utf-8") for path in Path(uncann.__file__).parent.rglob("*.py"))
    yield from (f"variable {name}" for name in sorted(set(re.findall(r'"(UNCANN_[A-Z_]+)"', sources))))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    yield from (f"extra {name}" for name in project["optional-dependencies"])
    yield from (f"entry point {group}: {name}" for group, names in project["entry-points"].items() for name in names)


def recorded():
    return LISTING.read_text("utf-8").splitlines()[1:]


def _parse(line):
    """The parameters that have a place, those that have only a name, and the result."""
    call, _, result = line.partition(" -> ")
    parameters = [word for word in re.split(r", (?![^(]*\))", call.partition("(")[2][:-1]) if word]
    star = next((place for place, word in enumerate(parameters) if word.startswith("*")), len(parameters))
    return parameters[:star], [word for word in parameters[star:] if word != "*"], result


def _still_works(old, new):
    """Whether every call that `old` accepts means the same to `new`."""
    (placed, named, result), (new_placed, new_named, new_result) = _parse(old), _parse(new)

    def is_kept(word, among):  # a parameter may gain a default, but not lose or change one
        return any(word in (other, other.partition("=")[0]) for other in among)

    others = [*new_placed[len(placed) :], *new_named]
    return (
        ("(" in old, result) == ("(" in new, new_result)
        and all(is_kept(word, new_placed[place : place + 1]) for place, word in enumerate(placed))
        and all(is_kept(word, others) for word in named)
        and all("=" in word or word.startswith("*") or word in named for word in others)
    )


def compare(before, after):
    """The breaks and the additions, as lines of a diff."""
    old, new = ({line.partition("(")[0]: line for line in lines} for lines in (before, after))
    broken = [name for name, line in old.items() if name not in new or not _still_works(line, new[name])]
    breaks = [f"- {old[name]}" + (f"\n+ {new[name]}" if name in new else "") for name in broken]
    return breaks, [f"+ {line}" for name, line in new.items() if name not in broken and line != old.get(name)]


if __name__ == "__main__":
    lines = list(surface())
    if breaks := compare(recorded(), lines)[0]:
        sys.exit("\n".join(["Nothing was recorded, because these changes break programs that work today:", *breaks]))
    LISTING.write_text(HEADER + "\n".join(lines) + "\n", "utf-8")
