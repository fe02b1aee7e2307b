"""Ascend programs that were written against the first release still work. `tests/test_release.py` has the rest."""

import enum
import importlib.util
import inspect
import re
from pkgutil import resolve_name

import pytest
import torch
import torch_npu

from tests import public, release
from uncann.ascend.support import page

pytestmark = [pytest.mark.slow, pytest.mark.ci]


def npu(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="npu")


def capture_with_the_mode_in_fourth_place():
    return torch.npu.graph(torch.npu.NPUGraph(), None, None, "relaxed").capture_error_mode == "relaxed"


def mhc_post_in_snake_case():
    x, h_out = npu(2, 4, 128, dtype=torch.bfloat16), npu(2, 128, dtype=torch.bfloat16)
    return (torch.ops.cann_ops_transformer.mhc_post(x=x, h_res=None, h_out=h_out, h_post=npu(2, 4)) == 2).all()


def round_trip_of_the_generator(module):
    return module.set_rng_state(module.get_rng_state(device=None), device=None) is None


def autocast_by_position():
    with torch.npu.amp.autocast(True, torch.bfloat16, cache_enabled=False):
        return (npu(2, 2) @ npu(2, 2)).dtype == torch.bfloat16


def routing_with_a_range():
    experts = torch.tensor([[0], [1]], dtype=torch.int32).npu()
    options = {"expert_num": 2, "active_expert_range": [0, 2], "expert_tokens_num_flag": True}
    return len(torch_npu.npu_moe_init_routing_v2(npu(2, 8), experts, **options)[0]) == 2


RESPELLED = {
    "cann_ops_transformer::mhc_post": mhc_post_in_snake_case,
    "npu::npu_format_cast": lambda: torch_npu.npu_format_cast(input=npu(2, 2), acl_format=2).shape == (2, 2),
    "npu::npu_moe_init_routing_v2": routing_with_a_range,
    "torch.npu.amp.GradScaler": lambda: torch.npu.amp.GradScaler(8.0, 2.0, 0.5, 10, enabled=False).get_scale() == 1,
    "torch.npu.amp.autocast": autocast_by_position,
    "torch.npu.get_device_name": lambda: torch.npu.get_device_name(device=0) == torch.npu.get_device_name(0),
    "torch.npu.get_device_properties": lambda: torch.npu.get_device_properties(device=0).name,
    "torch.npu.get_rng_state": lambda: round_trip_of_the_generator(torch.npu),
    "torch.npu.set_rng_state": lambda: round_trip_of_the_generator(torch.npu),
    "torch.npu.random.get_rng_state": lambda: round_trip_of_the_generator(torch.npu.random),
    "torch.npu.random.set_rng_state": lambda: round_trip_of_the_generator(torch.npu.random),
    "torch.npu.graph": capture_with_the_mode_in_fourth_place,
    "torch_npu.get_npu_format": lambda: torch_npu.get_npu_format(npu(2, 2)) == 2,
    "torch_npu.testing.testcase.TestCase": lambda: resolve_name("torch_npu.testing.testcase.TestCase")(methodName="id"),
}
"""These now have the vendor's signature, and take the released spelling too. Each has a call in that spelling."""


def parameters_of(schema):
    """As a signature, without the types: the dispatcher widens an `int` to `int?` or `SymInt`."""
    arguments = re.search(r"\((.*)\) ->", str(schema))[1].split(", ")
    return f"({', '.join(argument.split()[-1] for argument in arguments)}) -> {len(schema.returns)}"


def then_and_now(line):
    name, is_called, _ = line.partition("(")
    if "::" in name:
        namespace, _, rest = name.partition("::")
        stem, _, overload = rest.partition(".")
        schema = getattr(getattr(getattr(torch.ops, namespace), stem), overload or "default")._schema
        return name + parameters_of(torch._C.parse_schema(line)), name + parameters_of(schema)
    if name.endswith(".transfer_to_npu"):  # importing it would change the process for every later test
        return name, importlib.util.find_spec(name).name
    value = resolve_name(name)
    if not is_called or isinstance(value, enum.EnumType):  # an enum's signature is Python's, and varies with it
        return name, name
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()]
    return line, name + re.sub(r"<function .*? at 0x\w+>", "...", str(inspect.Signature(parameters)))


def test_the_vendors_names_and_signatures_hold():
    then, now = zip(*map(then_and_now, release.lines_of("vendor.txt")), strict=True)
    changed = {text[2:].partition("(")[0]: text for text in public.compare(then, now)[0]}
    assert [text for name, text in changed.items() if name not in RESPELLED] == []


@pytest.mark.parametrize("name", RESPELLED)
def test_a_released_spelling_is_still_taken(name):
    assert RESPELLED[name]()


def test_the_json_keys_of_supported_remain():
    assert set(release.recorded("json keys")["supported"]) <= release.json_keys(page.inventory())


@pytest.mark.parametrize(
    "name", [name for name in release.PAGES if name.startswith("ascend") and release.python_of(name)]
)
def test_its_manuals_examples_run(name, tmp_path, monkeypatch):
    release.run_page(name, tmp_path, monkeypatch)
