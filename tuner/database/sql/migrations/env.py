"""Runs migrations on the connection that `Store` hands over, inside its transaction."""

from alembic import context

from tuner.database.location import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
