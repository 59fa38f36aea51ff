"""The state store and its migrations, on real SQLite and PostgreSQL databases."""

from contextlib import closing, nullcontext

import pytest
import sqlalchemy as sa

import pcir
from pcir_serving.state import schema
from pcir_serving.state.schema import REVISIONS, WINDOWS
from pcir_serving.state.store import FILE, StateStoreError, Store

SITES = ["leiden", "tromsø", "łódź", "東京", "a\\u0142", "\x01leiden", "nul\x00"]

# What each earlier schema added.
EARLIER = [
    """CREATE TABLE pcir_drift_windows (site TEXT NOT NULL, monitor_key TEXT NOT NULL, sums BYTEA,
        emptied_at FLOAT NOT NULL, PRIMARY KEY (site, monitor_key))""",
    """CREATE TABLE pcir_drift_history (site TEXT NOT NULL, number INTEGER NOT NULL,
        time FLOAT NOT NULL, state TEXT NOT NULL, signals TEXT NOT NULL,
        PRIMARY KEY (site, number));
    CREATE TABLE pcir_jobs (id TEXT NOT NULL PRIMARY KEY, state TEXT NOT NULL, model TEXT NOT NULL,
        request TEXT NOT NULL, created FLOAT NOT NULL, ended FLOAT, total BIGINT,
        done BIGINT NOT NULL, summary TEXT, message TEXT, holder TEXT, held_until FLOAT,
        lapses INTEGER NOT NULL)""",
    """ALTER TABLE pcir_drift_windows ADD updated_at FLOAT;
    ALTER TABLE pcir_drift_history ADD event TEXT; ALTER TABLE pcir_drift_history ADD revision TEXT;
    ALTER TABLE pcir_jobs ADD revision TEXT; ALTER TABLE pcir_jobs ADD owner TEXT;
    ALTER TABLE pcir_jobs ADD served_as TEXT; ALTER TABLE pcir_jobs ADD reading TEXT;
    CREATE TABLE pcir_drift_slides (site TEXT NOT NULL, number BIGINT NOT NULL,
        slide_hash TEXT NOT NULL, patient_hash TEXT NOT NULL, report TEXT NOT NULL,
        PRIMARY KEY (site, number));
    CREATE TABLE pcir_secrets (name TEXT NOT NULL PRIMARY KEY, value BYTEA NOT NULL);
    CREATE TABLE pcir_feedback (id TEXT NOT NULL PRIMARY KEY, time FLOAT NOT NULL,
        revision TEXT NOT NULL, site TEXT NOT NULL, path TEXT NOT NULL, slide TEXT, patient TEXT,
        label BOOLEAN NOT NULL, is_anomaly BOOLEAN NOT NULL, sampling TEXT NOT NULL,
        promised_rate FLOAT)""",
]


def write_earlier(state, version, *rows):
    url = state.replace("://", "+psycopg://") + "?client_encoding=utf8"
    engine = sa.create_engine(url if "://" in state else f"sqlite:///{state}/{FILE}")
    versioned = "CREATE TABLE pcir_schema (version INTEGER NOT NULL);"
    versioned += f"INSERT INTO pcir_schema VALUES ({version})"
    with engine.begin() as connection:
        for statement in ";".join([versioned, *EARLIER[:version], *rows]).split(";"):
            connection.exec_driver_sql(statement)
    engine.dispose()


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
def test_an_earlier_schema_is_migrated_with_its_rows(state, version):
    site = "tromsø" if version < 3 else "\x01troms\\xf8"
    row = f"INSERT INTO pcir_drift_windows (site, monitor_key, emptied_at) VALUES ('{site}', '', 0)"
    write_earlier(state, version, row)

    def columns(metadata):
        return {
            (table.name, column.name, column.nullable, column.primary_key)
            for table in metadata.tables.values()
            for column in table.columns
        }

    with closing(Store(state)) as store:
        assert find(store, "tromsø") == ["tromsø"]
        with store.transaction() as connection:
            (found := sa.MetaData()).reflect(connection)
    assert columns(found) == columns(schema.SCHEMA.metadata)


@pytest.mark.parametrize("owner", ["keyless", "0123456789abcdef"])
def test_schema_3s_jobs_tell_its_revisions_and_whether_it_had_keys(state, owner):
    jobs = [
        "INSERT INTO pcir_jobs (id, state, model, request, created, done, lapses, revision, owner) "
        f"VALUES ('{number}', 'done', '', '', {number}, 0, 0, '{revision}', '{owner}')"
        for number, revision in enumerate("bab")
    ]
    write_earlier(state, 3, *jobs)
    refusal = nullcontext() if owner == "keyless" else pytest.raises(StateStoreError, match="keyed")
    with closing(Store(state)) as store, refusal:
        find(store, "a")
    with closing(Store(state, has_keys=True)) as store, store.transaction() as connection:
        newest_first = sa.select(REVISIONS.c.revision).order_by(REVISIONS.c.rank)
        assert connection.scalars(newest_first).all() == ["a", "b"]


def test_a_newer_schema_is_refused(tmp_path):
    write_earlier(str(tmp_path), schema.VERSION + 1)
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
