"""`torch.compile` for Ascend code: npu tensors, the vendor's spellings of the chains, and its backends."""
