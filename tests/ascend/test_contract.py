"""What must hold for every definition, tried on its samples. Its values are tested in `operators/`."""

import itertools
import re
from contextlib import nullcontext

import pytest
import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree

from tests.ascend import forms
from tests.ascend.forms import arguments_for, in_torch, on_chip, on_tensors, outputs_start_as, samples_of
from uncann.ascend.bindings.out_arguments import is_computed
from uncann.ascend.bindings.torch import overload_of
from uncann.ascend.operators import definitions
from uncann.ascend.status import Refusal, Status
from uncann.bench.compare import assert_same_bits

every_definition = pytest.mark.parametrize("operator", definitions(), ids=lambda operator: operator.__name__)
pytestmark = pytest.mark.usefixtures("c_memory")
tensors_in = _pytree.tree_leaves


def calls(operator, *, in_c=False, refused=False):
    """Each form that can make each sample, on its chip, with tensors of its own."""
    for index, sample in enumerate(samples_of(operator)):
        for form in operator.forms:
            arguments = arguments_for(form, samples_of(operator)[index])
            if arguments is not None and form.in_c == in_c and bool(sample.refused) == refused:
                with on_chip(form, sample):
                    print(f"sample {index}, through {form}")
                    yield form, sample, arguments


def expected_of(operator, sample):
    """The plan's outputs and the results, through the first form of PyTorch's that allocates them."""
    for form in operator.forms:
        if (
            not (form.in_c or form.out_roles or form.composite)
            and (arguments := arguments_for(form, sample)) is not None
        ):
            with on_chip(form, sample):
                return forms.planned(form, arguments)[1], seeded(form, arguments)
    return {}, {}


def with_outputs(form, sample, arguments):
    """For a form whose caller brings them. A refused call gets those of the first one that is not."""
    if not form.out_roles:
        return arguments
    valid = (s for s in samples_of(form.operator) if not s.refused and arguments_for(form, s) is not None)
    model = next(valid) if sample.refused else sample
    outputs, _ = expected_of(form.operator, model)
    written = [role for role in form.out_roles if list(form.names.values()).count(form.names[role]) == 1]
    blanks = {role: forms.blank(outputs.get(role)) for role in written}
    if not form.in_c:
        return {role: getattr(blank, "tensor", blank) for role, blank in blanks.items()} | arguments
    return blanks | {role: value for role, value in model.in_c.items() if role in written} | arguments


def seeded(form, arguments):
    """Of copies, since some operators write their arguments."""
    torch.manual_seed(0)
    return in_torch(form, on_tensors(copy_of, arguments))


def copy_of(tensor):
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def padded(tensor):
    """The same values and order of dimensions, with a gap after every row."""
    if tensor.ndim < 2 or not tensor.numel():
        return tensor
    least = max(stride for stride in tensor.stride() if stride <= 1) if min(tensor.stride()) <= 1 else 1
    strides = [stride if stride <= least else 2 * stride for stride in tensor.stride()]
    if 0 in strides:
        return tensor
    spread = tensor.new_empty_strided(tensor.shape, strides)
    spread.view(torch.uint8 if tensor.itemsize == 1 else tensor.dtype).copy_(
        tensor.view(torch.uint8 if tensor.itemsize == 1 else tensor.dtype)
    )
    return spread


def assert_equal(results, expected):
    for ours, theirs in zip(tensors_in(results), tensors_in(expected), strict=True):
        if isinstance(ours, Tensor):
            assert_same_bits(ours, theirs)
        else:
            assert ours == theirs


def assert_alike(results, expected):
    """Sums may be in another order: floats agree to two roundings of the largest, and all else is exact."""
    for ours, theirs in zip(tensors_in(results), tensors_in(expected), strict=True):
        if isinstance(ours, Tensor) and ours.is_floating_point() and ours.itemsize > 1 and ours.numel():
            step = max(torch.finfo(ours.dtype).eps, 2**-17)  # float32 sums of a few hundred terms
            largest = float(theirs.nan_to_num(0, 0, 0).abs().max())
            torch.testing.assert_close(ours, theirs, rtol=0, atol=2 * step * largest, equal_nan=True)
        else:
            assert_equal([ours], [theirs])


def layouts(results):
    return [(t.shape, t.dtype, t.is_contiguous()) if isinstance(t, Tensor) else type(t) for t in tensors_in(results)]


@every_definition
def test_it_is_described(operator):
    assert operator.sources and "```python" in operator.__doc__
    assert all(limit.check.__doc__ and limit.source for limit in operator.limits)
    samples = samples_of(operator)
    if not any(not form.in_c and form.register for form in operator.forms):
        made = {
            form for form in operator.forms for s in samples if not s.refused and arguments_for(form, s) is not None
        }
        assert made == set(operator.forms), "each form needs a sample"
        exceeded = {sample.exceeds for sample in samples}
        assert {limit.name for limit in operator.limits} <= exceeded, "each limit needs a sample"


