"""`npu-smi info`, which `uncann run` puts on the PATH. It shows the whole machine, whatever is visible to a process."""

import argparse
import sys

from uncann import __version__
from uncann.ascend import settings

_WIDTHS = (27, 15, 52)


def _row(*cells: str) -> str:
    widths = _WIDTHS if len(cells) > 1 else (sum(_WIDTHS) + 2,)
    return "|" + "|".join(f" {cell}".ljust(width) for cell, width in zip(cells, widths, strict=True)) + "|"


def _rule(mark: str) -> str:
    return "+" + "+".join(mark * width for width in _WIDTHS) + "+"


def _name() -> str:
    return settings.DEVICE_NAMES[settings.chip()].removeprefix("Ascend")


def _table(count: int) -> list[str]:
    """The lines of `npu-smi info`. What only hardware or a driver could know is a dash."""
    size = (settings.memory() or settings.host_memory()) >> 20
    lines = ["+" + "-" * (sum(_WIDTHS) + 2) + "+", _row(f"npu-smi of uncann {__version__}: these devices are emulated")]
    lines += [_rule("-"), _row("NPU   Name", "Health", "Power(W)    Temp(C)           Hugepages-Usage(page)")]
    lines += [_row("Chip", "Bus-Id", "AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)"), _rule("=")]
    for index in range(count):
        lines.append(_row(f"{index:<6}{_name()}", "OK", f"{'-':<12}{'-':<18}0    / 0"))
        lines += [_row("0", "-", f"{'-':<12}{'0    / 0':<18}-    / {size}"), _rule("=")]
    lines += [_rule("-"), _row("NPU     Chip", "Process id", "Process name             | Process memory(MB)")]
    return [*lines, _rule("="), _row("uncann does not list processes"), _rule("=")]


def _fields(fields: dict[str, object]) -> list[str]:
    return [f"\t{name:<31}: {value}" for name, value in fields.items()]


def _report(kind: str, index: int) -> list[str]:
    if kind == "health":
        return _fields({"NPU ID": index, "Chip Count": 1, "Health": "OK"})
    if settings.chip() == settings.ASCEND_910B:
        names = {"Chip Type": "Ascend", "Chip Name": _name()}
    else:
        names = dict(zip(("Chip Name", "NPU Name"), f"Ascend{_name()}".split("_"), strict=True))
    return _fields({"NPU ID": index, "Chip ID": 0, **names, "Product Name": "uncann"})


def main() -> None:
    parser = argparse.ArgumentParser("npu-smi", description="uncann's stand-in for the vendor's tool.")
    parser.add_argument("command", choices=["info"])
    view = parser.add_mutually_exclusive_group()
    view.add_argument("-l", action="store_true", help="list the devices")
    view.add_argument("-m", action="store_true", help="map the devices to their chips")
    view.add_argument("-t", choices=["board", "health"], help="report on the device that -i names")
    parser.add_argument("-i", type=int, metavar="ID", help="a device")
    parser.add_argument("-c", type=int, choices=[0], help="its chip")
    options = parser.parse_args()
    count = settings.devices()
    if options.t:
        if options.i not in range(count):
            parser.error(f"-i must be from 0 to {count - 1}, got {options.i}")
        lines = _report(options.t, options.i)
    elif options.i is not None or options.c is not None:
        parser.error("-i and -c need -t")
    elif options.l:
        lines = _fields({"Total Count": count})
        for index in range(count):
            lines += ["", *_fields({"NPU ID": index, "Chip Count": 1})]
    elif options.m:
        rows = [("NPU ID", "Chip ID", "Chip Logic ID", "Chip Name")]
        rows += [(str(index), "0", str(index), f"Ascend {_name()}") for index in range(count)]
        lines = ["\t" + "".join(cell.ljust(31) for cell in row).rstrip() for row in rows]
    else:
        lines = _table(count)
    print("\n".join(lines))


if __name__ == "__main__":
    try:
        main()
    except ValueError as error:
        print(f"npu-smi: {error}", file=sys.stderr)
        sys.exit(2)
