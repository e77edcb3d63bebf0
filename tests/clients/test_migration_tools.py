"""Each real tool and seamkit's reading of its folder give the same definitions and rows."""

import os
import re
import sys
from contextlib import closing

import pytest

from seamkit.services.postgres.admin import Address
from seamkit.services.postgres.reset.definitions import run_on_server
from support.leases import open_lease

pytestmark = pytest.mark.slow

LOG = "create table steps (id serial, name varchar(200));"
HISTORY = "schema_migrations|goose_db_version|flyway_schema_history|yoyo"
FUNCTION = {
    "postgres": "create function twice(n int) returns int language plpgsql as $$\n"
    "begin\n  return 2 * n;\nend $$;",
    "mysql": "create function twice(n int) returns int deterministic\nbegin\n  return 2 * n;\nend;",
}
#: On Postgres this fails inside a transaction.
INDEX = {
    "postgres": "create index concurrently by_name on steps (name);",
    "mysql": "create index by_name on steps (name);",
}
VARIABLES = {"REGION": "north", "EMPTY": ""}
EXPANSIONS = (
    *("$REGION ${REGION} ${UNSET}", "${UNSET:-a} ${EMPTY:-b} ${EMPTY-c} ${UNSET-d} ${REGION:-e}"),
    *("${UNSET:+a} ${EMPTY:+b} ${EMPTY+c} ${REGION:+d}", "${REGION:?} ${EMPTY?} ${UNSET:-${EMPTY:-$REGION}}"),
    *("${#REGION} ${REGION:1} ${REGION:1:2} ${REGION: -2} ${REGION:1:-1} ${REGION: -9} ${REGION::2}",),
    *(r"$$REGION \$REGION $${REGION} $1 $ {} ${UNSET:-{a: 1\}} ${UNSET:-two words}",),
)


def step(name):
    return f"insert into steps (name) values ('{name}');"


def dbmate(kind):
    def file(up, options=""):
        return f"-- migrate:up{options}\n{up}\n\n-- migrate:down\ndrop table steps;\n"

    return {
        "001_log.sql": file(LOG),
        "002_function.sql": file(FUNCTION[kind]),
        "003_index.sql": file(INDEX[kind], " transaction:false"),
        "10_ten.sql": file(step("ten; or so")),
        "9_nine.sql": file(step("nine")).replace("\n", "\r\n"),
        "later/11_no.sql": file(step("in a subfolder")),
    }


def goose(kind):
    def file(up):
        return f"-- +goose Up\n{up}\n\n-- +goose Down\ndrop table steps;\n"

    filled = "\n".join(map(step, EXPANSIONS))
    return {
        "1_log.sql": file(LOG),
        "2_function.sql": file(f"-- +goose StatementBegin\n{FUNCTION[kind]}\n-- +goose StatementEnd"),
        "3_index.sql": "-- +goose NO TRANSACTION\n" + file(INDEX[kind]),
        "9_variables.sql": file(
            f"{step('${REGION}')}\n-- +goose ENVSUB ON\n{filled}\n-- +goose envsub off\n{step('${UNSET:?}')}"
        ),
        "00010_ten.sql": file(step("ten")).replace("\n", "\r\n"),
        "later/11_no.sql": file(step("in a subfolder")),
    }


def migrate(kind):
    return {
        "1_log.up.sql": LOG,
        "1_log.down.sql": "drop table steps;",
        "2_function.up.sql": FUNCTION[kind],
        "3_index.up.sql": INDEX[kind],
        "9_own_transaction.up.sql": f"begin;\n{step('nine')}\ncommit;",
        "10_no_semicolon.up.sql": step("ten")[:-1],
        "later/11_no.up.sql": step("in a subfolder"),
    }


def yoyo(kind):
    return {
        "0001.log.sql": LOG,
        "0001.log.rollback.sql": "drop table steps;",
        "0002.late.sql": f"-- Waits.\n--depends : 9.nine\n{step('late')}",
        "0003.index.sql": f"-- depends: 0001.log\n-- transactional: false\n{INDEX[kind]}",
        "0004.function.sql": FUNCTION[kind],
        "10.ten.sql": f"{step('ten')}\n-- depends: 9.nine\n{step('that was only a comment')}",
        "9.nine.sql": step("nine"),
        "post-apply.sql": step("hook"),
        "z.sql": step("z"),
    }


