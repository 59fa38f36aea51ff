"""The state store and its migrations, on real SQLite and PostgreSQL databases."""

from contextlib import closing, nullcontext

import pytest
import sqlalchemy as sa

import pcir
from pcir_serving.state import migrations, schema
from pcir_serving.state.revisions import promised_rates
from pcir_serving.state.schema import WINDOWS
from pcir_serving.state.store import StateStoreError, Store

SITES = ["leiden", "tromsø", "łódź", "東京", "a\\u0142", "\x01leiden", "nul\x00"]


def add_sites(store, sites):
    with store.transaction(write=True) as connection:
        rows = [{"site": site, "monitor_key": "key", "emptied_at": 0} for site in sites]
        connection.execute(sa.insert(WINDOWS), rows)


def find(store, site):
    with store.transaction() as connection:
        return connection.scalars(sa.select(WINDOWS.c.site).where(WINDOWS.c.site == site)).all()


def test_any_text_is_stored_in_any_encoding(state):
    with closing(Store(state)) as store:
        add_sites(store, SITES)
        assert [find(store, site) for site in SITES] == [[site] for site in SITES]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_earlier_schema_is_migrated_with_its_rows(state, version, monkeypatch):
    with monkeypatch.context() as older, closing(Store(state)) as store:
        older.setattr(migrations, "MIGRATIONS", migrations.MIGRATIONS[:version])
        older.setattr("pcir_serving.state.store._IS_KEYED", sa.select(sa.false()))
        with store.transaction(write=True) as connection:
            kind = sa.Text if version < 3 else schema.PortableText
            row = {"site": sa.literal("tromsø", kind), "monitor_key": "key", "emptied_at": 0}
            connection.execute(sa.table(WINDOWS.name, *map(sa.column, row)).insert().values(row))
    with closing(Store(state)) as store:
        assert find(store, "tromsø") == ["tromsø"]


@pytest.mark.parametrize("owner", ["keyless", "0123456789abcdef"])
def test_schema_3s_jobs_tell_its_revisions_and_whether_it_had_keys(state, owner, monkeypatch):
    with monkeypatch.context() as older, closing(Store(state)) as store:
        older.setattr(migrations, "MIGRATIONS", migrations.MIGRATIONS[:3])
        with store.transaction(write=True) as connection:
            for number, revision in enumerate("bab"):
                connection.exec_driver_sql(
                    "INSERT INTO pcir_jobs (id, state, model, request, created, done, lapses, "
                    f"revision, owner) VALUES ('{number}', 'done', '', '', {number}, 0, 0, "
                    f"'{revision}', '{owner}')"
                )
    refusal = nullcontext() if owner == "keyless" else pytest.raises(StateStoreError, match="keyed")
    with closing(Store(state)) as store, refusal:
        find(store, "a")
    with closing(Store(state, has_keys=True)) as store, store.transaction() as connection:
        assert promised_rates(connection) == {"a": None, "b": None}


def test_the_migrations_lead_to_the_schema(tmp_path):
    def kind(column):
        return column.type.compile().replace("DOUBLE", "REAL")  # As SQLite reports it.

    def columns(metadata):
        return {
            (table.name, column.name, kind(column), column.nullable, column.primary_key)
            for table in metadata.tables.values()
            for column in table.columns
        }

    found = sa.MetaData()
    with closing(Store(str(tmp_path))) as store, store.transaction() as connection:
        found.reflect(connection)
    assert columns(found) == columns(schema.SCHEMA.metadata)


def test_only_later_migrations_run_and_an_older_pcir_refuses_the_result(tmp_path, monkeypatch):
    with closing(Store(str(tmp_path))) as store:
        add_sites(store, ["a"])
    ran = []
    with monkeypatch.context() as newer:
        newer.setattr(migrations, "MIGRATIONS", (*migrations.MIGRATIONS, ran.append))
        for _ in range(2):
            with closing(Store(str(tmp_path))) as store:
                assert find(store, "a") == ["a"]
    assert len(ran) == 1
    with closing(Store(str(tmp_path))) as store, pytest.raises(pcir.InputError, match="Upgrade"):
        find(store, "a")


@pytest.mark.system
def test_a_database_that_comes_back_empty_is_set_up_again(postgres):
    with closing(Store(postgres.create_database("emptied"))) as store:
        add_sites(store, ["a"])
        postgres.create_database("emptied")
        with pytest.raises(StateStoreError, match="does not exist"):
            find(store, "a")
        add_sites(store, ["b"])
        assert find(store, "b") == ["b"]
