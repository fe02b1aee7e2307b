"""Builds a folder that stands in for `ASCEND_HOME_PATH`."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from uncann.ascend import environment
from uncann.ascend.aclnn import sources
from uncann.obfuscation import paths

_LIBRARY = "libascendcl.so"
_OTHER_NAMES = ("acl_rt", "c_sec", "nnopbase", "opapi", "opapi_math", "opapi_nn", "opapi_transformer")
_FIRST_LINE = "# Written by `uncann sdk`. Use it as CANN's: source set_env.sh\n"
_VERSION = sysconfig.get_config_var("LDVERSION")


def _compiler() -> list[str]:
    for command in (
        [shlex.split(os.environ["CC"])] if os.environ.get("CC", "").strip() else (["cc"], ["gcc"], ["clang"])
    ):
        if shutil.which(command[0]):
            return command
    raise ValueError(
        f"a C compiler is needed, and {os.environ.get('CC') or 'cc'} was not found: install gcc, or set CC"
    )


def _python() -> tuple[Path, Path]:
    """The folder of Python.h, and the shared library."""
    include, advice = Path(sysconfig.get_path("include")), f"on Debian and Ubuntu, install libpython{_VERSION}-dev"
    if not (include / "Python.h").is_file():
        raise ValueError(f"Python's headers are needed, and are not in {include}: {advice}")
    folders = [sysconfig.get_config_var("LIBDIR"), Path(sys.base_prefix, "lib")]
    for path in (
        Path(folder, f"libpython{_VERSION}.so{suffix}") for folder in folders if folder for suffix in (".1.0", "")
    ):
        if path.is_file():
            return include, path
    raise ValueError(f"a shared libpython{_VERSION}.so is needed: {advice}, or build Python with --enable-shared")


def _is_sdk(folder: Path) -> bool:
    """Whether a folder is an SDK. A project may well hold a link to the script of an SDK elsewhere."""
    script = folder / "set_env.sh"
    return paths.has_file(script) and not script.is_symlink() and script.read_bytes().startswith(_FIRST_LINE.encode())


def _check_destination(folder: Path) -> None:
    if sys.platform != "linux":
        raise ValueError(f"the SDK is for Linux, as CANN is, but this is {sys.platform}")
    if paths.exists(folder) and not (folder.is_dir() and (not paths.listing(folder) or _is_sdk(folder))):
        raise ValueError(f"DIR must be new, empty, or from an earlier `uncann sdk`, got {str(folder)!r}")
    paths.check_writable(folder)


def _check_place(target: Path, folder: Path) -> None:
    """Refuse a target behind a link, through which another installation's file of the same name would be replaced."""
    for parent in (parent for parent in reversed(target.parents) if parent.is_relative_to(folder)):
        if parent.is_symlink() or (paths.exists(parent) and not parent.is_dir()):
            raise ValueError(f"{parent} must be a folder, as `uncann sdk` wrote it, but is a link or a file")
    if not target.is_symlink() and target.is_dir():
        raise ValueError(f"{target} must be a file, as `uncann sdk` wrote it, but is a folder")
    paths.check_writable(target.parent)


def _fill(staging: Path, folder: Path) -> None:
    compiler, (include, libpython) = _compiler(), _python()
    for path, text in sources.headers().items():
        (staging / "include" / path).parent.mkdir(parents=True, exist_ok=True)
        (staging / "include" / path).write_text(text, encoding="utf-8")

    # The program's Python finds what this one does, in the same order, wherever that comes from.
    search = [entry for entry in sys.path if os.path.isabs(entry) and entry not in (os.getcwd(), str(environment.SITE))]
    search += [str(Path(__file__).parents[3])]
    startup = f"import sys; sys.path[:] = dict.fromkeys({search!a} + sys.path)"
    source = sources.library({"PYTHON": sys.executable, "LIBPYTHON": str(libpython), "STARTUP": startup})
    (libraries := staging / "lib64").mkdir()
    # With its whole path for a name, a program finds the library without LD_LIBRARY_PATH.
    linking = ["-soname", str(folder / "lib64" / _LIBRARY), "-rpath", str(libpython.parent)]
    command = [*compiler, "-shared", "-fPIC", "-O1", "-pthread", f"-I{include}", f"-I{staging / 'include'}"]
    command += ["-x", "c", "-", "-x", "none", str(libpython), "-ldl", "-o", str(libraries / _LIBRARY)]
    command += [word for option in linking for word in ("-Xlinker", option)]
    done = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise ValueError(f"{shlex.join(compiler)} could not build the library: {done.stderr[:1000]}")
    for name in _OTHER_NAMES:
        (libraries / f"lib{name}.so").symlink_to(_LIBRARY)

    lines = [f"export ASCEND_HOME_PATH={shlex.quote(str(folder))}", 'export ASCEND_TOOLKIT_HOME="$ASCEND_HOME_PATH"']
    lines += ['export LD_LIBRARY_PATH="$ASCEND_HOME_PATH/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"']
    (staging / "set_env.sh").write_bytes(os.fsencode(_FIRST_LINE + "\n".join(lines) + "\n"))


def write(folder: Path) -> Path:
    """Write the SDK, all or nothing, and return its absolute path.

    In an earlier SDK, only the SDK's own files are replaced.
    """
    folder = paths.destination(folder)
    _check_destination(folder)
    nearest = next(parent for parent in (folder, *folder.parents) if parent.is_dir())
    with tempfile.TemporaryDirectory(prefix=".uncann-sdk-", dir=nearest) as temporary:
        (staging := Path(temporary, "sdk")).mkdir()
        _fill(staging, folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        if not folder.exists():
            staging.rename(folder)
            return folder
        files = [path for path in sorted(staging.rglob("*"), reverse=True) if not path.is_dir()]
        for file in files:
            _check_place(folder / file.relative_to(staging), folder)
        for file in files:
            (target := folder / file.relative_to(staging)).parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
    return folder
