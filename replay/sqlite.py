"""The SQLite backend: a store in one file."""

import os
import sqlite3
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from itertools import starmap
from pathlib import Path
from typing import Any

from eventsourcing.persistence import PersistenceError, StoredEvent
from eventsourcing.sqlite import SQLiteApplicationRecorder, SQLiteDatastore

from replay import locks, wal_guards
from replay.database import (
    EVENTS_TABLE,
    FORMAT_TABLE_STATEMENTS,
    INSERT_STATEMENT,
    Database,
    StoredRow,
    TagIndex,
    describe_stream_lock,
    get_row_values,
)
from replay.errors import DatabaseError, LockHeldError, StoreNotFoundError

LOCK_TIMEOUT_SECONDS = 120
CHECKPOINT_TIMEOUT_SECONDS = 5


class VersionedRecorder(SQLiteApplicationRecorder):
    def construct_create_table_statements(self) -> list[str]:
        """Create the format table in the same transaction as the event table, so that a crash cannot separate them."""
        return [*super().construct_create_table_statements(), *FORMAT_TABLE_STATEMENTS]


class SQLiteDatabase(Database):
    sequence_column = "rowid"
    may_have_written = False

    def __init__(self, location: str, index: TagIndex, *, create: bool) -> None:
        self.name, self.index = location, index
        self.path = Path(location).expanduser().resolve()
        # In a read-only directory, SQLite can read a WAL database only in immutable mode.
        # The file is tested first: `os.access` is false for a directory that another process is about to create.
        is_mutable = not self.path.exists() or os.access(self.path.parent, os.W_OK) or Path(f"{self.path}-wal").exists()
        self.uri = self.path.as_uri() if is_mutable else f"{self.path.as_uri()}?immutable=1"
        self.datastore = SQLiteDatastore(
            self.uri, lock_timeout=LOCK_TIMEOUT_SECONDS, pool_timeout=LOCK_TIMEOUT_SECONDS, originator_id_type="text"
        )
        recorder = self.recorder = VersionedRecorder(self.datastore, events_table_name=EVENTS_TABLE)
        if not create and not self.path.exists():
            raise StoreNotFoundError(f"there is no store at {location}")
        self._host_lock = ExitStack()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if os.access(self.path.parent, os.W_OK):
                self._host_lock.enter_context(wal_guards.restrict_to_one_host(self.path))
            while not (schema := self._read_schema_names()):
                self._create_tables(recorder)
        except (OSError, sqlite3.Error) as error:
            raise DatabaseError(f"cannot open the store {location}: {error}") from error
        if create and index.tags and index.name not in schema:
            with self.translate_errors(), self.datastore.transaction(commit=True) as cursor:
                cursor.execute(index.statement)

    def _read_schema_names(self) -> set[str]:
        """Return the names of the database's tables and indexes.

        This uses `sqlite3` directly, because eventsourcing would modify a file that belongs to another application.
        """
        with closing(sqlite3.connect(self.uri, timeout=LOCK_TIMEOUT_SECONDS, uri=True)) as connection:
            names = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
            if "replay_format" in names:
                self.check_format(connection.execute("SELECT max(version) FROM replay_format").fetchone()[0])
            elif names:
                raise StoreNotFoundError(f"{self.name} is another application's database")
        return names

    def _create_tables(self, recorder: VersionedRecorder) -> None:
        """Create the tables under a lock: enabling WAL mode fails immediately if another process is also doing so."""
        try:
            with (
                locks.acquire_lock(self._get_lock_path(""), "another process is creating the store"),
                self.translate_errors(),
            ):
                # On existing tables, the transaction would start as a read, and could not wait for another writer.
                if not self._read_schema_names():
                    recorder.create_table()
        except LockHeldError:
            time.sleep(0.01)

    def query(self, statement: str, *parameters: object) -> Sequence[Any]:
        # One statement needs no explicit transaction, which would take longer than a short query.
        with self.translate_errors(), self.datastore.get_connection(commit=False) as connection:
            try:
                cursor = connection.cursor().sqlite_cursor
                cursor.row_factory = None
                return cursor.execute(statement, parameters).fetchall()
            except sqlite3.Error as error:
                raise PersistenceError(error) from error

    def select_rows(
        self, stream_id: str, *, gt: int = -1, lte: int | None = None, desc: bool = False, limit: int | None = None
    ) -> list[StoredRow]:
        statement = (
            f"SELECT originator_version, topic, state FROM {EVENTS_TABLE} WHERE originator_id = ?"
            f" AND originator_version BETWEEN ? AND ? ORDER BY originator_version {'DESC' if desc else 'ASC'} LIMIT ?"
        )
        rows = self.query(statement, stream_id, gt + 1, sys.maxsize if lte is None else lte, limit or -1)
        return list(starmap(StoredRow, rows))

    def insert_rows(self, rows: Sequence[StoredEvent]) -> None:
        with wal_guards.serialize_writes(self.path):
            super().insert_rows(rows)

    def insert_batches(self, batches: Iterable[Sequence[StoredEvent]]) -> None:
        with (
            wal_guards.serialize_writes(self.path),
            self.translate_errors(),
            self.datastore.transaction(commit=True) as cursor,
        ):
            for rows in batches:
                cursor.executemany(INSERT_STATEMENT, map(get_row_values, rows))

    def lock(self, stream_id: str) -> AbstractContextManager[None]:
        self.may_have_written = True
        return locks.acquire_lock(self._get_lock_path(stream_id), *describe_stream_lock(stream_id))

    def checkpoint_wal(self) -> None:
        """Copy the write-ahead log into the database file. SQLite guarantees that only on the last close."""
        # If the disk is full, the events remain in the write-ahead log and the next writer retries.
        deadline = time.monotonic() + CHECKPOINT_TIMEOUT_SECONDS
        with suppress(sqlite3.Error):
            while time.monotonic() < deadline:  # A reader of older pages can block the checkpoint.
                with wal_guards.serialize_writes(self.path), self.datastore.get_connection(commit=True) as connection:
                    cursor = connection.cursor()
                    cursor.execute("PRAGMA wal_checkpoint(PASSIVE)")
                    busy, page_count, checkpointed_count = cursor.fetchall()[0]
                if not busy and checkpointed_count == page_count:
                    return
                time.sleep(0.005)

    def is_locked(self, stream_id: str) -> bool:
        return locks.is_locked(self._get_lock_path(stream_id))

    def confirm_locks(self) -> None:
        """Do nothing: a file lock cannot be taken over."""

    def _get_lock_path(self, stream_id: str) -> Path:
        return locks.get_lock_path(str(self.path), stream_id)

    def close(self) -> None:
        if self.may_have_written:
            self.checkpoint_wal()
            self.may_have_written = False
        self.datastore.close()
        self._host_lock.close()
