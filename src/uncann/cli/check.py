"""`uncann check`"""

import typer

from uncann.cli.output import JsonFlag, print_json, print_table, progress


def check(json: JsonFlag = False) -> None:
    """Test this machine's kernels against the reference. Exits with 1 if any differs."""
    from uncann.bench import machine
    from uncann.bench.check import checks

    results = []
    for item in progress(checks(), "Checking"):
        failure = None
        try:
            item.run()
        except AssertionError as error:
            failure = " ".join(str(error).split())
        results.append({"operator": item.operator, "dtype": str(item.dtype).removeprefix("torch."), "failure": failure})

    failed = sum(result["failure"] is not None for result in results)
    if json:
        print_json({"machine": machine.describe(), "passed": not failed, "checks": results})
    else:
        print(machine.summary(machine.describe()), end="\n\n")
        rows = [[str(result["operator"]), str(result["dtype"]), result["failure"] or "ok"] for result in results]
        print_table(["Operator", "Dtype", "Result"], rows, labels=3)
        print(f"\n{len(results) - failed} passed, {failed} failed")
    if failed:
        raise typer.Exit(1)