def flyway(kind):
    function = FUNCTION[kind] if kind == "postgres" else f"delimiter //\n{FUNCTION[kind][:-1]}//\ndelimiter ;"
    return {
        "beforeMigrate.sql": LOG,
        "V1__replaced.sql": step("before the baseline"),
        "B1__baseline.sql": step("baseline"),
        "a/V1_1__function.sql": function,
        "V1.2__index.sql": INDEX[kind],
        "V1.2__index.sql.conf": "executeInTransaction=false",
        "b/V1.10__placeholders.sql": step("${region} ${flyway:filename} ${flyway:table}"),
        "V9__nine.sql": step("nine"),
        "U9__nine.sql": step("undo"),
        "V10__ten.sql": step("ten"),
        "R__b_view.sql": f"create view names as select name from steps;\n{step('b')}",
        "z/R__a.sql": step("a"),
        "afterEachMigrate.sql": step("each"),
        "afterMigrate__b.sql": step("after b"),
        "afterMigrate__a.sql": step("after a"),
    }


def command(tool, kind, lease, folder):
    url = lease.url
    dsn = f"{lease.user}:{lease.password}@tcp({lease.host}:{lease.port})/{lease.database}"
    go_url = url if kind == "postgres" else f"mysql://{dsn}"
    return {
        dbmate: ["dbmate", "--url", url, "--migrations-dir", folder, "--no-dump-schema", "migrate"],
        goose: ["goose", "-dir", folder, kind, url if kind == "postgres" else f"{dsn}?parseTime=true", "up"],
        migrate: ["migrate", "-path", folder, "-database", go_url, "up"],
        yoyo: [
            sys.executable,
            "-m",
            "yoyo",
            "apply",
            "--batch",
            "--no-config-file",
            "--database",
            url,
            folder,
        ],
        flyway: ["flyway-migrate", url, folder],
    }[tool]


def contents(kind, lease):
    """The definitions and the rows, without the tool's history."""
    if kind == "postgres":
        options = ("--schema-only", "--schema=public", "--no-owner", f"--exclude-table=*({HISTORY})*")
        dump = run_on_server(Address.of(lease.server).at(lease.database), "pg_dump", *options)
        definitions = re.sub(r"(?m)^(\\|--).*", "", dump).split()
    else:
        objects = [("table", name) for (name,) in lease.rows("show tables") if not re.search(HISTORY, name)]
        objects += [("function", row[1]) for row in lease.rows("show function status where db = database()")]
        shown = [lease.rows(f"show create {what} {name}") for what, name in objects]
        # The server's sql_mode is left out, as Connector/J adds to it.
        texts = [text for [row] in shown for text in row if text.startswith("CREATE")]
        definitions = [
            " ".join(text.replace(lease.database, "").replace(lease.user, "").split()) for text in texts
        ]
    return definitions, lease.rows("select name from steps order by id")


@pytest.mark.parametrize("kind", ["postgres", "mysql"])
@pytest.mark.parametrize("tool", [dbmate, goose, migrate, yoyo, flyway])
def test_the_tool_and_seamkit_agree(servers, tmp_path, monkeypatch, run_program, tool, kind):
    folder = tmp_path / "migrations"
    for name, text in tool(kind).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    with closing(open_lease(servers(kind), tmp_path, kind)) as lease:
        env = {
            "PGSSLMODE": "disable",
            "FLYWAY_PLACEHOLDERS_REGION": "south",
            # Flyway's own lock would make CREATE INDEX CONCURRENTLY wait for ever.
            "FLYWAY_POSTGRESQL_TRANSACTIONAL_LOCK": "false",
        }
        run_program(*command(tool, kind, lease, folder), env=os.environ | env, cwd=tmp_path, timeout=120)
        real = contents(kind, lease)
    own = {"path": "migrations", "placeholders": {"region": "south"} if tool is flyway else {}}
    with closing(open_lease(servers(kind), tmp_path, kind, migrations=own, template_cache=False)) as lease:
        assert contents(kind, lease) == real
    assert "twice" in str(real[0])
    assert ("ten" in str(real[1]), "subfolder" in str(real[1])) == (True, False)
