"""The tokens to calibrate on, as [samples, length]: cut from a user's text, or written by the model."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from uncann.models.ranks import Ranks
from uncann.models.recipe import MIN_CALIBRATION_TOKENS, Recipe

Progress: TypeAlias = Callable[[Sequence[Any], str], Iterable[Any]]
"""Yields the items, as their turns come, under a description."""

_CUT_LENGTH = 512
_WRITTEN_LENGTH = 128  # each token that is written reads the cache of all before it
_BATCH = 64
_TOKENS_PER_TICK = 16
_SHARED_RUN = 64
"""So many tokens in a row do not occur in two texts by chance."""


def silently(items: Sequence[Any], _: str) -> Iterable[Any]:
    return items


def _context(model: Any, most: int) -> int:
    from uncann.models.architecture import context_limit  # it imports transformers, which takes seconds

    return min(most, context_limit(model.config) or most)


def _vocabulary(model: Any) -> int:
    return model.get_input_embeddings().weight.shape[0]


def from_ids(model: Any, ids: Tensor, recipe: Recipe, name: str = "calibration") -> Tensor:
    """At most the recipe's count of tokens, from all over `ids`. Rows that are short enough stay whole."""
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64) or ids.ndim not in (1, 2):
        got = f"{ids.dtype} of shape {tuple(ids.shape)}" if isinstance(ids, Tensor) else type(ids).__name__
        raise TypeError(f"{name} must be a tensor of token ids, [tokens] or [samples, tokens], got {got}")
    if ids.numel() < MIN_CALIBRATION_TOKENS:
        raise ValueError(f"{name} must have at least {MIN_CALIBRATION_TOKENS} tokens, got {ids.numel()}")
    for bound in map(int, ids.aminmax()):
        if not 0 <= bound < (size := _vocabulary(model)):
            raise ValueError(f"{name} must have only the model's {size} tokens, got the id {bound}")
    ids, used, longest = ids.long().cpu(), min(ids.numel(), recipe.calibration_tokens), _context(model, _CUT_LENGTH)
    if ids.ndim == 2 and ids.shape[1] <= min(used, longest):
        count = used // ids.shape[1]
        return ids[torch.arange(count) * len(ids) // count]
    count = -(-used // longest)
    starts = torch.arange(count) * ids.numel() // count
    return ids.flatten()[starts[:, None] + torch.arange(used // count)]


def from_text(model: Any, tokenizer: Any, text: str, recipe: Recipe) -> Tensor:
    """Each sample starts with the tokenizer's start token, if it uses one."""
    tokens = tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
    samples = from_ids(model, torch.tensor(tokens, dtype=torch.int64), recipe, "--calibration")
    if tokenizer.bos_token_id in tokenizer("")["input_ids"]:
        samples[:, 0] = tokenizer.bos_token_id
    return samples


def check_unseen(samples: Tensor, windows: Sequence[Tensor]) -> None:
    """A model that was calibrated on the text that it is scored on looks better than it is."""
    scored = torch.cat([window[1:] for window in windows])
    length = min(_SHARED_RUN, samples.shape[1] - 1, len(scored))

    def runs(rows: Iterable[Tensor]) -> Iterator[tuple[int, ...]]:
        for row in map(Tensor.tolist, rows):
            yield from (tuple(row[start : start + length]) for start in range(len(row) - length + 1))

    # A scored text of a few words may be in any text.
    if length >= _SHARED_RUN // 4 and not set(runs(samples)).isdisjoint(runs([scored])):
        raise ValueError(
            f"--calibration must not hold the text that is scored, but they share {length} tokens in a row"
        )


def _write(twin: Any, prompts: Tensor, draws: Tensor, ticks: Iterator[Any]) -> Tensor:
    """Continue the prompts at temperature 1. A token is where its draw falls in the cumulative distribution."""
    steps = itertools.count()

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        if (step := next(steps)) % _TOKENS_PER_TICK == 0:
            next(ticks, None)
        totals = logits.sub_(logits.amax(-1, keepdim=True)).exp_().cumsum_(-1)  # in place: they are float32, and a copy
        if not totals[:, -1].isfinite().all():
            raise ValueError("the model's logits must be finite for it to write calibration text, but hold a NaN")
        tokens = torch.searchsorted(totals, draws[:, step, None] * totals[:, -1:]).clamp(max=totals.shape[1] - 1)
        return totals.zero_().scatter_(1, tokens, 1)

    mask = torch.ones_like(prompts)
    return twin.generate(prompts, attention_mask=mask, max_new_tokens=draws.shape[1], logits_processor=[choose]).cpu()


def written_by(twin: Any, recipe: Recipe, ranks: Ranks, progress: Progress) -> Tensor:
    """Each sample starts from random tokens, so that they differ. Every other one has the start token first."""
    import transformers

    if not twin.can_generate():
        raise ValueError(f"calibration must be given for {type(twin).__name__}, which cannot write text of its own")
    length, generator = max(3, _context(twin, _WRITTEN_LENGTH)), torch.Generator().manual_seed(recipe.seed)
    count, vocabulary = recipe.calibration_tokens // length, _vocabulary(twin)
    prompts = torch.randint(vocabulary, (count, 2), generator=generator, device="cpu")
    draws = torch.rand(count, length - 2, generator=generator, device="cpu", dtype=torch.float32)
    start: Any = getattr(twin.config.get_text_config(), "bos_token_id", None)
    if start in range(vocabulary):
        prompts[::2, 0] = start
    twin.generation_config = transformers.GenerationConfig(do_sample=False)  # with no penalty, and no token that ends

    def write_share() -> list[Tensor]:
        own = torch.arange(count).tensor_split(ranks.size)[ranks.rank]
        batches = own.split(_BATCH) if len(own) else ()
        ticks = iter(progress(range(len(batches) * -(-draws.shape[1] // _TOKENS_PER_TICK)), "Writing text"))
        texts = [_write(twin, prompts[rows].to(twin.device), draws[rows].to(twin.device), ticks) for rows in batches]
        next(ticks, None)
        return texts

    return torch.cat([batch for share in ranks.gather(write_share) for batch in share])
