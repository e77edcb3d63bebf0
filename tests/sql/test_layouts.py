"""Each tool's folder gives the statements that the tool itself would run, or an error that names a file."""

import json
import re

import pytest

from seamkit.sql.layouts import read_scripts
from seamkit.sql.steps import ScriptError


@pytest.fixture
def read(tmp_path):
    def scripts(files, folder="m", **options):
        for name, text in files.items():
            file = tmp_path / folder / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(text.encode())
        return read_scripts(tmp_path / folder, tmp_path, **options)

    return scripts


def ran(scripts):
    """The marks such as `run(1)` that are left in the scripts."""
    return " ".join(re.findall(r"run\((\w+)\)", "\n".join(script.text for script in scripts)))


def numbered(*names, no=(), text="run({});"):
    """Files that must run in this order, and others that must not."""
    return {name: text.format(i) for i, name in enumerate(names, 1)} | dict.fromkeys(no, text.format("no"))


SECTIONS = {
    "dbmate": "-- migrate:up transaction:false\nrun(1);\n-- migrate:down\nrun(no);",
    "goose": "-- +goose Up\n-- +goose StatementBegin\nrun(1)\n-- +goose StatementEnd\n"
    "-- +goose Down\nrun(no);",
    "sql-migrate": "-- +migrate Down\nrun(no);\n-- +migrate Up notransaction\nrun(1);",
    "node-pg-migrate": "-- Up Migration\nrun(1);\n  ---- down migration: it's gone\nrun(no);",
    "node-pg-migrate, down first": "-- Down Migration\nrun(no);\n-- Up Migration\nrun(1);",
    "tern": "run(1);\n---- create above / drop below ----\nrun(no);",
    "MyBatis": "-- // a table\nrun(1);\n--//@UNDO\nrun(no);",
    "Play": "# a user's table\n# --- !Ups\nrun(1);\n# --- !Downs\nrun(no);",
    "Atlas": "-- atlas:txtar\n-- checks.sql --\nrun(no);\n-- migration.sql --\nrun(1);\n"
    "-- down.sql --\nrun(no);",
    "headings": "-- ===== UP =====\nrun(1);\n-- ===== DOWN =====\nrun(no);",
    "headings with a remark": "-- UP\nrun(1);\n-- DOWN (rollback)\nrun(no);",
    "block comments": "/* up */\nrun(1);\n/* down */\nrun(no);",
    "numbered headings": "-- 1 up\nrun(1);\n-- 1 down\nrun(no);",
    "a rollback in comments": "run(1);\n-- Rollback:\n-- drop table t;",
    "prose": "-- Revert\nselect 1;\n-- Scale down\n-- down the line\nrun(1);",
    "inside a function": "do $$ begin\n-- up\nselect 1;\n-- rollback\nrun(1); end $$;",
}


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
@pytest.mark.parametrize("text", SECTIONS.values(), ids=SECTIONS)
def test_only_the_way_up_runs_and_keeps_its_line(read, text, saved):
    [script] = read({"1_a.sql": saved(text)})
    assert ran([script]) == "1"
    assert script.text.count("\n", 0, script.text.index("run(1)")) == text.count(
        "\n", 0, text.index("run(1)")
    )


