import multiprocessing

import pytest

from torchrec_ext.data.database import connect


def count_rows():
    with connect() as connection:
        assert connection.sql("SELECT count(*) FROM range(1000000)").fetchall() == [(10**6,)]


def test_connections_have_their_own_streams_and_work_in_utc():
    with connect() as first, connect() as second:
        stream = first.sql("FROM range(5000)").to_arrow_reader(1000)
        row_count = len(stream.read_next_batch())
        assert second.sql("SELECT current_setting('TimeZone')").fetchall() == [("UTC",)]
        assert row_count + len(stream.read_all()) == 5000


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_and_its_parent_can_query():
    count_rows()
    child = multiprocessing.get_context("fork").Process(target=count_rows, daemon=True)
    child.start()
    child.join(timeout=60)
    assert child.exitcode == 0
    count_rows()
