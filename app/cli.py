"""The `lastword` command."""

from collections.abc import Callable
from typing import Any

import click

from app.settings import ALL_FIELDS, ENV_PREFIX, load_settings, value_type
from workers.errors import StartupError
from workers.settings import DEFAULT_MODEL

_METAVARS = {int: "N", float: "SECONDS", str: "TEXT", tuple: "A,B", dict: "JSON"}


def _refuse_secret(_: click.Context, option: click.Parameter, value: str | None) -> None:
    if value is not None:
        variable = f"{ENV_PREFIX}{option.name}".upper()
        raise click.ClickException(f"Every user of this machine can read a command line. Set {variable} instead.")


def _settings_as_options(command: Callable[..., None]) -> Callable[..., None]:
    for name, field in reversed(ALL_FIELDS.items()):
        rules, flag = field.metadata, name.replace("_", "-")
        if rules.get("secret"):
            command = click.option(f"--{flag}", hidden=True, callback=_refuse_secret)(command)
        if name == "model" or rules.get("secret"):
            continue
        default = f" [default: {rules['default']}]" if rules["default"] not in (None, ()) else ""
        choices = f" One of: {', '.join(rules['choices'])}." if "choices" in rules else ""
        spelling = f"--{flag}/--no-{flag}" if rules["default"] is True else f"--{flag}"
        metavar = "NUMBER" if rules.get("is_number") else _METAVARS.get(value_type(field))
        kind = {"is_flag": True} if value_type(field) is bool else {"metavar": metavar}
        command = click.option(spelling, default=None, help=rules["help"] + choices + default, **kind)(command)
    return click.argument("model", required=False)(command)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="lastword")
def main() -> None:
    """An OpenAI-compatible server for GGUF models.

    \b
      lastword serve                             a small model, to try things
      lastword serve Qwen/Qwen3-8B-GGUF:Q4_K_M   a model from Hugging Face
      lastword doctor --config lastword.toml     check a configuration
    """


@main.command(short_help="Serve a model.")
@_settings_as_options
def serve(**flags: Any) -> None:
    """Serve MODEL: a GGUF file, or a Hugging Face repo as owner/name[:QUANT][@REVISION].

    \b
      lastword serve ./model.gguf --port 8080
      lastword serve Qwen/Qwen3-8B-GGUF:Q4_K_M --gpus 0,1
      LASTWORD_API_KEY=secret lastword serve --config lastword.toml --host 0.0.0.0

    Each option is also a variable, such as LASTWORD_PORT, and a key of the config file, such as port.
    """
    from gunicorn.app.base import BaseApplication

    from app.server import gunicorn_options

    class Application(BaseApplication):  # type: ignore[misc]
        def load_config(self) -> None:
            for name, value in gunicorn_options(flags).items():
                self.cfg.set(name, value)

        def load(self) -> Any:
            from app.factory import create_app
            from app.server import current

            return create_app(*current())

    Application().run()


@main.command()
@click.argument("model", default=DEFAULT_MODEL)
@click.option("--revision", help=ALL_FIELDS["revision"].metadata["help"])
def pull(model: str, revision: str | None) -> None:
    """Download MODEL, convert it if need be, and print the GGUF's path.

    \b
      lastword pull Qwen/Qwen3-8B-GGUF:Q4_K_M
      lastword pull HuggingFaceTB/SmolLM2-135M-Instruct --revision main
    """
    from app import hub

    try:
        click.echo(hub.pull(model, revision))
    except hub.ModelError as error:
        raise click.ClickException(str(error)) from None


@main.command(short_help="Check the settings, and show what would fit.")
@_settings_as_options
def doctor(**flags: Any) -> None:
    """Check the settings, fetch the models, and show where each worker would run and what would fit.

    \b
      lastword doctor --config /etc/lastword/lastword.toml
    """
    from app.doctor import report

    try:
        for line in report(load_settings(flags)):
            click.echo(line)
    except StartupError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
