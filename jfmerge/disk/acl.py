"""The permissions of a file as a POSIX ACL, of which a plain mode is the simplest case."""

import errno
import os
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
# The tags of the entries, as in linux/posix_acl.h.
_OWNER, _NAMED_USER, _OWN_GROUP, _NAMED_GROUP, _MASK, _OTHERS = 1, 2, 4, 8, 16, 32
_VERSION, _ENTRY, _NO_ID = struct.pack("<I", 2), struct.Struct("<HHI"), 2**32 - 1


@dataclass(frozen=True)
class Acl:
    """The permission bits that each entry has in effect, which is after the mask."""

    owner: int
    group: int
    others: int
    users: dict[int, int] = field(default_factory=dict)
    groups: dict[int, int] = field(default_factory=dict)

    @classmethod
    def of_mode(cls, mode: int) -> Self:
        return cls(mode >> 6 & 7, mode >> 3 & 7, mode & 7)

    @classmethod
    def read(cls, path: Path | int, name: str = ACCESS, limit: int = 7) -> Self | None:
        """None where there is only a mode. No entry gets more than the bits of `limit`."""
        try:
            entries = list(_ENTRY.iter_unpack(os.getxattr(path, name)[len(_VERSION) :]))
        except OSError as error:
            if error.errno in (errno.ENODATA, errno.EOPNOTSUPP, errno.ENOSYS):
                return None
            raise
        plain = {tag: bits & limit for tag, bits, _ in entries}
        mask = plain.get(_MASK, limit)
        users, groups = (
            {who: bits & mask for tag, bits, who in entries if tag == wanted}
            for wanted in (_NAMED_USER, _NAMED_GROUP)
        )
        return cls(plain[_OWNER], plain[_OWN_GROUP] & mask, plain[_OTHERS], users, groups)

    @property
    def has_names(self) -> bool:
        return bool(self.users or self.groups)

    @property
    def mode(self) -> int:
        """Without the named entries."""
        return self.owner << 6 | self.group << 3 | self.others

    def write(self, path: Path | int, name: str = ACCESS) -> None:
        """The kernel keeps one without names as a mode. Raises OSError."""
        mask = self.group
        for bits in (*self.users.values(), *self.groups.values()):
            mask |= bits
        entries = [
            (_OWNER, self.owner, _NO_ID),
            *((_NAMED_USER, bits, who) for who, bits in sorted(self.users.items())),
            (_OWN_GROUP, self.group, _NO_ID),
            *((_NAMED_GROUP, bits, who) for who, bits in sorted(self.groups.items())),
            *([(_MASK, mask, _NO_ID)] if self.has_names else []),
            (_OTHERS, self.others, _NO_ID),
        ]
        os.setxattr(path, name, _VERSION + b"".join(_ENTRY.pack(*each) for each in entries))
