"""Reads what `data/release-1` keeps of the first release, and describes today's code in the same terms."""

import hashlib
import importlib.util
import json
import re
import sys
from pathlib import Path

import torch

DATA = Path(__file__).parent / "data"
RELEASE = DATA / "release-1"
PAGES = sorted(page.stem for page in (RELEASE / "manual").iterdir())

JSON_COMMANDS = {
    "eval": "eval plain --fmt e4m3 --layers 1 --max-tokens 8",
    "quantize": "quantize plain packed",
    "eval of a checkpoint": "eval packed --baseline plain --max-tokens 8",
    "obfuscate": "obfuscate plain locked --model-key 7 --data-key 2147483647",
    "restore": "restore locked restored",
    "key list": "key list",
}
"""They run in this order, beside a model in `plain`."""


def recorded(name):
    return json.loads((RELEASE / "recorded.json").read_text("utf-8"))[name]


def lines_of(name):
    return (RELEASE / name).read_text("utf-8").splitlines()


def blocks(page, *languages):
    found = re.findall(r"```(\w+)\n(.*?)```", (RELEASE / "manual" / f"{page}.md").read_text("utf-8"), re.DOTALL)
    return [code for language, code in found if language in languages]


def python_of(page):
    return "\n".join(blocks(page, "python", "py"))


def run_page(page, folder, monkeypatch):
    """Its Python blocks, as one module of this process."""
    (file := folder / "released_page.py").write_text(python_of(page), "utf-8")
    spec = importlib.util.spec_from_file_location(file.stem, file)
    monkeypatch.setitem(sys.modules, file.stem, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)


def json_keys(value, path=""):
    """Each key's path, such as `.cases[].seconds.copy`."""
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in (f"{path}.{key}", *json_keys(item, f"{path}.{key}"))}
    return {found for item in value for found in json_keys(item, f"{path}[]")} if isinstance(value, list) else set()


def decoded_digest(model):
    """Of every tensor of a model as float32, with the MX weights decoded."""
    from uncann.mx.tensor import wrap

    tensors = dict(model.named_parameters())
    for name, layer in model.named_modules():
        if hasattr(layer, "codes"):
            tensors = {key: value for key, value in tensors.items() if key not in (f"{name}.codes", f"{name}.scales")}
            tensors[f"{name}.weight"] = wrap(layer.codes, layer.scales, layer.fmt).dequantize()
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tuple(tensor.shape)}".encode() + tensor.detach().to(torch.float32).numpy().tobytes())
    return digest.hexdigest()
