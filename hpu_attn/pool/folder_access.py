"""Who may read a pool's files. Entries reveal their prompts, so by default only their owner."""

import os
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Access:
    """The modes of what the pool makes in a folder. The umask has no say."""

    file_mode: int
    folder_mode: int

    @classmethod
    def of(cls, folder: Path) -> "Access":
        """The group gets what it has on the folder, if that was made to be shared, as by 2770.

        Modes such as 755 and 775 come from a mere umask, and 2755 from a mere parent.
        """
        mode = folder.stat().st_mode
        is_deliberate = mode & stat.S_IWGRP or not mode & stat.S_IRWXO
        if not (mode & stat.S_ISGID and is_deliberate):
            return cls(file_mode=0o600, folder_mode=0o700)
        return cls(file_mode=0o600 | mode & 0o060, folder_mode=0o2700 | mode & 0o070)

    def open(self, path: Path | str, flags: int) -> int:
        """As `os.open`, and it makes the file if there is none."""
        descriptor = os.open(path, flags | os.O_CREAT, self.file_mode)
        _set_mode(descriptor, os.fstat(descriptor), self.file_mode)
        return descriptor

    def make_folder(self, path: Path) -> None:
        path.mkdir(self.folder_mode, exist_ok=True)
        self.apply(path)

    def apply(self, path: Path) -> None:
        """For a file or a subfolder that may be there, with any mode. Links are left alone."""
        with suppress(FileNotFoundError):
            status = path.lstat()
            if stat.S_ISDIR(status.st_mode):
                _set_mode(path, status, self.folder_mode)
            elif stat.S_ISREG(status.st_mode):
                _set_mode(path, status, self.file_mode)


def _set_mode(target: Path | int, status: os.stat_result, mode: int) -> None:
    if stat.S_IMODE(status.st_mode) != mode:
        with suppress(OSError):  # It is another user's, or its file system is read-only.
            os.chmod(target, mode)
