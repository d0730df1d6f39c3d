"""Typer commands whose flags are generated from the fields of a config class.

Typer parses the arguments and formats the help, and pydantic converts and validates the values. Pydantic and the config
class are imported only when their command is selected, so that `tradeground --help` starts quickly.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from itertools import pairwise
from pathlib import Path
from pkgutil import resolve_name
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Union, get_args, get_origin

import typer
from typer.core import TyperCommand, TyperOption

from tradeground_base.errors import UserError, exit_on_user_error, make_unknown_name_error

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

    from tradeground_base.config import BaseConfig

CONTEXT_SETTINGS: dict[str, Any] = {"help_option_names": ["-h", "--help"], "max_content_width": 100}

ConfigFile = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="A YAML file of settings. Flags override it.")
]

# Distinguishes the generated parameters from those of the command's function.
_PARAMETER_PREFIX = "config_field_"
_FLAG_VALUES_KEY = f"{__name__}.values"
# The spellings that pydantic accepts.
_TRUE_STRINGS = ("true", "t", "yes", "y", "on", "1")
_FALSE_STRINGS = ("false", "f", "no", "n", "off", "0")


class ConfigCommand(TyperCommand):
    """A command with one flag for each config field. Its function reads them with `load_config`."""

    config_name: ClassVar[str]
    preset: ClassVar[str | None]
    excluded_keys: ClassVar[Collection[str]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.context_settings = {"token_normalize_func": _replace_underscores, "allow_extra_args": True}
        self._declared_params = self.params

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        config_class = resolve_name(self.config_name)
        keys = [key for key in config_class.model_fields if key not in self.excluded_keys]
        options = _build_options(config_class, keys, self._read_preset())
        self.params = [*self._declared_params, *options]
        try:
            extra_arguments = super().parse_args(ctx, _normalize_arguments(args, options))
        except typer.TyperException as error:
            # An unknown flag is reported like an unknown key of a config file: one line, and exit code 1.
            if hasattr(error, "possibilities"):  # typer does not export its `NoSuchOption` class
                flag_names = [name for parameter in self.params for name in parameter.opts]
                known_flags = [name for name in flag_names if name.startswith("--")]
                raise make_unknown_name_error("option", vars(error)["option_name"], known_flags) from None
            raise
        if extra_arguments:
            raise UserError(f"Unexpected argument {extra_arguments[0]!r}. Settings are written --key value.")
        occurrences = {key: ctx.params.pop(_PARAMETER_PREFIX + key) for key in keys}
        ctx.meta[_FLAG_VALUES_KEY] = {
            key: _merge_occurrences(key, config_class.model_fields[key], values)
            for key, values in occurrences.items()
            if values
        }
        return extra_arguments

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Group the options by `rich_help_panel`, which typer's plain-text help ignores."""
        sections = defaultdict(list)
        for parameter in sorted(self.get_params(ctx), key=_get_section_rank):
            default_heading = "Options" if isinstance(parameter, TyperOption) else "Arguments"
            heading = getattr(parameter, "rich_help_panel", None) or default_heading
            if record := parameter.get_help_record(ctx):
                sections[heading].append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)

    def _read_preset(self) -> dict[str, Any]:
        from tradeground_base.config import PRESETS_DIRECTORY, read_yaml

        return read_yaml(PRESETS_DIRECTORY / self.preset) if self.preset else {}


def create_command_class(
    config_name: str, preset: str | None = None, excluded_keys: Collection[str] = ()
) -> type[ConfigCommand]:
    """Return the `cls` argument of `Typer.command` for the config class at `config_name`, written `module:Class`.

    The help shows the values of the `preset` file as the defaults. Fields in `excluded_keys` get no flag.
    """
    attributes = {"config_name": config_name, "preset": preset, "excluded_keys": excluded_keys}
    return type(ConfigCommand.__name__, (ConfigCommand,), attributes)


def get_flag_values(context: typer.Context) -> dict[str, Any]:
    """Return the unvalidated values of the config flags that were given, by field name."""
    return context.meta[_FLAG_VALUES_KEY]


def load_config[ConfigT: BaseConfig](
    config_class: "type[ConfigT]", file: Path | None, context: typer.Context
) -> "ConfigT":
    """Return the defaults, overridden by the YAML `file`, overridden by the flags."""
    values = get_flag_values(context)
    for key, field in config_class.model_fields.items():
        if field.is_required() and key not in values and not file:
            flag = _format_flag(key, field)
            raise UserError(f"The setting {key!r} is missing. Give {flag}. {_format_description(field)}")
    return config_class.load_file(file, values)


def run_script(function: Callable[..., None], **command_options: Any) -> None:
    """Run `function` as the only command of a script, and exit. `command_options` are those of `Typer.command`."""
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(**command_options)(function)
    with exit_on_user_error():
        typer.main.get_command(app).main(**CONTEXT_SETTINGS)


