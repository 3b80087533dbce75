"""A folder's index: each entry's stamp and size, so that eviction needs no scan.

The files are the truth. Where the index may differ from them, because it is new or because a writer
has died, it is swept: compared with the files, a few shards at a time.
"""

import fcntl
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cache, partial
from pathlib import Path

from hpu_attn.pool.folder_access import Access
from hpu_attn.pool.store import StoreError

SHARDS = 256  # subfolders, by the first byte of an entry's name
_INDEX = "hpu_attn.index"
_TALLY = "hpu_attn.tally"
_FORMAT = 1
_LARGEST = 2**53  # No count of bytes comes near it, and no stamp for two centuries.
_NAME_BYTES = 32
_SCHEMA = f"""
BEGIN;
CREATE TABLE entries (name BLOB PRIMARY KEY, stamp INTEGER, size INTEGER) WITHOUT ROWID;
CREATE INDEX by_stamp ON entries (stamp);
CREATE TABLE state (tally TEXT, shard INTEGER, unswept INTEGER, floor INTEGER, bytes INTEGER);
INSERT INTO state VALUES ('', 0, {SHARDS}, 0, 0);
CREATE TRIGGER added AFTER INSERT ON entries BEGIN UPDATE state SET bytes = bytes + new.size; END;
CREATE TRIGGER gone AFTER DELETE ON entries BEGIN UPDATE state SET bytes = bytes - old.size; END;
CREATE TRIGGER resized AFTER UPDATE OF size ON entries
    BEGIN UPDATE state SET bytes = bytes + new.size - old.size; END;
PRAGMA user_version = {_FORMAT};
COMMIT;
"""


def tallied_bytes(folder: Path) -> int:
    """The tally bounds the bytes in the folder from above."""
    try:
        with (folder / _TALLY).open("rb") as tally:
            return int(tally.read(20))
    except (FileNotFoundError, ValueError):
        return 0


@contextmanager
def locked_index(folder: Path) -> Iterator["Index"]:
    """One transaction. Writers take turns by the tally's lock, which no reader needs."""
    access = Access.of(folder)
    tally = access.open(folder / _TALLY, os.O_RDWR)
    try:
        fcntl.flock(tally, fcntl.LOCK_EX)
        os.close(access.open(folder / _INDEX, os.O_RDWR))  # SQLite would pick a mode of its own.
        with closing(sqlite3.connect(folder / _INDEX)) as database, database:
            index = Index(database, tally, tallied_bytes(folder))
            yield index
            index.finish()
    except sqlite3.OperationalError as error:
        raise StoreError(f"Its index cannot be written: {error}") from error
    except sqlite3.DatabaseError as error:
        (folder / _INDEX).unlink()
        raise StoreError(f"Its index was damaged, and will be built again: {error}") from error
    finally:
        os.close(tally)


