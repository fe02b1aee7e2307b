"""The gated delta rule over whole sequences, a chunk of tokens at a time."""

from collections.abc import Iterator
from math import inf

import torch
from torch import Tensor

from uncann.ascend.contract import C, Operands, Outputs, Sample, Torch, VendorOperator, like, normal, vendor
from uncann.ascend.operators.quant.codes import widened
from uncann.ascend.settings import ONLY_950
from uncann.ascend.status import INVALID, NULL, TILING

_CHUNK, _MAX_HEADS, _MAX_HEAD_SIZE = 64, 64, 128
_FORGOTTEN = -60
"""The logarithm of a decay that is taken as 0, which keeps slow subnormal numbers out of the products."""


def _decay(logarithm: Tensor) -> Tensor:
    return logarithm.float().masked_fill_(logarithm <= _FORGOTTEN, -inf).exp_()


def _advance(state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor) -> Tensor:
    """Takes `state` `[Nk, G, Dv, Dk]` past a chunk, in place, and returns the chunk's results.

    `q` and `k` are `[Nk, 1, C, Dk]`, `v` is `[Nk, G, C, Dv]`, and `beta` and `g` are `[Nk, G, C, 1]`. With `d[i, j]`
    the decay from token j to token i, token i writes `u[i] = beta[i] * (v[i] - what the state holds for k[i])`, and the
    state there holds the earlier writes: a triangular system for `u`.
    """
    total = g.clamp_min(_FORGOTTEN).double().cumsum(2)  # float32 would lose the differences of long sums
    from_start, between = _decay(total), _decay(total - total.mT).tril_()
    surprise = (v - from_start * (k @ state.mT)).mul_(beta)
    u = torch.linalg.solve_triangular((between * (k @ k.mT)).mul_(beta), surprise, upper=False, unitriangular=True)
    out = ((between * (q @ k.mT)) @ u).addcmul_(from_start, q @ state.mT)
    state.mul_(from_start[:, :, -1:]).add_((u.mT * between[:, :, -1:]) @ k)
    return out


