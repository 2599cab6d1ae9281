"""Builds an empty ledger of an earlier schema."""

from pathlib import Path

from alembic import command, config

import tollhouse.ledger


def create_schema(connection, revision):
    settings = config.Config()
    folder = Path(tollhouse.ledger.__file__).with_name("migrations")
    settings.set_main_option("script_location", str(folder))
    settings.attributes["connection"] = connection
    command.upgrade(settings, revision)
