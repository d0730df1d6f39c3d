"""Load and run a user's Python file, and track the files that it reads to detect that a stored result is stale."""

import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from tradeground_base.errors import UserError
from tradeground_base.files import hash_files
from tradeground_base.package_conflicts import describe_shadowed_module

_sibling_modules: set[str] = set()
"""The names of the modules that a user's file imported from its own directory."""


def load_user_module(path: Path) -> ModuleType:
    """Execute `path` as a new module. It can import the modules in its directory."""
    if not path.is_file():
        raise UserError(f"No such file: {path}")
    path = path.resolve()
    module = ModuleType(f"tradeground_user_{path.stem}")
    sys.modules[module.__name__] = module
    module.__file__ = str(path)
    while _sibling_modules:  # they may have been edited since the last load
        sys.modules.pop(_sibling_modules.pop(), None)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    imported_packages = {name.split(".")[0] for name in sys.modules}
    with guard_user_code(path):
        exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    _sibling_modules.update(name for name in _find_sibling_modules(path) if name.split(".")[0] not in imported_packages)
    return module


def hash_user_code(path: Path) -> str:
    """Hash a loaded file and the imported modules of its directory, so that an edit to any of them changes the hash."""
    return hash_files({path.resolve(), *_find_sibling_modules(path).values()})


def _find_sibling_modules(path: Path) -> dict[str, Path]:
    """Return the source path of each imported module or package that is in the directory of `path`, by name."""
    directory = path.resolve().parent
    module_paths = {}
    for name, module in list(sys.modules.items()):
        filename = getattr(module, "__dict__", {}).get("__file__") or ""
        prefix = f"{directory}{os.sep}{name.split('.')[0]}"
        if filename.startswith((f"{prefix}.py", f"{prefix}{os.sep}")):
            module_paths[name] = Path(filename)
    return module_paths


@contextmanager
def guard_user_code(path: Path) -> Iterator[None]:
    """Redirect standard output to standard error, and convert an exception into a `UserError` with its location."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == str(path.resolve())]
        location = f"{path.name}, line {line_numbers[-1]}" if line_numbers else path.name
        message = f"{location}: {type(error).__name__}: {error}"
        hint = describe_shadowed_module(error, path.resolve().parent)
        raise UserError(f"{message}. {hint}" if hint else message) from error


# sys.prefix and /usr are not ignored as a whole: a project can be its own virtual environment, or be in /usr/src/app.
_LIBRARY_DIRECTORIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
# When numba compiles a kernel during a run, it reads these packages' sources and its own cache files.
_KERNEL_PACKAGES = [Path(__file__).parents[1] / name for name in ("tradeground_base", "tradeground_data", "playground")]
_NUMBA_CACHE_SUFFIXES = (".nbi", ".nbc")
_SYSTEM_DIRECTORIES = ("/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share")
_IGNORED_DIRECTORIES = (*_LIBRARY_DIRECTORIES, *map(str, _KERNEL_PACKAGES), *_SYSTEM_DIRECTORIES)
_open_logs: list[dict[str, bool]] = []
"""One entry for each active `track_file_reads` context. It maps a path to whether it was opened for writing."""


@contextmanager
def track_file_reads() -> Iterator[dict[str, str]]:
    """Yield a dict that, on exit, maps the path of each user file that was opened only for reading to its hash."""
    _install_audit_hook()
    hashes: dict[str, str] = {}
    _open_logs.append({})
    try:
        yield hashes
    finally:
        open_log = _open_logs.pop()
    for name, was_written in open_log.items():
        path = _get_source_path(name)
        if not was_written and path.is_file() and _is_user_file(path):
            hashes[str(path)] = hash_files([path])


def find_changed_file(hashes: Mapping[str, str]) -> str | None:
    """Return the first path in `hashes` that still exists and whose content has changed, or None."""
    for name, expected_hash in hashes.items():
        if Path(name).is_file() and hash_files([Path(name)]) != expected_hash:
            return name
    return None


@cache
def _install_audit_hook() -> None:
    def log_open_event(event: str, arguments: tuple[Any, ...]) -> None:
        if _open_logs and event == "open" and not isinstance(arguments[0], int):
            name = os.fsdecode(arguments[0])
            is_written = bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
            _open_logs[-1][name] = _open_logs[-1].get(name, False) or is_written

    sys.addaudithook(log_open_event)


def _get_source_path(name: str) -> Path:
    """Return the absolute path of `name`. Cached bytecode, which an import opens instead, maps to its source."""
    path = Path(os.path.abspath(name))  # noqa: PTH100 - normalizes ".." without following symbolic links
    return path.parents[1] / f"{path.name.split('.')[0]}.py" if path.match("__pycache__/*.pyc") else path


def _is_user_file(path: Path) -> bool:
    is_cache_file = "__pycache__" in path.parts or path.suffix in _NUMBA_CACHE_SUFFIXES
    return not is_cache_file and not any(map(path.is_relative_to, _IGNORED_DIRECTORIES))