LIQUIBASE = '<databaseChangeLog xmlns="http://www.liquibase.org/xml/ns/dbchangelog">{}</databaseChangeLog>'
FOLDERS = {
    "Flyway": numbered(
        *("beforeMigrate__a.sql", "beforeMigrate__b.sql", "old/B2__base.sql", "b/V2_1__x.sql", "a/V3.sql"),
        *("V10__y.sql", "afterVersioned.sql", "z/R__a_view.sql", "R__b.sql", "afterMigrate.sql"),
        no=("V1__a.sql", "V2.0__b.sql", "B1__a.sql", "U3__x.sql", "afterMigrateError.sql", "beforeClean.sql"),
    ),
    "Flyway below other files": numbered("0_roles.sql", "f/b/V1__a.sql", "f/a/V2__b.sql", "seed.sql"),
    "Sqitch": numbered(
        "deploy/z@v1.sql",
        "deploy/a/b.sql",
        "deploy/z.sql",
        no=("revert/z.sql", "verify/z.sql", "deploy/x.sql"),
    )
    | {"sqitch.plan": "%project=p\n\nz 2024 a <a@b> # c\n@v1 2024\n# note\n+a/b [z] 2024\nz [z@v1] 2024\n"},
    "Drizzle": numbered("0001_b.sql", "0001_a.sql")
    | {
        "meta/_journal.json": json.dumps({"entries": [{"tag": "0001_b"}, {"tag": "0001_a"}]}),
        "schema.ts": "",
    },
    "Prisma": numbered(
        "0_init/migration.sql",
        "10_a/migration.sql",
        "9_b/migration.sql",
        no=("9_b/check.sql", "9_b/down.sql"),
    )
    | {"migration_lock.toml": ""},
    "Supabase": numbered(
        *(
            "supabase/migrations/20240105093000_a.sql",
            "supabase/migrations/20240301_b.sql",
            "supabase/seed.sql",
        ),
        no=("supabase/tests/a.sql", "supabase/functions/1/index.ts"),
    ),
    "Atlas": numbered("1.sql", "2.sql")
    | {"1.sql": "-- atlas:checkpoint\nrun(1);", "0.sql": "run(no);", "atlas.sum": ""},
    "yoyo": numbered("a.sql", "c.sql", "b.sql", "post-apply.sql", no=("a.rollback.sql", "__init__.py"))
    | {"b.sql": "-- depends: a c\nrun(3);"},
    "graphile-migrate": numbered("committed/000001.sql", "current.sql", no=("fixtures/f.sql",)),
    "MyBatis": numbered("bootstrap.sql", "1_a.sql", text="run({});\n-- //@UNDO\nrun(no);"),
    "tern": numbered("001_a.sql", "002_b.sql", no=("shared/view.sql", "_partial.sql")) | {"tern.conf": ""},
    "dbmate": numbered("10_a.sql", "9_b.sql", no=("later/11_c.sql",), text="-- migrate:up\nrun({});"),
    "goose": numbered(
        "20240301_a.sql", "20240105093000_b.sql", no=("embed.go",), text="-- +goose Up\nrun({});"
    ),
    "golang-migrate, sqlx": numbered("9_a.up.sql", "10_b.up.sql", no=("9_a.down.sql", "squashed/1_a.up.sql")),
    "Diesel": numbered(
        *("00000000000000_setup/up.sql", "20170101120000_a/up.sql", "2024-01-05-093000_b/up.sql"),
        no=("20170101120000_a/down.sql", "20170101120000_a/metadata.toml"),
    ),
    "Hasura": numbered("default/1700000000000_a/up.sql", no=("default/1700000000000_a/down.yaml",)),
    "postgrator": numbered("001.do.a.sql", "002.do.sql", no=("001.undo.a.sql", "002.undo.sql")),
    "db-migrate": numbered("sqls/2024-a-up.sql", no=("sqls/2024-a-down.sql", "2024-a.js")),
    "Liquibase in XML": numbered("z.sql", "y.sql", "all/10.sql", "all/9.sql", no=("unused.sql", "undo.sql"))
    | {
        "main.xml": LIQUIBASE.format(
            '<include file="m/z.sql"/><include file="a.xml"/><includeAll path="all/"/>'
        ),
        "a.xml": LIQUIBASE.format(
            '<changeSet id="1"><sqlFile path="y.sql"/>'
            '<rollback><sqlFile path="undo.sql"/></rollback></changeSet>'
        ),
    },
    "Liquibase in YAML": numbered("b.sql", "a.sql")
    | {"main.yaml": "databaseChangeLog:\n- include: {file: b.sql}\n- include: {file: a.sql}"},
    "Liquibase in SQL": {
        "a.sql": "--liquibase formatted sql\n--changeset a:1\nrun(1)\n--changeset a:2 ignore:true\nrun(no)"
    },
    "by hand": numbered(
        *("1_a.sql", "2_rollback_the_prices.sql", "3_b.sql", "views/a.sql"),
        no=("1_a_rollback.sql", "3_down.sql", "undo_3_b.sql", "rollback/1_a.sql", "1_a.md", "migrate.py"),
    ),
}


