"""`Measurement`: a case's times, and the ratios that its targets are about."""

from dataclasses import dataclass, field

from uncann.bench.cases import ALLOCATING_TARGET, FLOAT16_TARGET, LARGE_BYTES, Case


def _ratio(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a / b


@dataclass(frozen=True)
class Measurement:
    """Seconds per call. A case that trains has no `out=`, and only those bound by matrix products have `sgemm`."""

    case: Case
    bytes: int
    """Each input read once, and each output written once."""
    allocating: float
    peers: dict[str, float]
    with_out: float | None = None
    float16_with_out: float | None = None
    copy: float | None = None
    """The time of `Tensor.copy_`, reading and writing as many bytes."""
    sgemm: float | None = None
    """The time of as many multiply-adds, at the rate of a large float32 `torch.mm`."""
    separate: float | None = None
    """The time of our own calls that the case fuses, each allocating."""
    saved_bytes: dict[str, int] = field(default_factory=dict)
    """What "uncann" and each peer keep for the backward pass."""
    wall: dict[str, float] = field(default_factory=dict)
    """For a small case on a GPU, what the host waits for an allocating call of "uncann" and of each peer."""

    @property
    def fastest_peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def speedup(self) -> float:
        return self.peers[self.fastest_peer] / self.allocating

    @property
    def speedup_over_separate(self) -> float | None:
        return _ratio(self.separate, self.allocating)

    @property
    def share_of_copy(self) -> float | None:
        return _ratio(self.copy, self.with_out)

    @property
    def share_of_sgemm(self) -> float | None:
        return _ratio(self.sgemm, self.with_out or self.allocating)

    @property
    def share_of_saved(self) -> float | None:
        return _ratio(self.saved_bytes.get("uncann"), self.saved_bytes.get(self.fastest_peer))

    @property
    def float16_ratio(self) -> float | None:
        return _ratio(self.float16_with_out, self.with_out)

    @property
    def allocating_ratio(self) -> float | None:
        return _ratio(self.allocating, self.with_out) if self.bytes >= LARGE_BYTES else None

    @property
    def gigabytes_per_second(self) -> float | None:
        return _ratio(self.bytes / 1e9, self.with_out)

    @property
    def missed_targets(self) -> list[str]:
        case = self.case
        margins = {  # each is at least 1 where the target is met, and None where there is none
            f"{case.peer_target:g}x the fastest peer": _ratio(self.speedup, case.peer_target),
            f"{case.copy_target} of copy_": _ratio(self.share_of_copy, case.copy_target),
            f"{case.sgemm_target} of SGEMM's rate": _ratio(self.share_of_sgemm, case.sgemm_target),
            f"float16 within {FLOAT16_TARGET}x": _ratio(FLOAT16_TARGET, self.float16_ratio),
            f"allocating within {ALLOCATING_TARGET}x of out=": _ratio(ALLOCATING_TARGET, self.allocating_ratio),
            f"{case.separate_target}x the separate calls": _ratio(self.speedup_over_separate, case.separate_target),
            f"{case.saved_target} of the fastest peer's saved bytes": _ratio(case.saved_target, self.share_of_saved),
        }
        return [target for target, margin in margins.items() if margin is not None and margin < 1]
