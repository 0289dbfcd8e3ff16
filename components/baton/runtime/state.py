"""The state directory, through which the processes of one deployment find each other."""

import hashlib
import os
import re
import stat
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from baton.errors import BatonError

STATE_DIR_VARIABLE = "BATON_STATE_DIR"

# A socket's whole path has at most 107 bytes, and Dynamo cuts its broker address at punctuation.
_FIT_FOR_SOCKETS = re.compile(r"[\w./-]{1,90}", re.ASCII)


@dataclass(frozen=True)
class StateDir:
    """Each folder is created on first use, for this user alone."""

    path: Path

    @classmethod
    def chosen(cls, given: Path | None) -> Self | None:
        """The directory that the user named, by flag or in the environment."""
        name = given or os.environ.get(STATE_DIR_VARIABLE)
        return cls(Path(name).expanduser().resolve()) if name else None

    @classmethod
    def of_process(cls, given: Path | None) -> Self:
        """Where a worker or a frontend looks: all that were started by hand share a default."""
        return cls.chosen(given) or cls(user_folder() / "by-hand")

    @classmethod
    def of_port(cls, port: int, node: str | None = None) -> Self:
        return cls(user_folder() / (f"port-{port}-{node}" if node else f"port-{port}"))

    @classmethod
    def defaults(cls) -> list[Self]:
        """Every directory that was ever picked for this user by the two methods above."""
        return [cls(members.parent) for members in sorted(user_folder().glob("*/members"))]

    @property
    def discovery(self) -> Path:
        return private_folder(self.path / "discovery")

    @property
    def members(self) -> Path:
        return private_folder(self.path / "members")

    @property
    def graph(self) -> Path:
        return private_folder(self.path / "graph")

    @property
    def sockets(self) -> Path:
        folder = self.path / "sockets"
        if not _FIT_FOR_SOCKETS.fullmatch(str(folder)):
            digest = hashlib.sha256(os.fsencode(self.path)).hexdigest()[:16]
            folder = user_folder("/tmp") / f"sockets-{digest}"
        return private_folder(folder)


def user_folder(parent: str | None = None) -> Path:
    """Not under the home directory, which several hosts may share."""
    return private_folder(Path(parent or tempfile.gettempdir()).resolve() / f"baton-{os.getuid()}")


def private_folder(path: Path) -> Path:
    """Whoever can write to these folders can register a worker and so read every prompt."""
    advice = f"choose another state directory with --state-dir or {STATE_DIR_VARIABLE}"
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.mkdir(0o700, exist_ok=True)
        status = path.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
            raise BatonError(f"{path} is a link or belongs to another user; {advice}")
        if status.st_mode & 0o077:
            path.chmod(0o700)
    except OSError as error:
        raise BatonError(f"cannot use the folder {path}: {error.strerror}; {advice}") from None
    return path
