"""Run by Alembic, inside the transaction that database.py has begun and locked."""

from alembic import context

from tollhouse.ledger.schema import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
