"""A suite that exists moves over with `seamkit init`."""

import tomllib

import pytest

WORKFLOW = """
    jobs:
      test:
        services:
          db: { image: "mongo:7", ports: ["27017:27017"] }
        steps: [{ run: pytest }]
"""
SUITE = """
    import pytest
    from pymongo import MongoClient

    client = MongoClient("mongodb://localhost:27017/?replicaSet=rs0")

    @pytest.mark.parametrize("word", ["a", "b"])
    def test_words(word):
        with client.start_session() as session, session.start_transaction():
            client.shop.words.insert_one({"_id": word}, session=session)
        assert client.shop.words.count_documents({}) == 1
"""
SEED = """
    from pymongo import MongoClient

    def fill(url):
        MongoClient(url).get_database().seeded.insert_one({"_id": 1})
"""


def proposed(project):
    project.configure('[project]\nname = "shop"\nversion = "1"\ndependencies = ["pymongo"]\n')
    assert project.cli("init").ret == 0
    return tomllib.loads((project.root / "pyproject.toml").read_text())["tool"]["seamkit"]["services"][
        "mongodb"
    ]


@pytest.mark.parametrize("provider", ["native", pytest.param("compose", marks=pytest.mark.docker)])
@pytest.mark.slow
def test_a_suite_with_its_address_written_in_passes_unchanged(project, provider, request):
    if provider == "compose":
        request.getfixturevalue("docker")
    project.write(".github/workflows/ci.yml", WORKFLOW)
    project.write("tests/test_words.py", SUITE)
    table = proposed(project)
    assert (
        table.items()
        >= {"server": "dedicated", "local_port": 27017, "password": "", "replica_set": "rs0"}.items()
    )
    project.pytest(env={"SEAMKIT_PROVIDER": provider}).assert_outcomes(passed=2)


def test_init_exports_the_whole_url_and_keeps_the_databases_name(project):
    project.write("app.py", 'import os\nURL = os.environ.get("STORE", "mongodb://localhost:27017/shop")')
    project.write("tests/test_app.py", "def test_it(): ...")
    table = proposed(project)
    assert (table["export"], table["database"]) == ({"STORE": "{url}"}, "shop")


def test_init_gives_a_fixed_port_to_a_suite_that_builds_its_address(project):
    project.write("app.py", 'import os\nHOST, PORT = os.getenv("MONGO_HOST"), os.getenv("MONGO_PORT")')
    project.write("tests/test_app.py", "def test_it(): ...")
    table = proposed(project)
    assert (table["export"], table["local_port"]) == ({"MONGO_HOST": "{host}", "MONGO_PORT": "{port}"}, 27017)


def test_a_function_seeds_the_database(project, servers):
    project.configure('[tool.seamkit.services.mongodb]\nseed = { call = "filling:fill" }')
    project.write("filling.py", SEED)
    project.write(
        "test_it.py", "def test_it(mongodb):\n    assert mongodb.documents('seeded') == [{'_id': 1}]"
    )
    project.pytest(env={"SEAMKIT_MONGODB_URL": servers("mongodb").url}).assert_outcomes(passed=1)
