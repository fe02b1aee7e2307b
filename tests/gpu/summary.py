"""What the records of `tests.gpu.run` add up to: counts, figures, winners and a status."""

import copy
import json
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from tests.gpu.steps import Step

REHEARSAL = "A REHEARSAL, in Triton's interpreter and on small shapes. No figure here says anything about a GPU."
_NAMED = 10
_MARGIN = 0.99  # a candidate must save a hundredth of the call to displace the default, or noise would choose


class Outcome(NamedTuple):
    step: Step
    status: int | None
    """pytest's, or None if it was stopped."""
    seconds: float
    records: list[dict[str, Any]]

    @property
    def tests(self):
        """Each test's first failure, or else its last record."""
        found = {}
        for record in self.records:
            if "test" in record and found.get(record["test"], {}).get("outcome") != "failed":
                found[record["test"]] = record
        return list(found.values())

    @property
    def failed(self):
        return self.status not in (0, None) or any(test["outcome"] == "failed" for test in self.tests)

    @property
    def incomplete(self):
        return self.status is None and not (self.step.fills and any(t["outcome"] == "passed" for t in self.tests))

    def found(self, name):
        """What the tests recorded under this name."""
        return [record["found"][name] for record in self.records if name in record.get("found", ())]

    def report(self):
        """The commands' JSON, as if one command had done all their work."""
        whole = {}
        for part in self.found("report"):
            for key, value in part.items():
                earlier = whole.setdefault(key, copy.copy(value))
                if isinstance(value, list):
                    earlier += [item for item in value if item not in earlier]
        if "passed" in whole:
            whole["passed"] = self.status == 0
        return whole

    def lines(self):
        counts = Counter(test["outcome"] for test in self.tests)
        words = [f"{counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped") if counts[outcome]]
        if self.status is None:
            collected = max((record.get("collected", 0) for record in self.records), default=0)
            left = collected - counts.total() + counts["started"]
            end = "OUT OF TIME" if self.incomplete else "stopped as planned,"
            words.append(f"{end} with {left} of {collected} left" if collected else f"{end} before any test")
        elif self.status and not counts["failed"]:
            words.append(f"pytest FAILED with status {self.status}: see the log")
        yield f"{self.step.name}: {', '.join(words)} ({self.seconds:.0f} s)"
        for outcome, label in (("failed", "FAILED"), ("started", "STOPPED IN")):
            for test in [test for test in self.tests if test["outcome"] == outcome][:_NAMED]:
                yield f"  {label} {test['test']} {_gist(test.get('why', ''))}".rstrip()
        for why, count in Counter(test["why"] for test in self.tests if test["outcome"] == "skipped").items():
            yield f"  {count} {why}"
        yield from (f"  {line}" for line in (*_figures(self.report()), *_choices(self)))


def _gist(traceback):
    lines = traceback.splitlines()
    return next((line[1:].strip() for line in lines if line.startswith("E ")), lines[-1] if lines else "")[:200]


def _figures(report):
    for case in report.get("cases", ()):
        words = [f"{1e6 * case['seconds']['allocating']:.1f} us", f"{case['speedup']:.2f}x {case['fastest_peer']}"]
        if case["share_of_copy"]:
            words.append(f"{case['share_of_copy']:.2f} of a copy")
        if "wall_seconds" in case:
            words.append(f"{1e6 * case['wall_seconds']['uncann']:.1f} us of wall time")
        yield f"{case['name']}: " + ", ".join([*words, *(f"MISSED {target}" for target in case["missed_targets"])])
    for case in report.get("overheads", ()):
        words = [f"{1e6 * case['seconds']['call']:.1f} us", f"{1 / case['ratio']:.2f}x {case['baseline']}"]
        if "wall_seconds" in case:
            words.append(f"{1e6 * case['wall_seconds']['call']:.1f} us of wall time")
        if case["target"] and case["ratio"] > case["target"]:
            words.append(f"MISSED {1 / case['target']:.2f}x")
        yield f"{case['name']}: " + ", ".join(words)
    yield from report.get("notes", ())


def _winners(outcomes):
    """For each GPU, kernel and shape class: the winner, and its share of the default's time.

    Times add up over the calls that share a class. A candidate that was wrong in any of them cannot win.
    """
    totals, wrong = defaultdict(Counter), set()
    for trials in (trials for outcome in outcomes for trials in outcome.found("trials")):
        for trial in trials:
            key, candidate = (trial["gpu"], trial["kernel"], trial["shape_class"]), json.dumps(trial["candidate"])
            totals[key][candidate] += trial.get("seconds", 0)
            if "failure" in trial:
                wrong.add((key, candidate))
    for key, seconds in totals.items():
        default = next(iter(seconds))
        if right := [candidate for candidate in seconds if seconds[candidate] and (key, candidate) not in wrong]:
            best = min(right, key=lambda candidate: seconds[candidate] * (_MARGIN if candidate == default else 1))
            yield key, json.loads(best), seconds[best] / seconds[default] if default in right else None


def _choices(outcome):
    for (_, kernel, shape_class), winner, share in _winners([outcome]):
        gain = "the default is WRONG" if share is None else f"{share:.2f} of the default's time"
        yield f"{kernel}, {shape_class}: {winner}, {gain}"


def with_winners(table, outcomes):
    """The table, with these steps' winners. Whatever they did not measure stays."""
    table = copy.deepcopy(table)
    for (gpu, kernel, shape_class), winner, _ in _winners(outcomes):
        table.setdefault(gpu, {}).setdefault(kernel, {})[shape_class] = winner
    return table


def status(outcomes):
    return 1 if any(o.failed for o in outcomes) else 3 if any(o.incomplete for o in outcomes) else 0


def text(heading, outcomes, planned):
    verdict = {0: "PASSED", 1: "FAILED", 3: "INCOMPLETE: nothing failed, but time ran out"}[status(outcomes)]
    if waiting := [step.name for step in planned[len(outcomes) :]]:
        verdict = f"UNFINISHED: {', '.join(waiting)} had not ended"
    return "\n".join([heading, *(line for outcome in outcomes for line in outcome.lines()), verdict]) + "\n"
