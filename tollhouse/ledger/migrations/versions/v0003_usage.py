"""Keeps the counts for which a metered fee was charged."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("fees", sa.Column("usage", sa.Text))
