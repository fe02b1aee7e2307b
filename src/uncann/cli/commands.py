"""The table of commands. Each imports torch only when it runs, so that `--help` is quick."""

import logging
import re
import sys
from typing import Annotated

import typer

import uncann
from uncann.cli.bench import bench
from uncann.cli.check import check
from uncann.cli.eval import evaluate
from uncann.cli.interrupts import heeding_interrupts
from uncann.cli.key import key
from uncann.cli.obfuscate import obfuscate
from uncann.cli.quantize import quantize
from uncann.cli.restore import restore
from uncann.cli.run import run
from uncann.cli.sdk import sdk
from uncann.cli.supported import supported

_EXTRAS = dict.fromkeys(("transformers", "huggingface_hub", "safetensors", "tokenizers"), "models")
_EXTRAS |= {"matplotlib": "plot", "triton": "gpu"}
_NO_MEMORY = re.compile(r"(can't allocate memory|not enough memory|out of memory|std::bad_alloc).*")
"""The words of PyTorch's allocators, which all raise a `RuntimeError`."""

app = typer.Typer(
    help="Ascend's fused LLM operators, without the Ascend.",
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("eval")(evaluate)
app.command()(quantize)
app.command()(obfuscate)
app.command()(restore)
app.command()(bench)
app.command()(check)
app.command(context_settings={"allow_interspersed_args": False})(run)
app.command()(sdk)
app.command()(supported)
app.add_typer(key, name="key")


def _print_version(wanted: bool) -> None:
    if wanted:
        print("uncann", uncann.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def dispatch(args: list[str]) -> int:
    """Run a command. A user's mistake, or a lack of memory, is one line on standard error, and the exit status 2."""
    logging.disable(logging.WARNING)  # torchao and transformers report on their own start-up
    try:
        with heeding_interrupts():
            return app(args or ["--help"], prog_name="uncann", standalone_mode=False) or 0
    except typer.TyperException as error:
        message = error.format_message()
    except (ValueError, OSError) as error:
        message = str(error)
    except MemoryError:
        message = "ran out of memory"
    except RuntimeError as error:
        if not (found := _NO_MEMORY.search(str(error))):
            raise
        message = f"ran out of memory: {found[0]}"
    except ModuleNotFoundError as error:
        if not (extra := _EXTRAS.get((error.name or "").partition(".")[0])):
            raise
        message = f"this needs {error.name}, from the {extra} extra; in uncann's folder, run: pip install '.[{extra}]'"
    print("uncann:", " ".join("".join(c if c.isprintable() else " " for c in message).split()), file=sys.stderr)
    return 2
