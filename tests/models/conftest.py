import pytest
import torch


@pytest.fixture
def eagerly():
    """compressed-tensors compiles its FP4 packing, which takes far longer than these tests do."""
    with torch.compiler.set_stance("force_eager"):
        yield