@every_definition
def test_results_do_not_depend_on_memory_or_on_earlier_calls(operator):
    for form, sample, arguments in calls(operator):
        arguments = with_outputs(form, sample, arguments)
        with outputs_start_as(0):
            expected = seeded(form, arguments)
        with outputs_start_as(0xFF):
            flipped = on_tensors(
                lambda t: t.flip(0) if t.dtype == torch.bfloat16 and t.is_contiguous() else t, arguments
            )
            seeded(form, flipped)
            assert_equal(seeded(form, arguments), expected)
        assert_alike(seeded(form, on_tensors(padded, arguments)), expected)
        if form.out_roles:
            allocated = expected_of(operator, sample)[1]
            computed = [role for role in expected if is_computed(expected_of(operator, sample)[0].get(role))]
            assert_equal([expected[role] for role in computed], [allocated[role] for role in computed])
        elif not form.composite:
            kept = on_tensors(copy_of, arguments)
            in_torch(form, arguments)
            assert_equal(arguments, kept)


@every_definition
def test_kernels_follow_plain_pytorch(operator, monkeypatch):
    for form, sample, arguments in calls(operator):
        arguments, results = with_outputs(form, sample, arguments), []
        for backend in ("cpu", "reference"):
            monkeypatch.setenv("UNCANN_BACKEND", backend)
            results.append(seeded(form, arguments))
        assert_alike(*results)


@every_definition
def test_the_fake_kernel_describes_the_real_one(operator):
    for form, sample, arguments in calls(operator):
        arguments = with_outputs(form, sample, arguments)
        expected = layouts(seeded(form, arguments))
        with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True) as mode:
            try:
                found = layouts(in_torch(form, on_tensors(mode.from_tensor, arguments)))
            except torch._subclasses.fake_tensor.DataDependentOutputException:  # it asks to be left out of graphs
                continue
        for fake, real in zip(found, expected, strict=True):
            is_known = not isinstance(fake, tuple) or all(isinstance(size, int) for size in fake[0])
            assert fake == real if is_known else (len(fake[0]), fake[1]) == (len(real[0]), real[1])


@every_definition
@pytest.mark.slow
@pytest.mark.ci
def test_a_freed_storage_is_refused(operator):
    for form, sample, arguments in calls(operator):
        arguments = with_outputs(form, sample, arguments)
        seeded(form, arguments)  # so that the plan is known
        for role in (role for role, value in arguments.items() if any(map(torch.is_tensor, tensors_in(value)))):
            given = on_tensors(copy_of, arguments)
            if (freed := tensors_in(given[role])[-1]).numel() and not (form.composite and role in form.out_roles):
                freed.untyped_storage().resize_(0)
                with pytest.raises(ValueError, match="must lie within its storage"):
                    in_torch(form, given)


@every_definition
def test_gradients_reach_the_inputs(operator):
    for form, sample, arguments in calls(operator):
        floats = [t for t in tensors_in(arguments) if torch.is_tensor(t) and t.is_floating_point() and t.itemsize > 1]
        if form.out_roles or form.composite or sample.exceeds:
            continue
        for tensor in floats:
            tensor.requires_grad_()
        tracked = [t for t in tensors_in(in_torch(form, arguments)) if torch.is_tensor(t) and t.requires_grad]
        assert not tracked or operator.gradient or operator.backward_raises
        if operator.backward_raises:
            with pytest.raises(RuntimeError, match=f"derivative for npu::{form.name} is not implemented"):
                tracked[0].sum().backward()
        elif tracked and sample.differentiable:
            grads = torch.autograd.grad(tracked, floats, list(map(torch.ones_like, tracked)), allow_unused=True)
            assert any(grad is not None and grad.isfinite().all() for grad in grads)


@every_definition
@pytest.mark.slow
@pytest.mark.ci
def test_no_derivative_is_dropped_in_silence(operator):
    """Neither a second one, nor a tangent."""
    for form, sample, arguments in calls(operator):
        first = next((t for t in tensors_in(arguments) if torch.is_tensor(t) and t.dtype == torch.bfloat16), None)
        if first is None or form.out_roles or form.composite or sample.exceeds or not sample.differentiable:
            continue
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=r"jvp|forward-mode"):
            dual = forward_ad.make_dual(first, torch.ones_like(first))
            in_torch(form, on_tensors(lambda t, a=first, b=dual: b if t is a else t, arguments))
        if operator.gradient and not operator.twice_differentiable and not form.redirect:
            first.requires_grad_()
            for result in [t for t in tensors_in(in_torch(form, arguments)) if torch.is_tensor(t) and t.requires_grad][
                :1
            ]:
                (grad,) = torch.autograd.grad(result.sum(), first, create_graph=True, allow_unused=True)
                with pytest.raises(RuntimeError, match="no second derivative") if grad is not None else nullcontext():
                    torch.autograd.grad(first.sum() + (0 if grad is None else grad.sum()), first)
        return


