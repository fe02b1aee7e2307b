"""`uncann check`"""

from typing import Annotated

import typer

from uncann.cli.output import JsonFlag, print_json, print_table, progress


def check(
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. The default is all.")] = None,
    json: JsonFlag = False,
) -> None:
    """Test this machine's kernels against the reference. Exits with 1 if any differs.

    The output is what a bug report needs.
    """
    from uncann.bench import machine
    from uncann.bench.check import checks

    devices = machine.devices() if device is None else [machine.find_device(device)]
    machines, system = [machine.describe(where) for where in devices], machine.system()
    if not json:  # first, so that it is there even if a kernel ends the process
        print(*map(machine.summary, machines), machine.system_summary(system), "", sep="\n", flush=True)
    results = []
    work = [(where, item) for where in devices for item in checks() if item.applies_to(where)]
    for where, item in progress(work, "Checking"):
        failure = None
        try:
            item.run(where)
        except (ValueError, ModuleNotFoundError):  # a bad setting or a missing extra
            raise
        except Exception as error:  # a kernel that differs, or does not compile: the others are still worth checking
            kind = "" if isinstance(error, AssertionError) and str(error) else type(error).__name__ + ":"
            failure = " ".join(f"{kind} {error}".split())
        dtype = str(item.dtype).removeprefix("torch.")
        results.append({"device": str(where), "operator": item.operator, "dtype": dtype, "failure": failure})

    failed = sum(result["failure"] is not None for result in results)
    if json:
        print_json({"machines": machines, "system": system, "passed": not failed, "checks": results})
    else:
        rows = [[value or "ok" for value in result.values()] for result in results]
        print_table(["Device", "Operator", "Dtype", "Result"], rows, labels=4)
        print(f"\n{len(results) - failed} passed, {failed} failed")
    if failed:
        raise typer.Exit(1)
