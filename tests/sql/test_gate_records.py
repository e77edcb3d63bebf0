"""The gate gets the record of a template's build, also where no result is saved."""

import pytest

from seamkit.config.project import Project
from seamkit.runtime.run import Run
from seamkit.sql.template import GateWatch

pytestmark = pytest.mark.slow


def record_of(root, monkeypatch, **service):
    monkeypatch.setattr(GateWatch, "current", GateWatch(root, list))
    table = {"provider": "native", "template_cache": False, "services": {"ledger": service}}
    with Run(Project.from_table(root, table)) as run:
        run.lease("ledger")
    return GateWatch.current.records["ledger"]


@pytest.mark.parametrize("migrations", [[], [{"sql": "create table orders (id int)"}]])
def test_a_program_after_a_seed_that_reads_the_clock_keeps_its_lines(tmp_path, monkeypatch, migrations):
    (tmp_path / "rows.py").write_text("def add(url):\n    return url\n")
    seed = [{"sql": "select now()"}, {"call": "rows:add"}]

    record = record_of(tmp_path, monkeypatch, type="postgres", migrations=migrations, seed=seed)

    assert [2, -1] in record.arcs["rows.py"]


def test_a_dedicated_mysql_with_no_cache_tells_its_tables(tmp_path, monkeypatch):
    (tmp_path / "1.sql").write_text("create table orders (id int)")

    record = record_of(tmp_path, monkeypatch, type="mysql", server="dedicated", migrations="1.sql")

    assert record.tables["1.sql"] == ["orders"]
