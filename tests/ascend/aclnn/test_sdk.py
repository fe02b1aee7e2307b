"""`uncann sdk`, and programs in C and C++ that are built against it."""

import ctypes
import math
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

from tests.ascend.aclnn import calls
from uncann.ascend import aclnn
from uncann.ascend.aclnn import sdk, values
from uncann.ascend.aclnn.entries import ENTRIES
from uncann.bench.compare import assert_close, assert_same_bits
from uncann.cli import main
from uncann.mhc import reference as mhc
from uncann.mx import reference as mx

EXAMPLES = Path(__file__).parents[3] / "examples" / "aclnn"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdk") / 'l\'été, "$HOME"' / "cann"
    assert main(["sdk", str(folder)]) == 0
    return folder


def output_of(home, compiler, source, tmp_path, **environment):
    """Built by the documented line, and run with neither Python's variables nor the SDK's."""
    line = f'{compiler} -Wall -Werror "$1" -I"$ASCEND_HOME_PATH/include" -L"$ASCEND_HOME_PATH/lib64" '
    line += "-lascendcl -lacl_rt -lc_sec -lopapi -lopapi_transformer -lnnopbase"
    subprocess.run(["sh", "-c", f'. "$0" && {line}', home / "set_env.sh", source], cwd=tmp_path, check=True)
    environment |= {"UNCANN_CACHE_DIR": os.environ["UNCANN_CACHE_DIR"], "PYTHONHOME": "/nowhere"}
    done = subprocess.run([tmp_path / "a.out"], env=environment, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def printed(output, *models):
    rows = [bytearray.fromhex(line.split()[1]) for line in output.splitlines()]
    return [torch.frombuffer(row, dtype=t.dtype).view(t.shape) for row, t in zip(rows, models, strict=True)]


def sawtooth(shape, step, unit, dtype=torch.bfloat16):
    return ((torch.arange(math.prod(shape)) * step % 127 - 63) * unit).to(dtype).view(shape)


@pytest.mark.slow
@pytest.mark.ci
def test_the_mx_example(home, tmp_path):
    tensors = sawtooth((3, 96), 5, 1 / 16), sawtooth((3, 96), 11, 1 / 512), sawtooth((96,), 3, 1 / 32)
    codes, scales, total, rstd = mx.add_rms_norm_mx_quant(*tensors, None, 1e-6, "e4m3", "floor", "rint")
    expected = [codes, total, torch.nn.functional.pad(scales, (0, 1)), rstd]
    assert_same_bits(
        printed(output_of(home, "g++ -std=c++17", EXAMPLES / "mx_quant.cpp", tmp_path), *expected), expected
    )


@pytest.mark.slow
def test_the_mhc_example(home, tmp_path):
    x = sawtooth((2, 4, 128), 5, 1 / 32)
    parameters = [
        sawtooth(*spec, torch.float32) for spec in (((24, 512), 7, 1 / 1024), ((3,), 50, 1 / 64), ((24,), 29, 1 / 64))
    ]
    expected = mhc.pre(x, *parameters, None, 20, 1e-6, 1e-6, ("h_in", "h_post", "h_res"))
    h_in, h_post, h_res, out = printed(output_of(home, "g++ -std=c++17", EXAMPLES / "mhc.cpp", tmp_path), *expected, x)
    assert_close([h_in, h_post, h_res], expected)
    assert_same_bits(out, mhc.post(x, h_res, h_in, h_post))


def test_a_c_program_with_mistakes(home, tmp_path):
    source = Path(__file__).with_name("faults.c")
    assert (
        output_of(home, "gcc -std=c99 -pthread -Wno-unused-value", source, tmp_path, UNCANN_CHIP="Ascend910B")
        == "Ascend910B3\n"
    )


def test_ctypes_in_a_running_python(home):
    base, operators = (ctypes.CDLL(home / "lib64" / name) for name in ("libnnopbase.so", "libopapi.so"))
    assert all(hasattr(operators, entry.name) for entry in ENTRIES)
    given, size, executor = calls.on_device(arguments := calls.post()), ctypes.c_uint64(9), ctypes.c_void_p()
    handles = [ctypes.c_void_p(given[name].handle) for name in ("x", "hRes", "hOut", "hPost", "out")]
    assert (
        operators.aclnnMhcPostGetWorkspaceSize(*handles, ctypes.byref(size), ctypes.byref(executor)) == size.value == 0
    )
    assert [operators.aclnnMhcPost(None, size, executor, None) for _ in range(2)] == [0, 161002]
    base.aclGetRecentErrMsg.restype = ctypes.c_char_p
    assert b"has been launched" in base.aclGetRecentErrMsg()
    assert_same_bits(given["out"].read(), mhc.post(*(arguments[name] for name in ("x", "hRes", "hOut", "hPost"))))


def test_no_message_is_an_empty_string_and_only_under_strict_the_vendors_null(home, monkeypatch):
    message = ctypes.CFUNCTYPE(ctypes.c_char_p)(("aclGetRecentErrMsg", ctypes.CDLL(home / "lib64" / "libascendcl.so")))
    message()
    assert message() == b""
    monkeypatch.setenv("UNCANN_STRICT", "1")
    assert message() is None


def test_the_librarys_float16_is_pythons(home):
    library = ctypes.CDLL(home / "lib64" / "libascendcl.so")
    narrow = ctypes.CFUNCTYPE(ctypes.c_uint16, ctypes.c_float)(("aclFloatToFloat16", library))
    widen = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_uint16)(("aclFloat16ToFloat", library))
    halves = [*range(0, 1 << 16, 31), 1, 0x400, 0x7C00, 0xFFFF]
    assert list(map(widen, halves)) == list(map(aclnn.aclFloat16ToFloat, halves))
    ties = torch.tensor([(widen(half) + widen(half ^ 1)) / 2 for half in halves])
    floats = [*torch.cat([ties, ties.nextafter(0 * ties), ties.nextafter(2 * ties)]).tolist(), 1e-40, math.nan]
    assert list(map(narrow, floats)) == list(map(aclnn.aclFloatToFloat16, floats))