@every_definition
def test_limits_are_known_and_not_enforced(operator):
    for form, sample, arguments in calls(operator):
        if not form.composite:
            call, _ = forms.planned(form, with_outputs(form, sample, arguments))
            found = {limit.name for limit, _ in call.exceeded(call.given)}
            if any(limit.in_backward and limit.name == sample.exceeds for limit in operator.limits):
                call.needed = set(arguments)
                found = {limit.name for limit, _ in call.exceeded(call.given, in_backward=True)}
            assert sample.exceeds in found if sample.exceeds else not found


@every_definition
def test_c_gives_pytorchs_bytes(operator):
    for form, sample, arguments in calls(operator, in_c=True):
        status, message, buffers = forms.in_c(form, with_outputs(form, sample, arguments))
        if not form.lenient and any(
            sample.exceeds == limit.name and not limit.in_backward for limit in operator.limits
        ):
            assert status and all(buffer.unchanged() for buffer in tensors_in(buffers))
            continue
        assert status == 0, message
        outputs, expected = expected_of(operator, sample)
        written = {form.names[role] for role in form.out_roles}
        for role, found in buffers.items():
            if (
                role in form.out_roles
                and is_computed(outputs.get(role))
                and role in expected
                and role not in sample.in_c
            ):
                assert_equal([buffer.read() for buffer in tensors_in(found)], expected[role])
            elif form.names[role] not in written:
                assert all(buffer.unchanged() for buffer in tensors_in(found))


@every_definition
def test_c_refuses_a_wrong_output_and_a_null_pointer(operator):
    tried = set()
    for form, sample, arguments in calls(operator, in_c=True):
        if form in tried or sample.exceeds:
            continue
        tried.add(form)
        arguments = with_outputs(form, sample, arguments)
        outputs, _ = expected_of(operator, sample)
        for role in (role for role in form.names if role in arguments):
            changes = [None] if role in form.required else []
            if role in form.out_roles and isinstance(arguments[role], Tensor) and is_computed(outputs.get(role)):
                changes += [torch.zeros(arguments[role].shape, dtype=torch.int16), arguments[role].new_zeros([3] * 6)]
            for change in changes:
                status, message, buffers = forms.in_c(form, arguments | {role: change})
                assert status and form.names[role] in message, (role, message)
                assert status == Status.ACLNN_ERR_PARAM_NULLPTR or change is not None
                assert all(buffer.unchanged() for buffer in tensors_in(buffers))


@every_definition
def test_refusals_name_the_argument(operator):
    for form, sample, arguments in calls(operator, refused=True):
        status, role = sample.refused
        with pytest.raises(status if status is NotImplementedError else Refusal) as caught:
            in_torch(form, with_outputs(form, sample, arguments))
        assert re.search(rf"\b{form.names[role]}\b", str(caught.value))
        assert status is NotImplementedError or caught.value.status == status
    for form, sample, arguments in calls(operator, in_c=True, refused=True):
        status, role = sample.refused
        actual, message, buffers = forms.in_c(form, with_outputs(form, sample, arguments))
        assert actual == (Status.ACLNN_ERR_INNER if status is NotImplementedError else status), message
        assert re.search(rf"\b{form.names[role]}\b", message), message
        assert all(buffer.unchanged() for buffer in tensors_in(buffers))


@every_definition
@pytest.mark.slow
@pytest.mark.ci
def test_a_wild_index_is_refused_before_any_write_or_does_no_harm(operator):
    """Some integers are codes, and some indices are padding, so a call may also run."""
    tried = set()
    for sample, form in itertools.product(samples_of(operator), operator.forms):
        if sample.refused or form.in_c or (arguments := arguments_for(form, sample)) is None:
            continue
        indices = {role for role, t in arguments.items() if getattr(t, "dtype", None) in (torch.int32, torch.int64)}
        for role, end in itertools.product(sorted(indices - tried), ("min", "max")):
            given = on_tensors(copy_of, with_outputs(form, sample, arguments))
            given[role][(slice(1),) * given[role].ndim] = getattr(torch.iinfo(given[role].dtype), end)
            kept = on_tensors(copy_of, given)
            with on_chip(form, sample), outputs_start_as(0xFF) as allocated:
                try:
                    in_torch(form, given)
                except Refusal:
                    assert_equal(given, kept)
                    assert all((output == 0xFF).all() for output in allocated)
        tried |= indices


@pytest.mark.slow
@pytest.mark.ci
@every_definition
def test_it_traces_with_symbolic_sizes(operator):
    tried = set()
    for form, _, arguments in calls(operator):
        if form not in tried and not (form.out_roles or form.composite or form.private):
            tried.add(form)
            named = {form.names[role]: value for role, value in arguments.items()}
            torch.library.opcheck(overload_of(form), (), named, test_utils=("test_aot_dispatch_dynamic",))
