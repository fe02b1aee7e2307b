import pytest

from tests import public


def test_the_public_surface_is_the_recorded_one():
    breaks, additions = public.compare(public.recorded(), public.surface())
    if breaks:
        pytest.fail("\n".join(["These changes break programs that work today. Keep the old form too:", *breaks]), False)
    if additions:
        advice = "These additions break nothing. If they are meant to be public, run `python -m tests.public`:"
        pytest.fail("\n".join([advice, *additions]), False)


OLD = "f(x, fmt='e4m3', *, skip=(1, 2), key) -> (y, rstd)"


@pytest.mark.parametrize(
    ("old", "new", "is_break"),
    [
        ("f(", "g(", True),
        ("x, ", "input, ", True),
        ("x, ", "x, axis=-1, ", True),
        ("e4m3", "e2m1", True),
        ("fmt='e4m3'", "fmt", True),
        ("fmt='e4m3', *", "*, fmt='e4m3'", True),
        ("(1, 2)", "(1, 3)", True),
        (", key", "", True),
        ("key", "key, out", True),
        ("rstd", "rstd, mean", True),
        ("x, ", "x=None, ", False),
        (", *", ", axis=-1, *", False),
        ("key", "key=None", False),
        ("key", "out=None, key", False),
        ("*, skip=(1, 2)", "skip=(1, 2), *", False),
    ],
)
def test_a_break_is_told_from_an_addition(old, new, is_break):
    assert bool(public.compare([OLD], [OLD.replace(old, new)])[0]) == is_break


def test_new_names_and_flags_are_additions():
    added = ["$ uncann eval (MODEL, *, --json=False)", "extra plot"]
    assert public.compare([OLD, "$ uncann eval (MODEL)"], [OLD, *added]) == ([], [f"+ {line}" for line in added])