@pytest.mark.parametrize(("kind", "item", "items"), [("Float", "c_float", (0.5, -3)), ("Bool", "c_bool", (1, 0, 1))])
def test_the_items_of_an_array_have_their_own_width(home, kind, item, items):
    create = getattr(ctypes.CDLL(home / "lib64" / "libnnopbase.so"), f"aclCreate{kind}Array")
    create.restype = ctypes.c_void_p
    handle = create((getattr(ctypes, item) * len(items))(*items), ctypes.c_uint64(len(items)))
    assert values.resolve("array", f"const acl{kind}Array*", handle) == list(items)


@pytest.mark.slow
def test_every_header_stands_alone_in_cpp(home, tmp_path):
    include = home / "include"
    own = [path for path in include.rglob("*.h") if "aclnnop" not in path.parts or path.name == "aclnn_rms_norm.h"]
    check = ["g++", "-std=c++11", "-Wall", "-Wextra", "-Werror", "-fsyntax-only", f"-I{include}", "-x", "c++", "-"]
    for path in own:
        subprocess.run(check, input=f"#include <{path.relative_to(include)}>", text=True, check=True)
    assert output_of(home, "g++ -std=c++11", Path(__file__).with_name("types.cpp"), tmp_path).splitlines() == [
        "3c00 7c00 3800 -2.5 inf",
        "0 1 2 2 4 6 15 7 -6",
        "0 2 3",
    ]


@pytest.mark.slow
@pytest.mark.ci
def test_writing_again_keeps_a_users_files(tmp_path):
    sdk.write(tmp_path)
    (tmp_path / "include" / "mine.h").touch()
    (tmp_path / "lib64" / "libascendcl.so").unlink()
    sdk.write(tmp_path)
    assert (tmp_path / "include" / "mine.h").exists() and (tmp_path / "lib64" / "libopapi_nn.so").is_file()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["include", "lib64", "set_env.sh"]


def test_no_file_is_replaced_through_a_link(home, tmp_path):
    folder = shutil.copytree(home, tmp_path / "sdk", symlinks=True)
    header = (folder / "include").rename(tmp_path / "vendor") / "acl" / "acl.h"
    header.write_text("theirs")
    (folder / "include").symlink_to(tmp_path / "vendor")
    with pytest.raises(ValueError, match="include must be a folder"):
        sdk.write(folder)
    (tmp_path / "set_env.sh").symlink_to(home / "set_env.sh")
    with pytest.raises(ValueError, match="DIR must be new, empty"):
        sdk.write(tmp_path)
    assert header.read_text() == "theirs" and (folder / "set_env.sh").read_bytes() == (home / "set_env.sh").read_bytes()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda patch, folder: patch.setenv("CC", "absent-cc"), "install gcc"),
        (lambda patch, folder: patch.setenv("CC", "false"), "false could not build"),
        (lambda patch, folder: patch.setattr(sysconfig, "get_path", lambda _: folder), "headers are needed"),
        (lambda patch, folder: patch.setattr(sdk, "_VERSION", "3.0"), "install libpython3.0-dev"),
        (lambda patch, folder: folder.write_text("mine"), "DIR must be new, empty"),
    ],
)
def test_a_failure_says_what_to_do_and_leaves_nothing(spoil, words, tmp_path, monkeypatch, capsys):
    spoil(monkeypatch, tmp_path / "sdk")
    before = list(tmp_path.iterdir())
    assert main(["sdk", str(tmp_path / "sdk")]) == 2
    assert words in capsys.readouterr().err and list(tmp_path.iterdir()) == before
