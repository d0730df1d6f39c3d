"""Parse command-line arguments with the flags generated for a config class."""

import typer

from tradeground_base import flags


def invoke_command(config_class, function, arguments, preset=None):
    """Return the result of `function`, called as a command that has the flags of `config_class`."""
    config_name = f"{config_class.__module__}:{config_class.__name__}"
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(cls=flags.create_command_class(config_name, preset))(function)
    return typer.main.get_command(app).main(arguments, standalone_mode=False)


def parse_flags(config_class, arguments):
    def get_values(context: typer.Context):
        return flags.get_flag_values(context)

    return invoke_command(config_class, get_values, arguments)


def load_flags(config_class, file, arguments):
    def load_config(context: typer.Context):
        return flags.load_config(config_class, file, context)

    return invoke_command(config_class, load_config, arguments)
