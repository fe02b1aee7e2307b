"""# Storage formats

The chip may keep a tensor's elements in another order than its strides say. That order is the storage's *format*.

**In PyTorch, a format is only a label here**, and memory is always plain. As on the chip, the label belongs to the
storage, so views, `Parameter(tensor)` and `parameter.data = tensor` keep it. So do a tensor's `copy.deepcopy`, and
`torch.save` with `torch.load`. `torch_npu.Format` is an `IntEnum` of the formats' numbers.

**In C, FRACTAL_NZ is real.** A matrix `[R, C]` is padded with zeros, cut into tiles of 16 rows and C0 columns, and
stored as `[ceil(C / C0), ceil(R / 16), 16, C0]`, after any batch dimensions. Its descriptor has the matrix's own
`viewDims`, with contiguous strides, or transposed ones if the tiles hold its transpose. C0 is in the name of a format
such as `FRACTAL_NZ_C0_16`. Otherwise it is the last of `storageDims`, if those describe the tiles, or else as many
elements as fill 32 bytes. The memory must have room for the padding.

The private formats of images and filters, such as NC1HWC0, are real in C too, but only `aclnnNpuFormatCast` takes them.
"""
