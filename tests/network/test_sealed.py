"""Inside a seal, each worker's faults hit its own `local_port` and no other."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the seal needs Linux")

TESTS = """
    import psycopg, pytest

    @pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "/tmp"])
    def test_it(db, host):
        def connect():
            return psycopg.connect(db.url, host=host, port=5432, autocommit=True)

        with connect() as connection:
            connection.execute("create table t (n int)")
            with db.network.down():
                with pytest.raises(psycopg.OperationalError):
                    connection.execute("select 1")
                with pytest.raises(psycopg.OperationalError, match="refused"):
                    connect()
                assert db.committed("select n from t") == []
        with db.network.lose_reply(), connect() as connection, pytest.raises(psycopg.OperationalError):
            connection.execute("insert into t values (1)")
        assert db.committed("select n from t") == [(1,)]
"""


@pytest.mark.slow
def test_faults_at_a_local_port_and_its_socket_file(project):
    project.configure("""
        [tool.seamkit]
        egress = "sealed"

        [tool.seamkit.services.db]
        type = "postgres"
        local_port = 5432
        faults = true
    """)
    project.write("test_it.py", TESTS)
    project.pytest("-n", "2", "--dist", "each").assert_outcomes(passed=6)
