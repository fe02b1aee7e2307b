"""Writes the manual's reference to the Python API and to the commands, from the code. `make manual` runs it."""

import inspect
import re
import textwrap
from pathlib import Path

import typer

import uncann
from tests.public import result_fields
from uncann.cli.commands import app

DOCS = Path(__file__).parents[1] / "docs"
# A public name is listed under the first heading that has the start of its module's name, with a guide to read.
SUBJECTS = {
    "MX operators and norms": (("uncann.MXTensor", "uncann.mx", "uncann.runtime"), "operators.md"),
    "Hyper-connections": (("uncann.mhc",), "mhc.md"),
    "Models": (("uncann.models",), "models.md"),
    "The npu device": (("uncann.ascend",), "ascend.md"),
    "Graph fusion": (("uncann.compiler",), "compile.md"),
    "Obfuscation": (("uncann.obfuscation",), "obfuscation-service.md"),
}
GUIDES = {
    "bench": "benchmarks.md",
    "check": "benchmarks.md",
    "eval": "models.md#uncann-eval",
    "key": "obfuscation-service.md#keys",
    "obfuscate": "obfuscation.md",
    "quantize": "checkpoints.md",
    "restore": "obfuscation.md",
    "run": "ascend.md",
    "sdk": "aclnn.md",
    "supported": "ascend.md#will-my-project-run",
}
API = """# Python API

This page is generated from the docstrings, and lists every public name. A result in brackets is a named tuple.
The names of `torch_npu` are under [What is supported](ascend-support.md)."""
COMMANDS = """# Commands

This page is generated from the commands' own help, which `uncann COMMAND --help` prints. `python -m uncann` is the same
program, and `uncann --version` prints its version. If an argument or a file is wrong, a command prints one line that
names the cause, and exits with status 2."""


def _link(guide):
    title = (DOCS / guide.partition("#")[0]).read_text(encoding="utf-8").partition("\n")[0]
    return f"Guide: [{title.removeprefix('# ')}]({guide})."


def _signature(name, value):
    signature = inspect.signature(value)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    text = f"{name}{inspect.Signature(parameters)}"
    if results := result_fields(signature.return_annotation):
        text += f" -> {' | '.join(results)}".replace(" ", "\0").replace("\0", " ", 1)
    return "```py\n" + textwrap.fill(text, 88, subsequent_indent="    ").replace("\0", " ") + "\n```"


def _section(title, body):
    """The Args, Returns, Raises or Attributes of a docstring. Each item starts with its names and a colon."""
    items = [" ".join(item.split()) for item in re.split(r"\n(?=\**\w+(?:, \w+)*: )", textwrap.dedent(body))]
    if title == "Returns":
        return f"**Returns:** {' '.join(items)}"
    parts = (item.partition(": ") for item in items)
    lines = [f"- `{names.replace(', ', '`, `')}`: {text}" for names, _, text in parts]
    return "\n".join([f"**{'Arguments' if title == 'Args' else title}**", "", *lines])


def markdown(docstring):
    """A docstring in Google's style, as Markdown. An indented paragraph is a formula, and stays a block of code."""
    pattern = r"^(Args|Returns|Raises|Attributes):\n((?: {4}.*\n?)+)"
    return re.sub(pattern, lambda found: _section(*found.groups()) + "\n", docstring, flags=re.MULTILINE).rstrip()


def _entry(name, value):
    yield from (f"### {name}", _signature(name, value), markdown(inspect.getdoc(value)))
    for member, kind in vars(value).items() if inspect.isclass(value) else ():
        if member.startswith("_") or not (inspect.isroutine(kind) or isinstance(kind, property)) or not kind.__doc__:
            continue
        yield f"#### {value.__name__}.{member}"
        if not isinstance(kind, property):
            yield _signature(member, getattr(value, member))
        yield markdown(inspect.getdoc(kind))


def api():
    found = {heading: [f"## {heading}", _link(guide)] for heading, (_, guide) in SUBJECTS.items()}
    for module in (uncann, uncann.ascend, uncann.compiler, uncann.models, uncann.obfuscation):
        for name in sorted(module.__all__):
            value = getattr(module, name)
            home = f"{value.__module__}.{name}"
            (heading,) = (heading for heading, (homes, _) in SUBJECTS.items() if home.startswith(homes))
            found[heading] += _entry(f"{module.__name__}.{name}", value)
    return "\n\n".join([API, *(part for parts in found.values() for part in parts)]) + "\n"


def _spelling(parameter):
    word = parameter.metavar or parameter.name.upper()
    if parameter.param_type_name == "argument":
        return word
    return parameter.opts[0] if parameter.is_flag else f"{parameter.opts[0]} {word}"


def _row(parameter):
    # A table cannot hold a bar inside code.
    spelling = "` or `".join(_spelling(parameter).split("|"))
    default = "" if parameter.default is None or parameter.default is False else f"`{parameter.default}`"
    text = re.sub(r"(?<![\w`-])--[a-z][a-z-]*", r"`\g<0>`", parameter.help)
    return f"| `{spelling}` | {default} | {text} |"


def _command(words, command):
    yield f"{'#' * len(words)} {' '.join(words)}"
    if command.params:
        arguments = [_spelling(p) for p in command.params if p.param_type_name == "argument"]
        options = ["[OPTIONS]"] if len(arguments) < len(command.params) else []
        yield f"```text\n{' '.join([*words, *options, *arguments])}\n```"
    yield command.help
    if len(words) == 2:
        yield _link(GUIDES[words[1]])
    if command.params:
        yield "\n".join(["| Argument | Default | Meaning |", "|---|---|---|", *map(_row, command.params)])
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _command([*words, word], subcommand)


def commands():
    every = sorted(typer.main.get_command(app).commands.items())
    parts = (part for word, command in every for part in _command(["uncann", word], command))
    return "\n\n".join([COMMANDS, *parts]) + "\n"


PAGES = {"api.md": api, "commands.md": commands}

if __name__ == "__main__":
    for file, page in PAGES.items():
        (DOCS / file).write_text(page(), encoding="utf-8")
