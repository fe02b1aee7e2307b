"""PyTorch's own database of operators, and a real model."""

import re
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map


def to_npu(value):
    """With its strides, and whatever else its storage holds."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_conj():
        storage = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).npu().untyped_storage()
        return value.new_empty(0, device="npu").set_(storage, value.storage_offset(), value.shape, value.stride())
    return (
        value.npu()
        if isinstance(value, torch.Tensor)
        else "npu"
        if isinstance(value, str) and value == "cpu"
        else value
    )


def agrees(op):
    for _, sample in zip(range(5), op.sample_inputs("cpu", torch.float32), strict=False):
        arguments = (sample.input, *sample.args), sample.kwargs
        args, kwargs = tree_map(to_npu, arguments)
        if op.name == "tensor_split":  # whose indices must be on the CPU for any device
            args = (args[0], *sample.args)
        torch.manual_seed(0)
        expected = tree_leaves(op(*arguments[0], **arguments[1]))
        torch.manual_seed(0)
        actual = tree_leaves(op(*args, **kwargs))
        if "empty" in op.name or op.name.startswith("resize"):  # they leave memory unset
            actual, expected = ([torch.zeros_like(t) for t in results] for results in (actual, expected))
        torch.testing.assert_close(actual, expected, equal_nan=True, check_device=False)


@pytest.mark.slow
def test_pytorchs_operators_give_the_cpus_results():
    """Within `assert_close`'s float32 tolerance, since a few take another route on any device but the CPU."""
    from torch.testing._internal.common_methods_invocations import op_db

    # The jiterator's claim the CPU, but run only on CUDA.
    operators = [op for op in op_db if torch.float32 in op.supported_dtypes("cpu") and "jiterator" not in op.name]
    failures = {}
    for op in operators:
        try:
            agrees(op)
        except Exception as error:
            failures[op.full_name] = str(error)[:200]
    page = (Path(__file__).parents[3] / "docs" / "ascend.md").read_text(encoding="utf-8")
    assert set(failures) == set(re.findall(r"`([^`]+)`", re.search(r"The others are (.*?)\n\n", page, re.DOTALL)[1])), (
        failures
    )
    assert len(failures) <= len(operators) / 100


@pytest.mark.hub
def test_smollm2_generates_the_cpus_tokens():
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The three primary colours are", return_tensors="pt")
    expected = model.generate(**prompt, max_new_tokens=24, do_sample=False)
    actual = model.to("npu").generate(**prompt.to("npu"), max_new_tokens=24, do_sample=False)
    assert actual.is_npu and torch.equal(actual.cpu(), expected)
