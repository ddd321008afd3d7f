import os
import stat
import struct

import pytest

from jfmerge.disk.permissions import OPEN, OWNER_ONLY, Readers, readers_of

GROUP, OTHER_GROUP = 4711, 4712
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root gives files to any group")


def made(path, mode, group=-1):
    path.mkdir() if mode & 0o100 else path.touch()
    os.chown(path, -1, group)
    path.chmod(mode)
    return path


def set_acl(path, kind="access", *, user=None, group=None, own_group=0, others=0):
    """As setfacl does. `user` and `group` are pairs of an id and its bits."""
    entries = [(1, 7, 0), *([(2, user[1], user[0])] if user else []), (4, own_group, 0)]
    entries += [*([(8, group[1], group[0])] if group else []), (16, 5, 0), (32, others, 0)]
    packed = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *each) for each in entries)
    try:
        os.setxattr(path, f"system.posix_acl_{kind}", packed)
    except OSError:
        pytest.skip("this file system has no ACLs")


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@as_root
@pytest.mark.parametrize(
    ("folder", "file", "groups"),
    [
        ((0o755,), (0o644,), None),
        ((0o711,), (0o444,), None),
        ((0o755,), (0o600,), ()),
        ((0o755,), (0o604,), ()),
        ((0o700,), (0o644,), ()),
        ((0o744,), (0o644,), ()),
        ((0o755,), (0o640, GROUP), (GROUP,)),
        ((0o750, GROUP), (0o644, OTHER_GROUP), (GROUP,)),
        ((0o750, GROUP), (0o640, OTHER_GROUP), ()),
    ],
)
def test_the_readers_of_a_file_and_of_a_link_to_it(tmp_path, folder, file, groups):
    path = made(made(tmp_path / "data", *folder) / "a.mtz", *file)
    (link := tmp_path / "link").symlink_to(path)
    expected = Readers(None if groups is None else frozenset(groups))
    for inputs in ([path], [link, made(tmp_path / "open.mtz", 0o644)]):
        assert readers_of(inputs, tmp_path / "out") == expected


def test_a_folder_above_both_guards_the_results_too(tmp_path):
    path = made(made(tmp_path / "home", 0o700) / "a.mtz", 0o644)
    assert readers_of([path], tmp_path / "home" / "out") == OPEN
    (tmp_path / "home" / "public").symlink_to(tmp_path)
    assert readers_of([path], tmp_path / "home" / "public" / "out") == OWNER_ONLY


@pytest.mark.parametrize(
    ("acl", "expected"),
    [
        ({"user": (77, 4)}, Readers(frozenset(), frozenset([77]))),
        ({"user": (77, 0), "own_group": 4, "others": 4}, OWNER_ONLY),
        ({"user": (77, 4), "own_group": 4, "others": 4}, OPEN),
        ({"group": (GROUP, 4)}, Readers(frozenset([GROUP]))),
    ],
)
def test_an_acl_counts_and_its_mask_is_not_taken_for_the_group(tmp_path, acl, expected):
    set_acl(path := made(tmp_path / "a.mtz", 0o600), **acl)
    assert readers_of([path], tmp_path) == expected


@as_root
def test_a_result_loses_an_inherited_acl_and_gets_the_group(tmp_path):
    set_acl(tmp_path, "default", user=(77, 5), own_group=5, others=5)
    readers = Readers(frozenset([GROUP]))
    readers.create(created := tmp_path / "created").close()
    (written := tmp_path / "written").touch()
    readers.restrict(written)
    for path in (created, written):
        assert "system.posix_acl_access" not in os.listxattr(path)
        assert (mode_of(path) & 0o747, path.stat().st_gid) == (0o640, GROUP)


@as_root
@pytest.mark.parametrize("named", [{"user": (77, 5)}, {"group": (GROUP, 5)}])
def test_whom_the_acls_of_both_the_data_and_the_results_name_can_still_read(tmp_path, named):
    set_acl(source := made(tmp_path / "a.mtz", 0o600), **named)
    set_acl(tmp_path, "default", user=(77, 5), group=(GROUP, 5), own_group=5, others=5)
    readers = readers_of([source], tmp_path)
    readers.create(created := tmp_path / "created").close()
    (written := tmp_path / "written").touch()
    readers.restrict(written)
    assert (
        readers_of([created], tmp_path) == readers_of([written], tmp_path) == readers != OWNER_ONLY
    )


def test_a_group_that_the_writer_is_not_in_gets_nothing(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    path = made(tmp_path / "written", 0o644)
    monkeypatch.setattr(os, "chown", refuse)
    Readers(frozenset([GROUP])).restrict(path)
    Readers(frozenset([GROUP])).create(tmp_path / "created").close()
    assert mode_of(path) == mode_of(tmp_path / "created") == 0o600
