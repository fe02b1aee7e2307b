"""Who may open an output folder."""

import os
import struct

import pytest
import torch

from tests.models.obfuscated import BOTH, make_store, save_plain
from tests.users import NOBODY, mode, put, shared_folder, unprivileged
from uncann.models.obfuscating import obfuscate, restore
from uncann.models.writing import new_folder, write_shard

CHECKPOINT = {"config.json": b'{"model_type": "llama"}', "model.safetensors": b"old"}
ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
OWNER, TEAM = 1234, 4321
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")


@pytest.fixture
def root():
    before = os.umask(0o022)
    with shared_folder() as folder:
        put(folder / "source", CHECKPOINT)
        (folder / "out").mkdir()
        yield folder
    os.umask(before)


def write(root, name="out", **options):
    """Returns the modes of the folder, of a shard and of another file."""
    with new_folder(root / name, root / "source", **options) as folder:
        write_shard(folder / "model.safetensors", {"weight": torch.ones(1)}, {})
        (folder / "config.json").write_bytes(CHECKPOINT["config.json"])
        assert mode(folder.parent) & 0o077 == 0
    return tuple(mode(root / name / file) for file in ("", "model.safetensors", "config.json"))


def set_acl(path, name):
    """u::rwx, u:OWNER:r-x, g::---, m::r-x, o::---, in the kernel's layout."""
    entries = [(0x01, 7, -1), (0x02, 5, OWNER), (0x04, 0, -1), (0x10, 5, -1), (0x20, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, name, acl)
    except (AttributeError, OSError):
        pytest.skip("this file system has no ACLs")
    return acl


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(("folder", "files"), [(0o700, 0o600), (0o2750, 0o640), (0o1777, 0o644)])
def test_a_folder_keeps_its_mode(root, overwrite, folder, files):
    put(root / "out", CHECKPOINT if overwrite else {}).chmod(folder)
    assert write(root, overwrite=overwrite) == (folder, files, files)


@as_root
def test_a_folder_keeps_its_owner_and_group(root):
    os.chown(root / "out", OWNER, TEAM)
    write(root)
    assert {(s.st_uid, s.st_gid) for s in map(os.stat, [root / "out", *(root / "out").iterdir()])} == {(OWNER, TEAM)}


@as_root
@pytest.mark.parametrize(
    ("owner", "groups", "expected"), [(OWNER, [TEAM], (TEAM, 0o770)), (NOBODY, [], (NOBODY, 0o700))]
)
def test_a_groups_rights_never_pass_to_another(root, owner, groups, expected):
    os.chown(root / "out", owner, TEAM)
    (root / "out").chmod(0o770)
    with unprivileged(*groups):
        write(root)
    assert ((root / "out").stat().st_gid, mode(root / "out")) == expected


def test_a_folder_keeps_its_acls_and_hands_them_down(root):
    acls = {name: set_acl(root / "out", name) for name in (ACCESS, DEFAULT)}
    assert write(root) == (0o750, 0o640, 0o640)
    assert {name: os.getxattr(root / "out", name) for name in acls} == acls
    assert len({os.getxattr(root / "out" / file, ACCESS) for file in CHECKPOINT}) == 1


def test_only_a_new_folder_inherits_its_parents_acl(root):
    acl = set_acl(root, DEFAULT)
    write(root), write(root, "new")
    assert not {ACCESS, DEFAULT} & {*os.listxattr(root / "out"), *os.listxattr(root / "out" / "model.safetensors")}
    assert os.getxattr(root / "new", ACCESS) == acl


def test_a_killed_runs_open_workspace_is_not_used(root):
    put(root / ".out.partial", {"new/half": b""}).chmod(0o777)
    assert write(root) == (0o755, 0o644, 0o644)


@pytest.mark.parametrize(("source", "files"), [(0o700, 0o600), (0o750, 0o640), (0o755, 0o644)])
def test_a_new_folder_is_as_private_as_the_one_that_it_unlocks(root, source, files):
    (root / "source").chmod(source)
    assert write(root, "new", unlocks=True) == (source, files, files)
    assert write(root, "other") == (0o755, 0o644, 0o644)


def test_the_mask_of_the_inputs_acl_is_not_taken_for_its_group(root):
    set_acl(root / "source", ACCESS)
    assert write(root, "new", unlocks=True) == (0o700, 0o600, 0o600)


def test_restore_keeps_a_private_model_private(root, monkeypatch):
    monkeypatch.setenv("UNCANN_KEY_DIR", make_store(root / "keys"))
    (root / "out").chmod(0o700)
    obfuscate(save_plain(root / "plain", num_hidden_layers=1), root / "out", **BOTH)
    restore(root / "out", root / "back")
    assert mode(root / "back") == 0o700 and set(map(mode, (root / "back").iterdir())) == {0o600}
