"""aclnnObfuscationSetupV2 and aclnnObfuscationCalculateV2."""

import math

import torch

from uncann.ascend.aclnn.executors import Arguments, Plan
from uncann.ascend.rules import MAX_RANK, check_dtype, check_given, check_option, check_rank, check_shape
from uncann.ascend.status import INVALID, Refusal
from uncann.obfuscation import limits
from uncann.obfuscation.client import checks, connection
from uncann.runtime.transfer import move_bits

_SETTINGS = ("hiddenSize", "tpRank", "cmd", "modelObfSeedId", "dataObfSeedId", "threadNum")


def setup(given: Arguments) -> Plan:
    """Opens, or closes `fdToClose`. The launch does either, and writes the connection's number to `fd`."""
    check_given(fd=(fd := given["fd"]))
    check_dtype("fd", fd, (torch.int32,))
    if math.prod(fd.shape) != 1:
        raise Refusal(INVALID, f"fd must have one element, got shape {fd.shape}")
    check_option("cmd", given["cmd"], (1, 2, *checks.RELEASES))
    if given["cmd"] in checks.RELEASES:
        connection.find("fdToClose", number := given["fdToClose"])

        def close() -> None:
            connection.find("fdToClose", number, remove=True).close()
            fd.view("fd").fill_(number)

        return Plan((), ["fd"], close)

    check_option("dataType", given["dataType"], sorted(checks.DATA_TYPES.values()))
    limits.share("obfCoefficient", given["obfCoefficient"])
    names = dict(zip(limits.Settings._fields, _SETTINGS, strict=False))
    settings = limits.Settings(*(given[name] for name in _SETTINGS)).checked(**names)
    return Plan((), ["fd"], lambda: fd.view("fd").fill_(connection.connect(settings)))


def calculate(given: Arguments) -> Plan:
    x, y = given["x"], given["y"]
    check_given(x=x, y=y)
    check_dtype("x", x, checks.DATA_TYPES)
    check_dtype("y", y, (x.dtype,))
    check_rank("x", x, 1, MAX_RANK)
    width = connection.find("fd", given["fd"]).settings.width
    check_shape("x", x, (*x.shape[:-1], width))
    check_shape("y", y, x.shape)
    check_option("param", given["param"], (0, width))
    check_option("cmd", given["cmd"], (1,))
    c = limits.share("obfCoefficient", given["obfCoefficient"])

    def run() -> None:
        move_bits(y.view("y"), connection.find("fd", given["fd"]).permute(x.view("x"), c), False)

    return Plan(["x"], ["y"], run, [("y", "x")])
