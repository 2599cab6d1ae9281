from pathlib import Path

import click


@click.command("serve")
@click.option(
    "--config",
    "config_path",
    required=True,
    type=click.Path(path_type=Path),
    help="The TOML file. Paths in it are relative to it.",
)
def command(config_path: Path) -> None:
    """Run the manager until SIGTERM."""
    from tollhouse.proxy.run.supervisor import ServeError, serve

    try:
        serve(config_path)
    except ServeError as error:
        raise click.ClickException(str(error)) from error
