"""uncann's emulation of inductor_npu_ext. It gives plain `torch.compile` the exact rules and concat fusion."""

import torch_npu as _torch_npu  # noqa: F401
from torch._inductor import config as _config

from uncann.compiler import concat as _concat
from uncann.compiler import fusion as _fusion

_earlier = _fusion.users_passes(_config.post_grad_custom_pre_pass)
_config.post_grad_custom_pre_pass = _fusion.FusionPass((*_fusion.EXACT, _concat.RULE), _earlier)
