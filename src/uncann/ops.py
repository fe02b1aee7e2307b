"""Importing this module registers every operator in `torch.ops.uncann`."""

from uncann.mhc.modules import CollapseStreams as CollapseStreams
from uncann.mhc.modules import ExpandStreams as ExpandStreams
from uncann.mhc.modules import HyperConnection as HyperConnection
from uncann.mhc.post import mhc_post as mhc_post
from uncann.mhc.pre import mhc_head as mhc_head
from uncann.mhc.pre import mhc_pre_sinkhorn as mhc_pre_sinkhorn
from uncann.mhc.pre import mhc_pre_sinkhorn_mixed as mhc_pre_sinkhorn_mixed
from uncann.mhc.pre import mhc_pre_sinkhorn_trace as mhc_pre_sinkhorn_trace
from uncann.mhc.sinkhorn import sinkhorn as sinkhorn
from uncann.mhc.step import mhc_step as mhc_step
from uncann.mx.linear import mx_linear as mx_linear
from uncann.mx.norm import add_rms_norm as add_rms_norm
from uncann.mx.norm import rms_norm as rms_norm
from uncann.mx.norm_quant import add_rms_norm_mx_quant as add_rms_norm_mx_quant
from uncann.mx.norm_quant import rms_norm_mx_quant as rms_norm_mx_quant
from uncann.mx.quantize import mx_quantize as mx_quantize
from uncann.mx.rotate import mx_rotate as mx_rotate
from uncann.mx.swiglu import swiglu_mx_quant as swiglu_mx_quant
from uncann.mx.tensor import MXTensor as MXTensor
from uncann.mx.transfer import copy as copy
from uncann.obfuscation.client import operators as _obfuscation  # noqa: F401
from uncann.runtime.pool import empty_pool as empty_pool
