"""Typed configs, loaded from YAML files and flags, and the subset of their values that identifies an artifact.

An identity has the fields that are not operational and differ from their defaults. Omitting defaults keeps it, and
every hash of it, stable when a config class gains a field.
"""

from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError
from pydantic_core import to_jsonable_python

from tradeground_base.errors import UserError, make_unknown_name_error
from tradeground_base.yaml_loader import YamlLimitError, load_yaml

# The wheel has configs/ inside this package, and a checkout has it in the repository root.
_WHEEL_PRESETS = Path(__file__).parent / "presets"
PRESETS_DIRECTORY = _WHEEL_PRESETS if _WHEEL_PRESETS.is_dir() else Path(__file__).parents[1] / "configs"

# Parses a comma-separated flag value as a list: --seeds 0,1,2.
COMMA_SEPARATED = BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value)
# Marks a string setting that holds a comma-separated list, so that a repeated flag extends it.
REPEATABLE = "repeatable"


class BaseConfig(BaseModel):
    """Base class of all configs. Instances are immutable, and unknown keys are rejected."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )
    heading: ClassVar[str] = "Settings"
    """The title of the `--help` section for the fields that this class declares. It is not inherited."""

    @classmethod
    def parse_values(cls, values: Mapping[str, Any], source: object = None) -> Self:
        """Validate `values`. `source` names their origin in an error message."""
        return cls._validate_values(values, source)

    @classmethod
    def load_file(cls, path: Path | None, overrides: Mapping[str, Any] | None = None) -> Self:
        """Return the defaults, overridden by the YAML file at `path`, overridden by `overrides`."""
        return cls._validate_values({**(read_yaml(path) if path else {}), **(overrides or {})}, path, overrides or ())

    @classmethod
    def from_config(cls, other: "BaseConfig", **changes: Any) -> Self:
        """Build a config from the explicit values of `other` that are fields of this class, and from `changes`."""
        shared_values = {key: value for key, value in other.explicit_values.items() if key in cls.model_fields}
        return cls.parse_values(shared_values | changes)

    @property
    def explicit_values(self) -> dict[str, Any]:
        """The values of the fields that were set explicitly."""
        return {key: getattr(self, key) for key in self.model_fields_set}

    @classmethod
    def _validate_values(cls, values: Mapping[str, Any], source: object, override_keys: Container[object] = ()) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            # Report an unknown key first, because a misspelled key also causes a missing-key error.
            error_details = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        is_from_source = source and not any(key in override_keys for key in error_details["loc"][:1])
        raise UserError((f"{source}: " if is_from_source else "") + cls._format_error(error_details))

    @classmethod
    def _format_error(cls, error_details: Mapping[str, Any]) -> str:
        key = ".".join(map(str, error_details["loc"]))
        if error_details["type"] == "extra_forbidden":
            is_nested = len(error_details["loc"]) > 1
            return f"Unknown key {key!r}." if is_nested else str(make_unknown_name_error("key", key, cls.model_fields))
        if error_details["type"] == "missing":
            return f"The key {key!r} is missing."
        message = error_details["msg"].removeprefix("Value error, ")
        if error_details["type"] == "float_parsing" and str(error_details["input"]).endswith("%"):
            message = "write a fraction, such as 0.05 for 5%"
        return f"{key}: {message} (got {error_details['input']!r:.200})." if key else message


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a YAML mapping. A path under `configs/` that does not exist locally refers to a packaged preset."""
    if not path.exists() and path.parts[:1] == ("configs",):
        path = _find_preset(path)
    if not path.is_file():
        raise UserError(f"No such config file: {path}")
    try:
        with path.open("rb") as file:
            values = load_yaml(file)
    except YamlLimitError as error:
        raise UserError(f"{path} exceeds a limit of config files: {error}.") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict | None):
        raise UserError(f"{path} must hold `key: value` lines.")
    return values or {}


def _find_preset(name: Path) -> Path:
    presets = {
        Path("configs", file.relative_to(PRESETS_DIRECTORY)): file for file in sorted(PRESETS_DIRECTORY.rglob("*.yaml"))
    }
    if name not in presets:
        raise UserError(f"No such config file: {name}. The presets are: {', '.join(map(str, presets))}.")
    return presets[name]


class _OperationalMarker:
    pass


OPERATIONAL = _OperationalMarker()
"""Marks a field that controls how work is executed and not its result: `device: Annotated[str, OPERATIONAL]`."""


def get_operational_keys(config_class: type[BaseModel]) -> set[str]:
    return {key for key, field in config_class.model_fields.items() if OPERATIONAL in field.metadata}


def get_default_values(config_class: type[BaseModel]) -> dict[str, Any]:
    """Return the JSON value of each field's default. Required fields are omitted."""
    return {
        key: to_jsonable_python(field.get_default(call_default_factory=True))
        for key, field in config_class.model_fields.items()
        if not field.is_required()
    }


def select_identity_values(config_class: type[BaseModel], values: dict[str, Any]) -> dict[str, Any]:
    """Return the JSON `values` without operational fields and without those that equal their defaults."""
    operational_keys = get_operational_keys(config_class)
    defaults = get_default_values(config_class)
    return {
        key: value
        for key, value in values.items()
        if key not in operational_keys and (key not in defaults or value != defaults[key])
    }


def dump_identity_values(config: BaseModel) -> dict[str, Any]:
    return select_identity_values(type(config), config.model_dump(mode="json"))
