"""A recipe's method and rotation, and how they are recorded."""

import dataclasses
from pathlib import Path

import pytest
import torch

from tests.models.quantised import read
from uncann.models import Recipe, layouts
from uncann.models.reading import read_record
from uncann.models.recipe import quantize_weight, rotated

DATA = Path(__file__).parents[1] / "data"
CALIBRATED = Recipe("e2m1", "e2m1", "even", method="gptq", rotate=True, calibration_tokens=256, seed=7)


def test_the_rotation_is_sylvesters_matrix():
    signs = torch.tensor([[(-1.0) ** (row & column).bit_count() for column in range(32)] for row in range(32)])
    assert torch.equal(rotated(torch.eye(64)), torch.block_diag(signs, signs) * 32**-0.5)
    with pytest.raises(ValueError, match="multiple of 32, got 48"):
        quantize_weight(torch.ones(2, 48), Recipe("e2m1", rotate=True))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "awq"}, "method must be"),
        ({"rotate": 1}, "rotate must be True or False"),
        ({"seed": 1}, "seed=1 needs the method 'gptq'"),
        ({"method": "gptq", "seed": 1.0}, "seed must be an int"),
        ({"method": "gptq", "calibration_tokens": 127}, "calibration_tokens must be from 128"),
        ({"method": "gptq", "rounding": "floor"}, "rounding must be 'rint' for the method"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Recipe("e2m1", **settings)


def test_only_a_rotation_needs_the_second_format(tmp_path):
    assert read_record(DATA / "mx_recipe-v2.json", layouts._FORMATS, Recipe) == CALIBRATED
    layouts.write_recipe(tmp_path, CALIBRATED)
    assert read(tmp_path / layouts.RECIPE) == read(DATA / "mx_recipe-v2.json")
    layouts.write_recipe(tmp_path, dataclasses.replace(CALIBRATED, rotate=False))
    assert read(tmp_path / layouts.RECIPE)["format"] == "uncann-recipe-v1"
