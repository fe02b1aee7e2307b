import torch

weights = torch.rand(4, dtype=torch.float64, device="npu")
spread = weights.repeat_interleave(2)
