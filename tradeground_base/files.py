"""Atomic writes, directory locks, JSON files and content hashes."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tradeground_base.errors import DamagedFileError, UserError, translate_write_errors

LOCK_FILENAME = ".lock"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or a new directory, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with translate_write_errors(path):
            yield temporary_path
            if temporary_path.is_file():
                _sync_file(temporary_path)
            temporary_path.replace(path)
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path)
        temporary_path.unlink(missing_ok=True)


def _sync_file(path: Path) -> None:
    """Flush to disk. Otherwise a power failure after the rename can leave a truncated file under the final name."""
    with path.open("ab") as file:
        os.fsync(file.fileno())


def lock_directory(directory: Path, blocking: bool = False) -> AbstractContextManager[object]:
    """Create `directory` if necessary, and acquire its inter-process lock. Exiting the returned context releases it."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(directory / LOCK_FILENAME).acquire(blocking=blocking)
    except Timeout:
        raise UserError(f"Another process is working in {directory}.") from None


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(path, error) from None
    if not isinstance(values, dict):
        raise DamagedFileError(path, f"expected a JSON object (got {type(values).__name__})")
    return values


def write_json(path: Path, value: Any) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_files(paths: Iterable[Path]) -> str:
    return hash_json([hash_file(path) for path in sorted(paths)])
