"""Detect a user's module that has the name of one of tradeground's packages."""

import sys
from importlib.util import find_spec
from pathlib import Path

GENERIC_PACKAGE_NAMES = ("playground", "trajectories", "reward_models", "sft", "rl_finetune", "finrl_baseline")
_INSTALL_DIRECTORY = Path(__file__).parent.parent


def raise_if_package_shadowed() -> None:
    """Raise `ImportError` if importing a name in `GENERIC_PACKAGE_NAMES` would load a file that is not tradeground's.

    No module is executed. A directory without `__init__.py` is no conflict, because a regular package takes precedence.
    """
    for name in GENERIC_PACKAGE_NAMES:
        module_path = _find_module_path(name)
        expected_path = _INSTALL_DIRECTORY / name / "__init__.py"
        if module_path is None or module_path.resolve() == expected_path.resolve():
            continue
        path_to_rename = module_path.parent if module_path.stem == "__init__" else module_path
        raise ImportError(
            f"{module_path} shadows tradeground's package {name!r}. Rename or move {path_to_rename}.",
            path=str(module_path),
        )


def describe_shadowed_module(error: Exception, directory: Path) -> str:
    """Return a hint if `error` comes from importing tradeground's package instead of a user's module in `directory`.

    This is the reverse conflict: the directory of an agent or reward file comes last on `sys.path`.
    """
    if not isinstance(error, ImportError | AttributeError):
        return ""
    module_name = error.name if isinstance(error, ImportError) else getattr(error.obj, "__name__", None)
    name = str(module_name).partition(".")[0]
    if name not in GENERIC_PACKAGE_NAMES or directory.resolve() == _INSTALL_DIRECTORY.resolve():
        return ""
    for path in (directory / f"{name}.py", directory / name):
        if path.is_file() or any(path.glob("*.py")):
            return f"{path} is shadowed by tradeground's package {name!r}. Rename it."
    return ""


def _find_module_path(name: str) -> Path | None:
    if name in sys.modules:
        filename = getattr(sys.modules[name], "__file__", None)
    else:
        spec = find_spec(name)
        filename = spec.origin if spec else None
    return Path(filename) if filename else None
