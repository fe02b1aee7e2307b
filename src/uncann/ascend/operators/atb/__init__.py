"""# ATB operators

These wrap the vendor's Ascend Transformer Boost library. They are in `torch.ops.atb`, and under the same names in
`torch_npu`. They are for inference, have no C form in CANN, and write their results to tensors that the caller brings.
"""
