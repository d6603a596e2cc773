"""A SQLite file of encrypted rows. User ids are stored only as keyed hashes."""

import base64
import os
import sqlite3
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from agentlab.memory.encryption import Cipher, StoreError, find_key
from agentlab.memory.records import Record

FORMAT_VERSION = 1
_APPLICATION_ID = 0x61674C4D
_SCHEMA_STATEMENTS = (
    "CREATE TABLE seal (salt BLOB, proof BLOB)",
    # Ids are never reused, so another process can detect that a user's rows were deleted.
    "CREATE TABLE records (id INTEGER PRIMARY KEY AUTOINCREMENT, owner BLOB, sealed BLOB)",
    "CREATE INDEX by_owner ON records (owner, id)",
    "CREATE TABLE spaces (id INTEGER PRIMARY KEY, sealed BLOB)",
    "CREATE TABLE vectors (record INTEGER, space INTEGER, sealed BLOB, UNIQUE (record, space))",
)


class Store:
    """The database at `path`, encrypted with `key`. If `path` is None, it is in memory."""

    def __init__(self, path: Path | None, key: str | bytes | None) -> None:
        self.path = path
        self.lock = threading.RLock()
        with self._lock_and_translate_errors():
            if path and not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch(0o600)
            self._connection = sqlite3.connect(
                path or ":memory:", timeout=60, isolation_level=None, check_same_thread=False
            )
            self.close = weakref.finalize(self, self._connection.close)
            self._connection.execute("PRAGMA secure_delete = ON")
            self._cipher = self._load_cipher(key)

    def _load_cipher(self, key: str | bytes | None) -> Cipher:
        if self._is_empty():
            with self._open_transaction():
                if self._is_empty():  # another process may have created the schema
                    return self._create_schema(key)
        assert self.path
        if self._query_integer("PRAGMA application_id") != _APPLICATION_ID:
            raise StoreError(f"{self.path} is some other database, not a memory store.")
        if (version := self._query_integer("PRAGMA user_version")) > FORMAT_VERSION:
            raise StoreError(f"{self.path} has format {version}. Upgrade agentlab.")
        salt, proof = self._connection.execute("SELECT salt, proof FROM seal").fetchone()
        cipher = Cipher(find_key(key, self.path, is_new=False), salt)
        if cipher.compute_label("") != proof:
            raise StoreError(f"This is not the key of {self.path}. Nothing was changed.")
        return cipher

    def _create_schema(self, key: str | bytes | None) -> Cipher:
        salt = os.urandom(16)
        if self.path:
            cipher = Cipher(find_key(key, self.path, is_new=True), salt)
        else:
            cipher = Cipher(os.urandom(64), None)
        for statement in _SCHEMA_STATEMENTS:
            self._connection.execute(statement)
        self._connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        self._connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        self._connection.execute("INSERT INTO seal VALUES (?, ?)", (salt, cipher.compute_label("")))
        return cipher

    def _is_empty(self) -> bool:
        return not self._query_integer("SELECT count(*) FROM sqlite_master")

    def _query_integer(self, query: str) -> int:
        return int(self._connection.execute(query).fetchone()[0])

    def read_records(self, user: str, first_row_id: int) -> Iterator[tuple[int, Record]]:
        """Return the row ids and records of `user`, starting at `first_row_id`."""
        owner = self._cipher.compute_label(user)
        query = "SELECT id, sealed FROM records WHERE owner = ? AND id >= ? ORDER BY id"
        with self._lock_and_translate_errors():
            rows = self._connection.execute(query, (owner, first_row_id)).fetchall()
        return (
            (row_id, Record.model_validate_json(self._cipher.decrypt(row, owner)))
            for row_id, row in rows
        )

    def write_records(self, user: str, records: Iterable[Record]) -> None:
        """Append `records` for `user` in one transaction."""
        owner = self._cipher.compute_label(user)
        texts = [record.model_dump_json(exclude_defaults=True).encode() for record in records]
        rows = [(owner, self._cipher.encrypt(text, owner)) for text in texts]
        with self._open_transaction():
            self._connection.executemany("INSERT INTO records (owner, sealed) VALUES (?, ?)", rows)

    def delete_user(self, user: str) -> None:
        """Delete the records and vectors of `user`, leaving no copy in the file."""
        owner = (self._cipher.compute_label(user),)
        with self._open_transaction():
            owned_ids = "SELECT id FROM records WHERE owner = ?"
            self._connection.execute(f"DELETE FROM vectors WHERE record IN ({owned_ids})", owner)
            self._connection.execute("DELETE FROM records WHERE owner = ?", owner)
        with self._lock_and_translate_errors():
            self._connection.execute(
                "VACUUM"
            )  # pages that were split can keep copies of moved rows

    def encrypt_text(self, user: str, data: bytes) -> str:
        """Encrypt `data` about `user` with this store's key, for storage in another file."""
        return base64.b64encode(
            self._cipher.encrypt(data, self._cipher.compute_label(user))
        ).decode()

    def decrypt_text(self, user: str, text: str) -> bytes:
        """Decrypt `text`, which `encrypt_text` returned for `user`."""
        return self._cipher.decrypt(base64.b64decode(text), self._cipher.compute_label(user))

    def read_spaces(self) -> dict[int, bytes]:
        """Return the descriptor of each embedding space, by id. Each function has one space."""
        with self._lock_and_translate_errors():
            rows = self._connection.execute("SELECT id, sealed FROM spaces").fetchall()
        return {row_id: self._cipher.decrypt(row, b"space") for row_id, row in rows}

    def add_space(self, descriptor: bytes) -> int:
        """Store the `descriptor` of a new embedding space, and return its id."""
        with self._open_transaction():
            parameters = (self._cipher.encrypt(descriptor, b"space"),)
            return (
                self._connection.execute(
                    "INSERT INTO spaces (sealed) VALUES (?)", parameters
                ).lastrowid
                or 0
            )

    def read_vectors(self, user: str, space: int, first_row_id: int) -> dict[int, bytes]:
        """Return the vectors of `user` in `space` by row id, starting at `first_row_id`."""
        owner = self._cipher.compute_label(user)
        query = (
            "SELECT id, vectors.sealed FROM records JOIN vectors ON record = id "
            "WHERE owner = ? AND id >= ? AND space = ?"
        )
        with self._lock_and_translate_errors():
            rows = self._connection.execute(query, (owner, first_row_id, space))
            return {row_id: self._cipher.decrypt(row, owner) for row_id, row in rows}

    def add_vectors(self, user: str, space: int, vectors: dict[int, bytes]) -> None:
        """Store `vectors`, keyed by row id, for `user` in `space`."""
        owner = self._cipher.compute_label(user)
        rows = [
            (space, self._cipher.encrypt(data, owner), row_id) for row_id, data in vectors.items()
        ]
        # Select from `records`, so that no vector is stored for a concurrently deleted row.
        insert = "INSERT OR IGNORE INTO vectors SELECT id, ?, ? FROM records WHERE id = ?"
        with self._open_transaction():
            self._connection.executemany(insert, rows)

    @contextmanager
    def _open_transaction(self) -> Iterator[None]:
        with self._lock_and_translate_errors(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _lock_and_translate_errors(self) -> Iterator[None]:
        try:
            with self.lock:
                yield
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"Cannot use the memory store {self.path}: {error}") from None
