"""Simulate a later release whose config has other defaults."""

from contextlib import contextmanager

import pytest

from minillama.config import Config


@contextmanager
def override_defaults(defaults_by_table):
    def rebuild_schemas():
        for table in [*defaults_by_table, Config]:
            table.model_rebuild(force=True)

    try:
        with pytest.MonkeyPatch.context() as patch:
            for table, defaults in defaults_by_table.items():
                for key, value in defaults.items():
                    patch.setattr(table.model_fields[key], "default", value)
            rebuild_schemas()
            yield
    finally:
        rebuild_schemas()