@vendor(
    Torch(
        "npu_chunk_gated_delta_rule(Tensor query, Tensor key, Tensor value, *, Tensor? beta=None, "
        "Tensor? initial_state=None, Tensor? actual_seq_lengths=None, float? scale=None, Tensor? g=None) "
        "-> (Tensor, Tensor)"
    ),
    C(
        "ChunkGatedDeltaRule(query, key, value, beta, initialState, actualSeqLengths, gOptional, float scaleValue, "
        "out, finalState)",
        shape_status=TILING,
        scale="scaleValue",
    ),
)
class ChunkGatedDeltaRule(VendorOperator):
    """Gated DeltaNet's prefill. It returns each token's result, shaped as `value`, and each sequence's last state.

    For each head and token, the state `S` decays to `exp(g) * S`, then gains `beta * outer(v - S @ k, k)`, and the
    result is `S @ q * scale`. Memory beyond the arguments and results does not grow with the sequence.

    | Argument | Shape | dtype |
    |---|---|---|
    | `query`, `key` | `[T, Nk, Dk]` | bfloat16 |
    | `value` | `[T, Nv, Dv]` | bfloat16 |
    | `beta`, `g` | `[T, Nv]` | bfloat16, float32 |
    | `initial_state` | `[B, Nv, Dv, Dk]` | bfloat16, and on the 950 also float32 |
    | `actual_seq_lengths` | `[B]`: the lengths, not their running totals | int32 |

    Only `g` may be None, which means no decay. Nothing is empty, Nv is a multiple of Nk and at most 64, and Dk and Dv
    are at most 128. The lengths add up to at most T, and any tokens after them get zeros. The chip may overflow unless
    queries and keys are normalised, `beta` is between 0 and 1, and `g` is from -1 to 0.

    ```python
    x, lengths = torch.eye(4)[:, None].bfloat16().npu(), torch.tensor([4]).int().npu()
    tensors = {"beta": x.new_ones(4, 1), "initial_state": x.new_zeros(1, 1, 4, 4), "actual_seq_lengths": lengths}
    out, state = torch_npu.npu_chunk_gated_delta_rule(x, x, 3 * x, scale=1.0, **tensors)
    assert torch.equal(out, 3 * x)
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/ChunkGatedDeltaRuleKernelNpuOpApi.cpp",
        "ops-transformer: attention/chunk_gated_delta_rule/docs at 0dd0f2dd",
        "ops-transformer: attention/chunk_gated_delta_rule/op_host at 48d9479b",
    )

    query: Tensor
    key: Tensor
    value: Tensor
    beta: Tensor
    initial_state: Tensor
    actual_seq_lengths: Tensor
    scale: float
    g: Tensor | None = None

    def plan(self, given: Operands) -> Outputs:
        given.require("beta", "initial_state", "actual_seq_lengths", "scale")
        given.check_dtype((torch.bfloat16,), "query", "key", "value", "beta")
        given.check_dtype((torch.bfloat16, torch.float32 if self.chip in ONLY_950 else torch.bfloat16), "initial_state")
        given.check_dtype((torch.int32,), "actual_seq_lengths")
        given.check_dtype((torch.float32,), "g")
        given.check_rank((3,), "query", "value", status=TILING)
        given.check_rank((1,), "actual_seq_lengths", status=TILING)
        given.check_not_empty("query", "value", "actual_seq_lengths")
        (tokens, key_heads, key_size), (_, heads, size) = self.query.shape, self.value.shape
        shapes = {
            "key": self.query.shape,
            "value": (tokens, heads, size),
            "beta": (tokens, heads),
            "g": (tokens, heads),
        }
        shapes["initial_state"] = (self.actual_seq_lengths.shape[0], heads, size, key_size)
        for role, shape in shapes.items():
            given.check_shape(role, shape, status=TILING)
        if heads % key_heads or heads > _MAX_HEADS:
            expected = f"must have a multiple of the {key_heads} heads of key, and at most {_MAX_HEADS}"
            raise given.refusal("value", expected, heads, TILING)
        for role, width in (("query", key_size), ("value", size)):
            if width > _MAX_HEAD_SIZE:
                raise given.refusal(role, f"must have heads of at most {_MAX_HEAD_SIZE} elements", width, TILING)
        return {"out": like(self.value), "final_state": like(self.initial_state)}

    def compute(self, out: Tensor, final_state: Tensor) -> None:
        lengths, key_heads, start = self.actual_seq_lengths.tolist(), self.key.shape[1], 0
        if min(lengths) < 0 or sum(lengths) > len(out):
            expected = f"must not be negative, and must add up to at most the {len(out)} tokens"
            raise self.given.refusal("actual_seq_lengths", expected, lengths)

        def by_head(tensor: Tensor) -> Tensor:
            return tensor.unflatten(1, (key_heads, -1)).movedim(0, 2)

        g = self.beta.new_zeros(()).expand_as(self.beta) if self.g is None else self.g
        inputs = list(map(by_head, (self.query, self.key, self.value, self.beta[..., None], g[..., None])))
        for sequence, length in enumerate(lengths):
            state, end = widened(self.initial_state[sequence]).unflatten(0, (key_heads, -1)), start + length
            for first in range(start, end, _CHUNK):
                chunk = slice(first, min(first + _CHUNK, end))
                found = _advance(state, *(widened(tensor[:, :, chunk]) for tensor in inputs))
                by_head(out[chunk]).copy_(found.mul_(self.scale))
            final_state[sequence], start = state.flatten(0, 1), end
        out[start:] = 0

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {"query": normal(3, 1, 4), "key": normal(3, 1, 4) / 2, "value": normal(3, 2, 5), "scale": 0.5}
        common |= {"beta": torch.rand(3, 2).bfloat16(), "initial_state": normal(1, 2, 5, 4)}
        common |= {"actual_seq_lengths": torch.tensor([3]).int()}
        yield Sample(common, g=-torch.rand(3, 2))
        yield Sample(common, beta=None, refused=(NULL, "beta"))
        yield Sample(common, initial_state=normal(1, 2, 4, 5), refused=(TILING, "initial_state"))
        yield Sample(
            common, initial_state=torch.ones(1, 2, 5, 4), chip="Ascend910B", refused=(INVALID, "initial_state")
        )