def _build_options(config_class: "type[BaseConfig]", keys: list[str], preset: Mapping[str, Any]) -> list[Any]:
    """Return a typer option for each key, the required ones first. Each collects all occurrences of its flag."""
    parameters = []
    for key in sorted(keys, key=lambda key: not config_class.model_fields[key].is_required()):
        field = config_class.model_fields[key]
        flag = _format_flag(key, field)
        is_boolean = field.annotation is bool
        option = typer.Option(
            None,
            f"{flag}/--no-{flag.removeprefix('--')}" if is_boolean else flag,
            metavar="NAME=VALUE" if _is_mapping_field(field) else "VALUE",
            help=_format_help(key, field, preset),
            rich_help_panel=_get_heading(config_class, key),
        )
        parameters.append(
            inspect.Parameter(
                _PARAMETER_PREFIX + key,
                inspect.Parameter.KEYWORD_ONLY,
                default=option,
                annotation=list[bool] if is_boolean else list[str],
            )
        )

    # Typer's public interface builds options only from a function's signature.
    def declare_options() -> None: ...

    vars(declare_options)["__signature__"] = inspect.Signature(parameters)
    app = typer.Typer(add_completion=False)
    app.command()(declare_options)
    return typer.main.get_command(app).params


def _normalize_arguments(arguments: list[str], options: list[TyperOption]) -> list[str]:
    """Apply the two rules that typer's parser lacks.

    A boolean flag takes an optional value: `--mask false` becomes `--no-mask`. No flag takes another flag as its value.
    """
    options_by_flag = {flag: option for option in options for flag in option.opts}
    normalized: list[str] = []
    is_consumed = False
    for index, (argument, next_argument) in enumerate(pairwise([*arguments, "--"])):
        if is_consumed:
            is_consumed = False
            continue
        if argument == "--":
            return normalized + arguments[index:]
        name, separator, value = argument.partition("=")
        flag = _replace_underscores(name)
        option = options_by_flag.get(flag)
        if option and not option.is_flag and not separator and next_argument.startswith("--"):
            raise UserError(f"{flag} needs a value.")
        if option and option.secondary_opts:
            text = (value if separator else next_argument).lower()
            if text in _TRUE_STRINGS + _FALSE_STRINGS:
                argument = flag if text in _TRUE_STRINGS else option.secondary_opts[0]
                is_consumed = not separator
            elif separator:
                raise UserError(f"{flag} must be true or false (got {value!r}).")
        normalized.append(argument)
    return normalized


def _merge_occurrences(key: str, field: "FieldInfo", values: list[Any]) -> Any:
    """Combine the values of a repeated flag: a mapping or a list is extended, and a scalar takes the last value."""
    from tradeground_base.config import REPEATABLE

    flag = _format_flag(key, field)
    if _is_mapping_field(field):
        values_by_name = defaultdict(list)
        for pair in values:
            name, value = pair.split("=", 1) if "=" in pair else ("", pair)
            values_by_name[name].append(value)
        return {name: _select_last_value(f"{flag} {name}".strip(), items) for name, items in values_by_name.items()}
    values = [None if value == "null" else value for value in values]
    if _is_list_type(field.annotation) or REPEATABLE in field.metadata:
        while None in values:  # `null` discards the items before it
            values = values[values.index(None) + 1 :]
        return ",".join(values) if values else None
    return _select_last_value(flag, values)


def _select_last_value(flag: str, values: list[Any]) -> Any:
    from tradeground_base.progress import log_info

    for previous_value, value in pairwise(values):
        if value != previous_value:
            log_info(f"{flag} takes one value: {value!r:.80} replaces {previous_value!r:.80}.")
    return values[-1]


def _replace_underscores(name: str) -> str:
    return name.replace("_", "-")


def _is_list_type(annotation: Any) -> bool:
    origin = get_origin(annotation)
    if origin in (Annotated, Union, UnionType):
        return any(_is_list_type(argument) for argument in get_args(annotation))
    return origin in (list, tuple)


def _is_mapping_field(field: "FieldInfo") -> bool:
    return field.annotation in (dict[str, str], dict[str, float])


def _format_flag(key: str, field: "FieldInfo") -> str:
    """A mapping's flag is singular, because each occurrence gives one item: `--column` for `columns`."""
    return "--" + _replace_underscores(key.removesuffix("s") if _is_mapping_field(field) else key)


def _get_heading(config_class: "type[BaseConfig]", key: str) -> str:
    """Return the `heading` of the class that declares `key`. A heading is not inherited."""
    from tradeground_base.config import BaseConfig

    declaring_class = next(base for base in config_class.__mro__ if key in inspect.get_annotations(base))
    return vars(declaring_class).get("heading", BaseConfig.heading)


def _get_section_rank(parameter: Any) -> tuple[bool, bool, bool]:
    """Sort key for the help: arguments, the command's own options, the default heading, and then other headings."""
    from tradeground_base.config import BaseConfig

    heading = parameter.rich_help_panel
    return isinstance(parameter, TyperOption), bool(heading), heading != BaseConfig.heading


def _format_help(key: str, field: "FieldInfo", preset: Mapping[str, Any]) -> str:
    description = _format_description(field)
    if field.is_required() and key not in preset:
        return f"{description} [required]"
    default = _format_default(preset.get(key, field.default))
    return f"{description} [default: {default}]" if default else description


def _format_description(field: "FieldInfo") -> str:
    return " ".join((field.description or "").split())


def _format_default(value: object) -> str:
    """Return `value` in the syntax of a flag, or an empty string if a flag cannot express it."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list | tuple):
        items = [_format_default(item) for item in value]
        return ",".join(items) if all(items) else ""
    return str(value).removesuffix(".0") if isinstance(value, str | int | float | Path) else ""
