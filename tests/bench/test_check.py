import pytest

from uncann.bench.check import checks


@pytest.mark.parametrize("check", checks(), ids=lambda check: f"{check.operator}-{check.dtype}")
def test_self_check(check):
    check.run()
