import click


class BuildError(click.ClickException):
    """The image cannot be built. The message names the cause."""