@pytest.mark.parametrize("files", FOLDERS.values(), ids=FOLDERS)
def test_a_folder_runs_in_its_tools_order(read, files):
    count = len(re.findall(r"run\(\d", "".join(files.values())))
    assert ran(read(files)) == " ".join(map(str, range(1, count + 1)))


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"1_a.sql": "", "0002_b.py": ""}, "0002_b.py"),
        ({"a.sql": "", "b.py": "import yoyo\nsteps = [yoyo.step('')]"}, "b.py"),
        ({"a.sql": "", "b.ts": "class B implements MigrationInterface {}"}, "b.ts"),
        ({"V1__a.sql": "", "U2__b.sql": ""}, "U2__b.sql"),
        ({"1_a.up.sql": "", "scratch.sql": ""}, "scratch.sql"),
        ({"1_a.mysql.up.sql": "", "1_a.postgres.up.sql": ""}, "1_a.postgres.up.sql"),
        ({"postgres/1.sql": "", "sqlite/1.sql": ""}, "sqlite"),
        ({"migrations/1.sql": "", "schema.sql": ""}, "schema.sql"),
        ({"create.sql": "", "drop.sql": ""}, "drop.sql"),
        ({"1_a.sql": "", "tests/a.sql": ""}, "tests"),
        ({"3_add_y.sql": "", "3_down_remove_y.sql": ""}, "3_down_remove_y.sql"),
        ({"1.sql": "select 1;\n-- DOWN: remove it\ndrop table a;"}, "1.sql:2"),
        ({"a.sql": "", "b.py": "from yoyo import step"}, "b.py"),
        ({"1_a.sql": "-- +goose Up", "2_b.go": ""}, "2_b.go"),
        ({"1_a.sql": "", "1700000000000_b.ts": ""}, "1700000000000_b.ts"),
        ({"1_a/up.sql": "", "2_b/up.yaml": ""}, "2_b/up.yaml"),
        ({"a.sql": "", "views.psql": ""}, "views.psql"),
        ({"a.sql": "", "rows.sql.gz": ""}, "rows.sql.gz"),
        ({"V1__a.sql": "", "j/V2__b.java": ""}, "j/V2__b.java"),
        ({"V1__a.sql": "", "V2_one_underscore.sql": ""}, "V2_one_underscore.sql"),
        ({"mysql/V1__a.sql": "", "postgresql/V1__a.sql": ""}, "postgresql/V1__a.sql"),
        ({"V1__a.sql": "", "V1__a.sql.conf": "shouldExecute=${env}==prod"}, "V1__a.sql.conf"),
        ({"V1__a.sql": "", "afterEachMigrateStatement.sql": ""}, "afterEachMigrateStatement.sql"),
        ({"V1__a.sql": "", "afterMigrate.sh": ""}, "afterMigrate.sh"),
        ({"20240105093000_a.sql": "", "20240301_b.sql": ""}, "20240301_b.sql"),
        ({"1_a.sql": "", "archive/1_b.sql": ""}, "archive"),
        ({"1_a.sql": "create table t ();\n-- Down\ndrop table t;"}, "1_a.sql:2"),
        ({"deploy/a.sql": "", "revert/a.sql": "", "verify/a.sql": ""}, "deploy"),
        ({"deploy/a.sql": "", "sqitch.plan": "a 2024\nb 2024"}, "sqitch.plan"),
        ({"a.sql": "", "meta/_journal.json": '{"entries": []}'}, "a.sql"),
        ({"1_a.sql": "\nselect '{{.owner}}';", "tern.conf": ""}, "1_a.sql:2"),
        ({"committed/000001.sql": "", "current.sql": "--! include f.sql"}, "current.sql"),
        ({"a.sql": "-- depends: b", "b.sql": "-- depends: a"}, "a.sql"),
        ({"a/1700000000000_x/up.sql": "", "b/1700000000000_x/up.sql": ""}, "b"),
        ({"log.xml": LIQUIBASE.format("<changeSet><createTable/></changeSet>")}, "log.xml"),
        ({"log.xml": LIQUIBASE.format('<include file="a.sql" context="prod"/>'), "a.sql": ""}, "log.xml"),
        ({"log.yml": "databaseChangeLog: ["}, "log.yml"),
        ({"a.sql": "--liquibase formatted sql\n--ignoreLines:1\n"}, "a.sql:2"),
    ],
)
def test_what_cannot_be_run_rightly_is_named_with_the_step_to_use(read, files, named):
    with pytest.raises(ScriptError) as raised:
        read(files)
    assert raised.value.where == f"m/{named}"
    assert "{ command = " in raised.value.remedy


def test_flyway_needs_a_value_for_each_placeholder(read):
    files = {"V1__a.sql": "\nselect '${Currency}', '${flyway:filename}', $${\"a\": 1}$$"}
    [script] = read(files, placeholders={"currency": r"E\1"})
    assert script.text == "\nselect 'E\\1', 'V1__a.sql', $${\"a\": 1}$$"
    with pytest.raises(ScriptError, match=r"V1__a\.sql:2.*\$\{Currency\} has no value"):
        read(files)
    assert "${Currency}" in read({"flyway.conf": "flyway.placeholderReplacement=false"})[0].text


def test_other_folders_keep_what_looks_like_a_placeholder(read):
    assert read({"1.sql": "select 'Dear ${name}'"})[0].text == "select 'Dear ${name}'"


