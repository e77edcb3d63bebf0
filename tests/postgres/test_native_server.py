import os
import re
from pathlib import Path

import psutil
import psycopg
import pytest
import yaml

from seamkit.config.project import Project
from seamkit.runtime.run import Run
from seamkit.services.postgres.server.native import SETTINGS
from support.postgres import program


def test_the_server_is_the_version_asked_for_in_utf8_on_loopback_only(server, admin):
    assert server.version.startswith(os.environ.get("SEAMKIT_TEST_POSTGRES_VERSION", "17") + ".")
    assert admin.execute("show server_encoding").fetchone() == ("UTF8",)
    sockets = psutil.Process(server.pid).net_connections("all")
    assert [each.laddr[0] for each in sockets if each.status == psutil.CONN_LISTEN] == ["127.0.0.1"]


def test_binaries_from_path_get_a_password_of_their_own_and_leave_no_shared_memory(
    tmp_path, server, monkeypatch
):
    monkeypatch.setenv("PATH", f"{program(server, 'postgres').parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PGSSLMODE", "require")
    table = {"provider": "native", "binaries": "path", "services": {"postgres": {}}}
    with Run(Project.from_table(tmp_path, table)) as run:
        db = run.lease("postgres")
        data = Path(db.rows("show data_directory")[0][0])
        segment = (data / "postmaster.pid").read_text().splitlines()[6].split()[1]
        for wrong in [(data / "first-password").read_text(), re.findall(r":(\w+)@", server.url)[0]]:
            with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
                db.connect(password=wrong)
    segments = Path("/proc/sysvipc/shm")
    if segments.exists():
        assert segment not in [line.split()[1] for line in segments.read_text().splitlines()]
    assert not data.exists()


def test_compose_gives_the_server_the_same_settings(pytestconfig):
    model = yaml.safe_load((pytestconfig.rootpath / "compose/postgres.yaml").read_text())
    assert model["services"]["postgres"]["command"] == [
        f"--{name}={value}" for name, value in SETTINGS.items()
    ]


@pytest.mark.slow
def test_a_users_suite_gets_markers_blame_evidence_and_a_kept_database(project):
    project.configure('[tool.seamkit.services.postgres]\nmigrations = "schema.sql"')
    project.write("schema.sql", "create table notes (id serial)")
    project.write(
        "test_it.py",
        """
        import pytest

        @pytest.mark.seamkit(isolation="rollback")
        def test_escapes(postgres):
            postgres.execute("insert into notes default values; commit")

        def test_fails(postgres):
            assert postgres.rows("insert into notes default values returning id") == []

        def test_leaves_a_transaction(postgres):
            assert postgres.connect().execute("select nextval('notes_id_seq')").fetchone() == (1,)
        """,
    )
    result = project.pytest("--seamkit-keep")
    assert project.cli("down").outlines == ["stopped postgres"]
    result.assert_outcomes(passed=2, failed=1, errors=1, warnings=1)
    result.stdout.fnmatch_lines(
        [
            "ERR_POSTGRES_COMMIT_ESCAPED: test_it.py::test_escapes *",
            "*postgres: SQL trace*",
            "*] insert into notes default values returning id",
            "psql postgresql://*__kept*",
            "*ERR_POSTGRES_LEFT_OPEN: test_it.py::test_leaves_a_transaction *",
        ]
    )