class Index:
    """`used` is the bytes in the folder: exactly, or an upper bound while shards are `unswept`.

    `floor` is the highest stamp that was evicted.
    """

    def __init__(self, database: sqlite3.Connection, tally: int, tallied: int) -> None:
        self._database = database
        self._tally = tally
        database.execute("PRAGMA synchronous = OFF")  # What a power cut damages is built again.
        database.text_factory = partial(str, errors="replace")
        _check_or_create(database)
        states = database.execute("SELECT * FROM state").fetchall()
        _require(len(states) == 1, "its state is not one row")
        left, *numbers = states[0]
        self.shard, self.unswept, self.floor, indexed = map(_number, numbers)
        _require(self.shard < SHARDS and self.unswept <= SHARDS, "it names a shard that is none")
        if left != self._tally_as_it_is():
            self.unswept = SHARDS
        self.used = tallied or indexed

    def expect(self, size: int) -> None:
        """Call it before files appear. Then a crash counts too much, and leads to a sweep."""
        os.pwrite(self._tally, b"%020d" % (self.used + size), 0)

    def add(self, name: bytes, stamp: int, size: int) -> None:
        self.used += size - self._one("SELECT max(size) FROM entries WHERE name = ?", name)
        self.adopt([(name, stamp, size)])

    def adopt(self, entries: Iterable[tuple[bytes, int, int]]) -> None:
        """For files that `used` already counts."""
        self._database.executemany(
            "INSERT INTO entries VALUES (?, ?, ?) ON CONFLICT (name) "
            "DO UPDATE SET stamp = max(stamp, excluded.stamp), size = excluded.size",
            entries,
        )

    def promote(self, name: bytes, stamp: int) -> bool:
        """False if the index does not know the entry."""
        update = "UPDATE entries SET stamp = max(stamp, ?) WHERE name = ?"
        return bool(self._database.execute(update, (stamp, name)).rowcount)

    def drop(self, name: bytes) -> None:
        self._database.execute("DELETE FROM entries WHERE name = ?", (name,))

    def lowest(self) -> tuple[bytes, int, int] | None:
        """The name, stamp and size of the entry to evict next."""
        query = "SELECT name, stamp, size FROM entries ORDER BY stamp LIMIT 1"
        if not (row := self._database.execute(query).fetchone()):
            return None
        name, stamp, size = row
        _require(isinstance(name, bytes) and len(name) == _NAME_BYTES, "an entry has no name")
        return name, _number(stamp), _number(size)

    def highest_stamp(self) -> int:
        return max(self._one("SELECT max(stamp) FROM entries"), self.floor)

    def sweep(self, files: Mapping[bytes, tuple[int, int]]) -> None:
        """`files` gives the date and size of all that is in the shard `self.shard`."""
        first = bytes([self.shard])
        query = "SELECT name, size FROM entries WHERE name BETWEEN ? AND ?"
        known = dict(self._database.execute(query, (first, first + b"\xff" * 32)))
        for name in known.keys() - files.keys():
            self.drop(name)
        self.adopt((name, *file) for name, file in files.items() if known.get(name) != file[1])
        self.shard = (self.shard + 1) % SHARDS
        self.unswept -= 1
        if not self.unswept:
            self.used = self._one("SELECT bytes FROM state")

    def finish(self) -> None:
        os.pwrite(self._tally, b"%020d" % max(self.used, 0), 0)
        update = "UPDATE state SET tally = ?, shard = ?, unswept = ?, floor = ?"
        self._database.execute(
            update, (self._tally_as_it_is(), self.shard, self.unswept, self.floor)
        )

    def _tally_as_it_is(self) -> str:
        """With its date, since a writer that died may have evicted just as much as it added."""
        return f"{os.pread(self._tally, 20, 0)!r} {os.fstat(self._tally).st_mtime_ns}"

    def _one(self, query: str, *values: object) -> int:
        """The query's one number, or 0 for NULL."""
        [value] = self._database.execute(query, values).fetchone()
        return 0 if value is None else _number(value)


def _check_or_create(database: sqlite3.Connection) -> None:
    [found] = database.execute("PRAGMA user_version").fetchone()
    if found not in (0, _FORMAT):
        raise StoreError(f"Its index has format {found}, and this release reads only {_FORMAT}")
    if not (definitions := _definitions(database)) and not found:
        database.executescript(_SCHEMA)
    else:
        _require(definitions == _expected_definitions(), "its tables are not the expected ones")


def _definitions(database: sqlite3.Connection) -> set[str]:
    query = "SELECT sql FROM sqlite_master WHERE name NOT LIKE 'sqlite%'"
    return {sql for [sql] in database.execute(query)}


@cache
def _expected_definitions() -> set[str]:
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(_SCHEMA)
        return _definitions(database)


def _number(value: object) -> int:
    """SQLite keeps a value of any type in any column."""
    if not isinstance(value, int) or not 0 <= value < _LARGEST:
        raise sqlite3.DatabaseError(f"it has {value!r:.40} in place of a number")
    return value


def _require(holds: bool, damage: str) -> None:
    if not holds:
        raise sqlite3.DatabaseError(damage)
