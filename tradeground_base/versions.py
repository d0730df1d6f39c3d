"""The versions that a manifest records."""

import platform
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version

RESULTS_VERSION = 2
"""Increment it when the same settings and data give other results: a change to the engine, a feature, a metric,
a learner or a default value. tests/test_golden_results.py fails until it is incremented."""

_LIBRARIES = (
    "tradeground",
    "numpy",
    "pandas",
    "pyarrow",
    "numba",
    "torch",
    "transformers",
    "peft",
    "trl",
    "stable-baselines3",
    "vllm",
)


@cache
def get_library_versions() -> dict[str, str]:
    """Return the versions of Python and of the installed libraries that can affect a result."""
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions
