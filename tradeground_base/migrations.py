"""Versioned JSON formats. Older files are migrated in memory when read, and are never rewritten."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tradeground_base.errors import DamagedFileError, UserError
from tradeground_base.files import read_json_object

Migration = Callable[[dict[str, Any]], dict[str, Any]]


@dataclass(frozen=True)
class StoredFormat:
    """A JSON object with a `format_version` key. To change the format, append a migration."""

    migrations: Sequence[Migration] = ()
    """`migrations[0]` converts version 1 to version 2, `migrations[1]` version 2 to version 3, and so on."""

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def read_file(self, path: Path) -> dict[str, Any]:
        """Return the content of `path` in the current version. Raise `UserError` if its version is newer."""
        values = read_json_object(path)
        stored_version = values.get("format_version", 1)
        if type(stored_version) is not int or stored_version < 1:
            raise DamagedFileError(path, f"format_version must be a positive integer (got {stored_version!r})")
        if stored_version > self.version:
            raise UserError(
                f"{path} was written by a newer tradeground: its format_version is {stored_version}, "
                f"and this version reads up to {self.version}. Upgrade to open it."
            )
        for migrate in self.migrations[stored_version - 1 :]:
            values = migrate(values)
        return values | {"format_version": self.version}
