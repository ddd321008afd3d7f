import errno
import os
import random
import stat
import struct

import pytest

from jfmerge.store import permissions as accounts
from jfmerge.store.files import close_tree, make_guarded_folder
from jfmerge.store.permissions import OPEN, OWNER_ONLY, Acl, Readers, readers_of

GROUP, OTHER_GROUP, VISITOR = 4711, 4712, 4801
# Root is among the readers without being named.
ME = frozenset([os.geteuid()]) - {0}
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root gives files to any group")


def made(path, mode, group=-1, owner=-1):
    path.mkdir() if mode & 0o100 else path.touch()
    os.chown(path, owner, group)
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
    assert readers_of([path], tmp_path / "home" / "public" / "out") == Readers(frozenset(), ME)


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
    assert readers_of([path], tmp_path) == Readers(
        expected.groups, expected.users if expected == OPEN else expected.users | ME
    )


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


def test_a_group_that_the_writer_is_not_in_is_named(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    path = made(tmp_path / "written", 0o644)
    monkeypatch.setattr(os, "chown", refuse)
    Readers(frozenset([GROUP])).restrict(path)
    Readers(frozenset([GROUP])).create(tmp_path / "created").close()
    for each in (path, tmp_path / "created"):
        assert Acl.read(each) == Acl(6, 0, 0, groups={GROUP: 4})


def have_accounts(monkeypatch, members, are_listed=True):
    """`members` has the users of each group."""
    monkeypatch.setattr(accounts, "_are_accounts_listed", lambda: are_listed)
    monkeypatch.setattr(accounts, "_members_of", lambda group, _: frozenset(members.get(group, ())))
    monkeypatch.setattr(
        accounts, "_groups_of", lambda user, _: frozenset(g for g in members if user in members[g])
    )


def have_no_acls(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    monkeypatch.setattr(os, "setxattr", refuse)


def can_read(path, user, groups=(), top=None):
    return can_read_each([path], user, groups, top or path.parent)[0]


def can_read_each(paths, user, groups, top):
    """As the kernel sees it, from the folder `top` down. Call it as root.

    A change of user waits for every thread of the process, so it is made once for all paths.
    """
    start, own_groups = os.open(top, os.O_RDONLY), os.getgroups()
    top.chmod(0o755)
    os.setgroups(list(groups))
    os.setegid(user)
    os.seteuid(user)
    try:
        inside = [path.relative_to(top) for path in paths]
        return [os.access(path, os.R_OK, dir_fd=start, effective_ids=True) for path in inside]
    finally:
        os.seteuid(0)
        os.setegid(0)
        os.setgroups(own_groups)
        os.close(start)


def results_of(source, output):
    make_guarded_folder(output, [source])
    readers = readers_of([source], output)
    readers.create(output / "created").close()
    readers.restrict(made(output / "written", 0o644))
    return output / "created", output / "written"


@as_root
@pytest.mark.parametrize("has_acls", [True, False])
@pytest.mark.parametrize("mode", [0o750, 0o700])
def test_the_owner_of_the_data_reads_the_results(tmp_path, monkeypatch, mode, has_acls):
    if not has_acls:
        have_no_acls(monkeypatch)
    source = made(made(tmp_path / "data", mode, GROUP, VISITOR) / "a.mtz", 0o644)
    for path in results_of(source, tmp_path / "out"):
        assert can_read(path, VISITOR)
        assert can_read(path, VISITOR + 1, [GROUP]) == (mode == 0o750)
        assert not can_read(path, VISITOR + 1)
    folder = made(tmp_path / "store", 0o755)
    assert readers_of([source], tmp_path).restrict(folder) == has_acls
    assert folder.stat().st_uid == 0


@as_root
@pytest.mark.parametrize(("are_listed", "groups"), [(True, {GROUP}), (False, set())])
def test_the_narrower_of_two_groups_counts_only_if_all_accounts_are_listed(
    monkeypatch, are_listed, groups
):
    have_accounts(monkeypatch, {GROUP: {VISITOR}, OTHER_GROUP: {VISITOR, VISITOR + 1}}, are_listed)
    both = Readers(frozenset([GROUP])) & Readers(frozenset([OTHER_GROUP]))
    assert (both.groups, both.admits(VISITOR), both.admits(VISITOR + 1)) == (groups, True, False)


@as_root
@pytest.mark.parametrize("is_new", [True, False])
def test_a_folder_takes_one_of_two_groups_whose_members_are_unknown(tmp_path, is_new):
    inner = made(made(tmp_path / "data", 0o750, OTHER_GROUP) / "visit", 0o750, GROUP)
    made(tmp_path / "out", 0o755 if is_new else 0o750, OTHER_GROUP)
    output = tmp_path / "out" / "new" if is_new else tmp_path / "out"
    for path in results_of(made(inner / "a.mtz", 0o644), output):
        groups = [GROUP, OTHER_GROUP], [GROUP], [OTHER_GROUP]
        assert [can_read(path, VISITOR, each, tmp_path) for each in groups] == [True, False, False]


@as_root
def test_the_kernel_lets_the_same_users_read_data_and_results(tmp_path, monkeypatch):
    chance, users, groups = random.Random(1), range(VISITOR, VISITOR + 4), range(GROUP, GROUP + 3)

    def any_of(path, modes):
        return made(path, chance.choice(modes), chance.choice(groups), chance.choice([0, *users]))

    for trial in range(150):
        members = {group: chance.sample(users, chance.randint(1, 3)) for group in groups}
        have_accounts(monkeypatch, members)
        top, modes = made(tmp_path / str(trial), 0o755), (0o755, 0o750, 0o750, 0o700)
        source = any_of(any_of(any_of(top / "a", modes) / "b", modes) / "c", (0o644, 0o640))
        above = any_of(top / "out", modes)
        probe, results = made(above / "open", 0o644), results_of(source, above / "new")
        for user in users:
            own = [group for group in groups if user in members[group]]
            reads_source, reads_probe, *found = can_read_each(
                [source, probe, *results], user, own, top
            )
            assert found == [reads_source and reads_probe] * len(results), (trial, user)


@as_root
def test_what_belongs_to_someone_who_is_no_reader_is_made_anew(tmp_path):
    cache = made(tmp_path / "cache", 0o755, GROUP, VISITOR)
    made(cache / "stage", 0o644, GROUP, VISITOR).write_text("kept")
    assert close_tree(cache, Readers(frozenset([GROUP])), made(tmp_path / "scratch", 0o700))
    assert (cache / "stage").read_text() == "kept"
    assert [(mode_of(each), each.stat().st_uid) for each in (cache, cache / "stage")] == [
        (0o750, 0),
        (0o640, 0),
    ]
