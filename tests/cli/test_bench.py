import json

import pytest

from tests.support import run_python

SMALLEST = "e4m3 1x4096"


@pytest.mark.slow
def test_json_and_chart(run, tmp_path):
    status, output, _ = run("bench", "--only", SMALLEST, "--rounds", 1, "--json", "--plot", tmp_path / "chart.png")
    (case,) = json.loads(output)["cases"]
    seconds = case["seconds"]
    assert status == 0 and list(seconds["peers"]) == ["eager", "torch.compile", "torchao"]
    assert case["bytes"] == 4096 * (7 + 2) + 128 + 4  # with gamma, the scales and rstd
    assert case["speedup"] == min(seconds["peers"].values()) / seconds["allocating"]
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_without_a_compiler_it_says_so_and_shows_the_rest(tmp_path):
    code = f"from uncann.cli import main; exit(main(['bench', '--only', {SMALLEST!r}, '--rounds', '1']))"
    output = run_python(code, CXX=str(tmp_path / "absent"), TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
    assert output.count("torch.compile") == 1 and "cannot build C++" in output and "torchao" in output


@pytest.mark.parametrize(
    ("flag", "value"), [("--only", "nothing"), ("--plot", "chart.doc"), ("--plot", "absent/a.png")]
)
def test_bad_flags_are_refused_before_measuring(refusal, flag, value):
    assert f"{flag} must" in refusal("bench", flag, value)


@pytest.mark.slow
def test_an_overhead_is_a_ratio(run):
    status, output, _ = run(
        "bench", "--only", "copy", "--only", "aclnnAddRmsNormDynamicMxQuant", "--rounds", 1, "--json"
    )
    overheads = json.loads(output)["overheads"]
    assert status == 0 and len(overheads) == 2
    assert all(o["ratio"] == o["seconds"]["call"] / o["seconds"]["baseline"] for o in overheads)
