"""Importing this module registers every operator in `torch.ops.uncann`."""

from uncann.mx.norm import add_rms_norm as add_rms_norm
from uncann.mx.norm import rms_norm as rms_norm
from uncann.mx.norm_quant import add_rms_norm_mx_quant as add_rms_norm_mx_quant
from uncann.mx.norm_quant import rms_norm_mx_quant as rms_norm_mx_quant
from uncann.mx.quantize import mx_quantize as mx_quantize
from uncann.mx.swiglu import swiglu_mx_quant as swiglu_mx_quant
from uncann.mx.tensor import MXTensor as MXTensor