def test_surrealdb_migrations_go_from_schemas_to_events_to_migrations(read):
    files = numbered(
        *("schemas/a.surql", "events/a.surql", "migrations/20240101_a.surql"),
        no=("migrations/down/20240101_a.surql", "migrations/definitions/20240101_a.json"),
    )
    assert ran(read(files, suffix=".surql")) == "1 2 3"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("log.xml", "<databaseChangeLog>" + "<a>" * 5000 + "</a>" * 5000 + "</databaseChangeLog>"),
        ("log.json", '{"databaseChangeLog": ' + "[" * 5000 + "]" * 5000 + "}"),
        ("log.yaml", "databaseChangeLog: &log\n- changeSet: {changes: *log}"),
        ("log.yaml", "databaseChangeLog: [\n}"),
        ("meta/_journal.json", "[" * 100_000),
    ],
    ids=["xml", "json", "a yaml alias", "broken yaml", "drizzle"],
)
def test_a_changelog_that_is_nested_without_end_is_refused_in_one_line(read, name, text):
    with pytest.raises(ScriptError) as refusal:
        read({name: text})
    assert refusal.value.where == f"m/{name}"
    assert "\n" not in refusal.value.message


def test_goose_fills_in_variables_only_where_it_is_asked_to(read, monkeypatch):
    monkeypatch.setenv("REGION", "north")
    monkeypatch.setenv("OWNER", "the environment's")
    line = "'${REGION:-x} $REGION ${DEPOT_ZONE:-${REGION:1:2}} [${DEPOT_ZONE}] $OWNER $$1'"
    text = f"-- +goose Up\n{line}\n-- +goose ENVSUB ON\n{line}\n-- +goose ENVSUB OFF\n{line}"
    [script] = read({"1_a.sql": text}, placeholders={"owner": "ann"})
    assert script.text.split("\n")[1::2] == [line, "'north north or [] ann $1'", line]


@pytest.mark.parametrize("variable", ["${DEPOT_ZONE:?name one}", "${DEPOT_ZONE%x}", "${DEPOT_ZONE", "${}"])
def test_a_variable_that_goose_would_refuse_is_named(read, variable):
    with pytest.raises(ScriptError, match=r"1_a\.sql:3.*(DEPOT_ZONE|\$\{\})"):
        read({"1_a.sql": f"-- +goose Up\n-- +goose ENVSUB ON\nselect {variable}"})


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        ({"1.sql": "-- migrate:up\na;", "2.sql": "-- migrate:up transaction:false\na;"}, [True, False]),
        ({"1.sql": "-- migrate:up\na;\n-- migrate:down transaction:false"}, [True]),
        ({"1_a.sql": "-- +goose Up", "2_b.sql": "-- +goose NO TRANSACTION\n-- +goose Up"}, [True, False]),
        ({"1.sql": "-- +migrate Up", "2.sql": "-- +migrate Up notransaction"}, [True, False]),
        ({"a.sql": "", "b.sql": "-- depends: a\n-- transactional: false"}, [True, False]),
        ({"atlas.sum": "", "1.sql": "", "2.sql": "-- atlas:txmode none"}, [True, False]),
        ({"tern.conf": "", "1_a.sql": "", "2_b.sql": "---- tern: disable-tx ----"}, [True, False]),
        (
            {"1_a.up.sql": "a; b", "2_b.up.sql": "a ';'; -- b", "3_c.up.sql": "-- no-transaction"},
            [True, None, False],
        ),
        ({"V1__a.sql": "", "V2__b.sql": "", "V2__b.sql.conf": "executeInTransaction=false"}, [None, False]),
        (
            {"1_a/up.sql": "", "2_b/up.sql": "", "2_b/metadata.toml": "run_in_transaction = false"},
            [True, False],
        ),
        ({"a.sql": "--liquibase formatted sql\n--changeset a:1 runInTransaction:false\n"}, [True, False]),
        ({"deploy/a.sql": "", "sqitch.plan": "a 2024"}, [False]),
        ({"1.sql": "a; b;"}, [None]),
    ],
)
def test_each_script_says_whether_its_tool_begins_a_transaction(read, files, wanted):
    assert [script.in_transaction for script in read(files)] == wanted


def test_yoyos_settings_make_a_folder_run_in_the_order_of_text(read, tmp_path):
    (tmp_path / "yoyo.ini").write_text("[DEFAULT]\nsources = %(here)s/m\n")
    assert ran(read(numbered("10_a.sql", "9_b.sql"))) == "1 2"
    assert ran(read(numbered("9_b.sql", "10_a.sql"), folder="seeds")) == "1 2"
