import pytest

from seamkit import ConfigError
from seamkit.config.project import Project
from seamkit.runtime.run import Run
from seamkit.services.surrealdb.admin import Root
from support.leases import service

NAMES = "SELECT VALUE name FROM person ORDER BY name"


def test_checkpoints_are_a_stack(project, leases):
    project.write("seed.surql", "CREATE person SET name = 'a seed'")
    lease = leases(seed="seed.surql")
    for name in ("b session", "c module"):
        lease.query("CREATE person SET name = $name", {"name": name})
        assert lease.checkpoint()
    for left in (["a seed", "b session", "c module"], ["a seed", "b session"], ["a seed"]):
        lease.query("DELETE person; CREATE person SET name = 'test'")
        lease.reset()
        assert lease.query(NAMES) == left
        lease.drop_checkpoint()


@pytest.mark.usefixtures("server")
def test_a_dedicated_server_has_real_names_and_a_reset_covers_all_of_it(tmp_path):
    login = {"namespace": "shop", "database": "shop-test", "user": "app", "password": "app"}
    table = {"provider": "native", "services": {"surrealdb": {"server": "dedicated", **login}}}
    with Run(Project.from_table(tmp_path, table)) as run:
        lease = run.lease("surrealdb")
        assert {name: getattr(lease, name) for name in login} == login

        def outline():
            [info] = Root(lease.server).query("INFO FOR ROOT")
            return set(info["namespaces"]), set(info["users"])

        new = outline()
        Root(lease.server).query("DEFINE NAMESPACE other; DEFINE USER ops ON ROOT PASSWORD 'ops' ROLES OWNER")
        lease.reset()
        assert outline() == new

        lease.query("CREATE person SET name = 'committed'")
        lease.restart()
        assert lease.query(NAMES) == ["committed"]
        lease.reset()
        assert lease.query("(INFO FOR DB).tables") == {}


def test_the_login_reaches_the_container_and_the_variables(tmp_path):
    open_server = service(tmp_path, "surrealdb", server="dedicated", user="app", password="")
    assert open_server.compose_profile().overrides["environment"] == {
        "SURREAL_USER": "app",
        "SURREAL_PASS": "${SEAMKIT_SURREALDB_SECRET}",
        "SURREAL_UNAUTHENTICATED": "true",
    }
    assert open_server.variables("h", 1, "made-up") == {
        "URL": "http://h:1",
        "USER": "app",
        "PASSWORD": "made-up",
    }


@pytest.mark.parametrize("table", [{"namespace": "shop"}, {"server": "dedicated", "database": "a`; REMOVE"}])
def test_names_are_checked(tmp_path, table):
    with pytest.raises(ConfigError, match=r"namespace is for a server of the worker's own|database"):
        service(tmp_path, "surrealdb", **table)
