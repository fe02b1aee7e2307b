"""The `uncann` command."""

import sys


def main(args: list[str] | None = None) -> int:
    """Run the command line, and return the exit status.

    The imports are in here so that Ctrl-C ends them quietly too.
    """
    try:
        from uncann.cli.interrupts import heeding_interrupts

        with heeding_interrupts():
            from uncann.cli.commands import dispatch
        return dispatch(sys.argv[1:] if args is None else args)
    except KeyboardInterrupt:
        return 130
