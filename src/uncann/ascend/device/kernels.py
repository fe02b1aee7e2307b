"""Which kernel each of PyTorch's operators gets on the npu device."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from uncann.ascend.device import dispatch, memory, native, private, state, widening
from uncann.ascend.device.distributed import batch_norm
from uncann.ascend.device.limits import kernels as limits

aten: Any = torch.ops.aten

# These read and write only sizes and pointers.
_WITHOUT_DATA = [aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default]
_WITHOUT_DATA += [aten.view_as_real.default, aten.view_as_complex.default, aten.set_.source_Tensor]
_WITHOUT_DATA += [aten.set_.source_Storage, aten.set_.source_Storage_storage_offset]

# PyTorch's own code for any device is right for these, and a call on the host would not be.
_LEFT_ALONE = {"_pack_padded_sequence", "is_pinned", "_pin_memory", "is_same_size", "_has_same_storage_numel"}
_LEFT_ALONE |= {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "_lazy_clone", "copy", "_to_cpu"}

_FLASH_ATTENTION = 1


def _runs_whole_on_the_host(op: Any) -> bool:
    """Whether a composite operator goes to the host whole, which is quicker and gives the CPU's very result."""
    views = op.is_view or torch.Tag.inplace_view in op.tags
    return not (views or op._opname in _LEFT_ALONE or "sparse" in op._opname or "nested" in op._opname)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any = None,
    dropout: float = 0.0,
    causal: bool = False,
    **kwargs: Any,
) -> Tensor:
    """Attention by the CPU's fused kernel, where the CPU would take it.

    PyTorch's default builds the whole matrix of scores.
    """
    tensors = [query, key, value] if mask is None else [query, key, value, mask]
    if all((private.is_plain(t) or private.is_traced(t)) and t.device == query.device for t in tensors):
        choose = private.cpu_kernel(aten._fused_sdp_choice.default)
        if choose(*tensors, dropout_p=dropout, is_causal=causal, **kwargs) == _FLASH_ATTENTION:
            if mask is not None and mask.dtype == torch.bool:
                mask = query.new_zeros(()).where(mask, -torch.inf)
            flash = aten._scaled_dot_product_flash_attention_for_cpu
            return flash(query, key, value, dropout, causal, attn_mask=mask, scale=kwargs.get("scale"))[0]
    return aten.scaled_dot_product_attention.default.decompose(query, key, value, mask, dropout, causal, **kwargs)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(x: Tensor, h: Tensor, c: Tensor, x_bias: Any = None, h_bias: Any = None) -> tuple[Tensor, ...]:
    gates = _biased(x, x_bias) + _biased(h, h_bias)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    c = forget_gate.sigmoid() * c + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * c.tanh(), c, gates


def _gru_cell(x: Tensor, h: Tensor, state: Tensor, x_bias: Any = None, h_bias: Any = None) -> tuple[Tensor, ...]:
    x_reset, x_update, x_new = _biased(x, x_bias).chunk(3, 1)
    h_reset, h_update, h_new = _biased(h, h_bias).chunk(3, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return (state - new) * (x_update + h_update).sigmoid() + new, new


def _can_swap_data(tensor: Tensor, other: Tensor) -> bool:
    """Whether two tensors may swap their data. Only then does `Module.to` keep a parameter, and so its ties."""
    return all(t.layout == torch.strided and t.device.type in ("cpu", "npu") for t in (tensor, other))


def _empty_again(tensor: Tensor) -> Tensor:
    nothing = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return private.point_at(tensor, memory.label(nothing.untyped_storage(), tensor.device), nothing)


def _refuse_sparse(op: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(f"{op}: uncann's npu device has only dense, unquantized tensors")


def _to_the_current_device(library: torch.library.Library) -> None:
    """Make `to("npu")` go to the current device. For a device made in Python, PyTorch would fill in the index 0."""

    def fill_in(value: Any) -> Any:
        return state.device_of(value) if isinstance(value, torch.device) and value.type == "npu" else value

    def to(kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Tensor:
        return kernel.call_boxed(keys, *map(fill_in, args), **{name: fill_in(value) for name, value in kwargs.items()})

    for op in (aten.to.device, aten.to.dtype_layout):
        kernel = functools.partial(to, torch.library.get_kernel(op, "CPU"))
        for key in ("CPU", "AutogradCPU", "PrivateUse1", "AutogradPrivateUse1"):
            library.impl(op, kernel, key, with_keyset=True)


def _register_on_host(library: torch.library.Library, op: Any) -> None:
    """Run an operator on the host although it would not reach the fallback, which does that for the others."""
    touches_data = op not in _WITHOUT_DATA
    kernel = functools.partial(dispatch.run, op) if touches_data else private.cpu_kernel(op)
    if native.library:
        native.library.bind_kernel(op.name().encode(), touches_data)
    library.impl(op, kernel, native.PYTHON_KEY if native.library else "PrivateUse1")


def register(everything: torch.library.Library, library: torch.library.Library) -> None:
    everything.fallback(dispatch.run, native.PYTHON_KEY if native.library else "PrivateUse1")
    for kind in ("Sparse", "SparseCsr", "Quantized"):
        everything.fallback(_refuse_sparse, f"{kind}PrivateUse1")

    composites = private.aten_operators("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    kernels: dict[Any, Callable[..., Any]] = {aten.set_.default: _empty_again}
    kernels[aten.record_stream.default] = lambda tensor, stream: None
    kernels |= batch_norm.KERNELS | widening.KERNELS
    kernels[aten._lazy_clone.default] = aten.clone.default  # copying on write needs an allocator
    # "No" keeps `nn.TransformerEncoder` from making nested tensors of a padded batch.
    kernels[aten._nested_tensor_from_mask_left_aligned.default] = lambda tensor, mask: False
    # Autograd sees through these.
    in_other_operators: dict[Any, Callable[..., Any]] = {
        aten.scaled_dot_product_attention.default: _attention,
        aten._thnn_fused_lstm_cell.default: _lstm_cell,
        aten._thnn_fused_gru_cell.default: _gru_cell,
        aten._has_compatible_shallow_copy_type.default: _can_swap_data,
        **widening.IN_OTHER_OPERATORS,
    }
    for op in {*filter(_runs_whole_on_the_host, composites), *_WITHOUT_DATA} - {*kernels, *in_other_operators}:
        _register_on_host(library, op)
    limits.register(library, kernels, in_other_operators)
    for op, kernel in (kernels | in_other_operators).items():
        library.impl(op, kernel, "PrivateUse1")
    private.hide_from_dynamo(widening)
    for op, kernel in in_other_operators.items():
        library.impl(op, kernel, "AutogradPrivateUse1")
    state.on_leaving_the_first.append(functools.partial(_to_the_current_device, library))
