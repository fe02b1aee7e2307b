"""`uncann key`. No command here prints a key, or takes one as an argument."""

import contextlib
import enum
import getpass
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from uncann.cli.output import JsonFlag, print_json, print_table
from uncann.obfuscation.limits import SECRET_LENGTHS

_MAX_SECRET_BYTES = 4096
_MAX_UID = 2**32 - 2
_ON_THE_COMMAND_LINE = "give only the kind and the id, a number: `uncann key import` reads a secret from standard input"


class _SecretGuardingGroup(TyperGroup):
    """A group of commands that refuses an argument long enough to be a secret, before the parser could repeat it."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args[:1] != ["serve"] and any(len(arg) >= SECRET_LENGTHS[0] for arg in args):
            raise ValueError(_ON_THE_COMMAND_LINE)
        return super().parse_args(ctx, args)


key = typer.Typer(
    cls=_SecretGuardingGroup, help="Manage the keys of obfuscated models, and serve them.", rich_markup_mode=None
)


class KeyKind(enum.Enum):
    model = "model"
    data = "data"


KindArgument = Annotated[
    KeyKind, typer.Argument(help="A model key shuffles the hidden axis, a data key the vocabulary.")
]
IdArgument = Annotated[int, typer.Argument(help="From 0 to 2147483647.")]


def _report(verb: str, kind: KeyKind, id: int) -> None:
    from uncann.obfuscation import derivation, keys

    check = derivation.check(keys.read(kind.value, id))
    print(f"{verb} {kind.value} key {id}, with the check {check}, in {keys.directory()}")


@key.command()
def new(kind: KindArgument, id: IdArgument) -> None:
    """Make a random key. Back it up: nothing else opens what is locked with it."""
    from uncann.obfuscation import keys

    keys.new(kind.value, id)
    _report("Made", kind, id)


# Short stray arguments are caught here too, since the shell cuts an unquoted secret into words.
@key.command("import", context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def import_key(
    context: typer.Context, kind: KindArgument, id: Annotated[str, typer.Argument(help="From 0 to 2147483647.")]
) -> None:
    """Make a key from a secret of 32 to 112 characters, read from standard input."""
    from uncann.obfuscation import keys

    if context.args or not (id.isdecimal() and len(id) <= 10):
        raise ValueError(_ON_THE_COMMAND_LINE)
    if sys.stdin is None:
        raise ValueError("the secret must come on standard input, which is closed")
    if sys.stdin.isatty():
        try:
            secret = getpass.getpass("Secret: ")
        except EOFError:
            secret = ""
    else:
        secret = sys.stdin.buffer.read(_MAX_SECRET_BYTES).decode("utf-8-sig", "surrogateescape")
    keys.import_secret(kind.value, int(id), secret.strip())
    _report("Imported", kind, int(id))


@key.command("list")
def list_keys(json: JsonFlag = False) -> None:
    """Show each key's id and check, a fingerprint that does not give the key away."""
    from uncann.obfuscation import derivation, keys

    rows = [{"kind": kind, "id": id, "check": derivation.check(keys.read(kind, id))} for kind, id in keys.registered()]
    if json:
        print_json(rows)
    elif rows:
        print_table(["Kind", "Id", "Check"], [list(map(str, row.values())) for row in rows], labels=3)
    else:
        print(f"There are no keys in {keys.directory()}. `uncann key new model 1` makes one.")


@key.command()
def delete(
    kind: KindArgument, id: IdArgument, yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False
) -> None:
    """Delete a key, after asking."""
    from uncann.obfuscation import keys

    keys.locate(kind.value, id)
    if not yes:
        question = f"Delete {kind.value} key {id}? Without a backup, what is locked with it is lost. [y/N] "
        print(question, end="", flush=True)
        if sys.stdin is None or sys.stdin.readline(100).strip().lower() not in ("y", "yes"):
            raise ValueError(f"{kind.value} key {id} was kept: answer y, or pass --yes, to delete it")
    keys.delete(kind.value, id)
    print(f"Deleted {kind.value} key {id}")


def _uid(user: str) -> int:
    import pwd

    if user.isdecimal() and int(user) <= _MAX_UID:
        return int(user)
    try:
        return pwd.getpwnam(user).pw_uid
    except KeyError:
        raise ValueError(f"--allow must be a user's name or number, got {user!r}") from None


@key.command()
def serve(
    socket: Annotated[Path, typer.Argument(envvar="UNCANN_KEY_SOCKET", help="The Unix socket to listen at.")],
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="USER", help="A name or a number. Repeat it for more. [default: only this user]"),
    ] = None,
) -> None:
    """Run the key service as a daemon, until it is interrupted. Clients name its socket in UNCANN_KEY_SOCKET."""
    from uncann.obfuscation import keys
    from uncann.obfuscation.service import daemon

    users = sorted(set(map(_uid, allow))) if allow else [os.geteuid()]
    count = len(keys.registered())
    with contextlib.suppress(KeyboardInterrupt), daemon.listening(socket) as listener:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        admitted = ", ".join(map(str, users))
        print(f"Serving {keys.directory()} (keys: {count}) at {socket} (users: {admitted})", flush=True)
        daemon.serve(listener, users, keys.directory())
