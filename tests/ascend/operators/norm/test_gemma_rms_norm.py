import torch

from tests.ascend.mx_oracle import randn


def test_one_is_added_before_gamma_is_rounded():
    x, gamma = randn(4, 3, 40), randn(3, 40) / 256
    y, rstd = torch.ops.npu.npu_gemma_rms_norm(x, gamma, 0.25)
    expected = (x.double().square().mean((1, 2), keepdim=True) + 0.25) ** -0.5
    torch.testing.assert_close(rstd.double(), expected, rtol=2**-20, atol=0)  # a float32 sum of 120 squares
    # One rounding to bfloat16, after those to float32.
    torch.testing.assert_close(y.double(), x * expected * (1 + gamma.double()), rtol=2**-8 + 2**-18, atol=0)
