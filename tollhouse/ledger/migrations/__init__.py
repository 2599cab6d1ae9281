"""Alembic's script folder. A released version is never edited: add the next one."""
