"""What a library makes once for each process works after a reset, or the failing test is told why not."""

from contextlib import closing

import pytest

from support.leases import open_lease


@pytest.fixture
def mongodb(servers, tmp_path):
    import mongoengine

    with closing(open_lease(servers("mongodb"), tmp_path, "mongodb")) as lease:
        mongoengine.connect(host=lease.url, uuidRepresentation="standard")
        yield lease
        mongoengine.disconnect()


def test_mongoengine_makes_its_indexes_and_capped_collections_again(mongodb):
    from mongoengine import Document, NotUniqueError, StringField

    class Person(Document):
        meta = {"allow_inheritance": True}  # noqa: RUF012

    class Customer(Person):
        email = StringField(unique=True)

    class Event(Document):
        meta = {"max_documents": 1}  # noqa: RUF012

    def use():
        Customer(email="ann").save()
        with pytest.raises(NotUniqueError):
            Customer(email="ann").save()
        Event().save()
        Event().save()
        assert Event.objects.count() == 1

    for _ in range(2):
        use()
        mongodb.reset()
        assert mongodb.client.get_database().list_collection_names() == []

    Customer.objects.count()
    Customer._get_collection().drop_index("email_1")  # A wide fixture's choice stands while that lasts.
    mongodb.checkpoint()
    mongodb.reset()
    assert Customer(email="bo").save() != Customer(email="bo").save()
    mongodb.drop_checkpoint()
    mongodb.reset()
    use()


@pytest.fixture
def redis(servers, tmp_path):
    with closing(open_lease(servers("redis"), tmp_path, "redis")) as lease:
        yield lease


def topic_queue(name):
    from kombu import Exchange, Queue

    return Queue(name, Exchange("jobs", type="topic"), routing_key="job.#")


def publish(connection, *declare):
    connection.Producer().publish({}, exchange="jobs", routing_key="job.invoice", declare=declare)


@pytest.mark.parametrize("prefix", ["", "shop:"])
def test_kombu_binds_again_and_only_what_it_uses(redis, prefix):
    from kombu import Connection

    with Connection(redis.url, transport_options={"global_keyprefix": prefix}) as connection:
        simple = connection.SimpleQueue("simple")
        topic_queue("spy")(connection).declare()
        redis.reset()
        for _ in range(3):
            assert redis.client.keys() == []
            publish(connection, topic_queue("jobs"))
            simple.put({})
            assert [redis.client.llen(prefix + name) for name in ("jobs", "simple", "spy")] == [1, 1, 0]
            redis.reset()


def test_kombu_keeps_a_wide_fixtures_bindings_until_that_ends(redis):
    from kombu import Connection

    with Connection(redis.url) as connection:
        publish(connection, topic_queue("jobs"))
        redis.checkpoint()
        redis.reset()
        publish(connection)
        assert redis.client.llen("jobs") == 2
        redis.drop_checkpoint()
        redis.reset()
        assert redis.client.keys() == []
        publish(connection, topic_queue("jobs"))
        assert redis.client.llen("jobs") == 1


SENDER = """
    import os
    from http.server import BaseHTTPRequestHandler, HTTPServer
    from celery import Celery
    from kombu import Exchange, Queue

    app = Celery("shop", broker=os.environ["BROKER_URL"])
    app.conf.task_queues = [Queue("jobs", Exchange("jobs", type="topic"), routing_key="job.#")]

    def send():
        app.send_task("invoice", queue="jobs", routing_key="job.invoice")

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            send()
            self.send_response(204)
            self.end_headers()

    if __name__ == "__main__":
        HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
"""


@pytest.mark.slow
def test_celery_sends_from_a_lasting_process_and_a_tests_own_binding_goes(project):
    project.configure("""
        [tool.seamkit]
        start = "eager"
        [tool.seamkit.services.redis]
        export = { BROKER_URL = "{url}" }
        [tool.seamkit.services.shop]
        type = "process"
        command = "{python} shop.py"
        env = { PORT = "{port}" }
        ready = { tcp = true }
        depends_on = ["redis"]
        restart = false
    """)
    project.write("shop.py", SENDER)
    project.write(
        "test_shop.py",
        """
        from urllib.request import urlopen
        import pytest
        from kombu import Connection, Exchange, Queue

        @pytest.mark.parametrize("spies", [0, 1, 0, 0])
        def test_a_task_is_queued(redis, shop, spies):
            if spies:
                with Connection(redis.url) as connection:
                    Queue("spy", Exchange("jobs", type="topic"), routing_key="#")(connection).declare()
            urlopen(shop.url, b"").close()
            assert (redis.client.llen("jobs"), redis.client.llen("spy")) == (1, spies)
        """,
    )
    project.pytest().assert_outcomes(passed=4)


MISSING = """
    from functools import cache
    import pytest
    from celery import Celery

    twice = pytest.mark.parametrize("attempt", ["first", "told"])

    @cache
    def once(action, *arguments, **options):
        action(*arguments, **options)

    @cache
    def backend(url):
        url = url.replace("postgresql:", "postgresql+psycopg:").replace("mysql:", "mysql+pymysql:")
        return Celery(backend=f"db+{url}").backend

    @pytest.fixture(params=["postgres", "clones", "mysql"])
    def db(request, postgres, clones, mysql):
        return request.getfixturevalue(request.param)

    @twice
    def test_celery(db, attempt):
        backend(db.url).store_result("a", 1, "SUCCESS")

    @twice
    def test_column(db, attempt):
        once(db.execute, "alter table items add column colour int")
        db.execute("insert into items (colour) values (1)")

    @twice
    def test_function(postgres, attempt):
        once(postgres.execute, "create extension hstore")
        postgres.execute("select hstore_to_json(null)")

    @twice
    def test_error_is_swallowed(postgres, attempt):
        once(postgres.execute, "create schema audit create table entries ()")
        try:
            rows = postgres.rows("select from audit.entries")
        except Exception:
            rows = None
        assert rows == []

    @twice
    def test_group(redis, attempt):
        once(redis.client.xgroup_create, "shop:orders", "billing", mkstream=True)
        redis.client.xreadgroup("billing", "one", {"shop:orders": ">"})

    @twice
    def test_index(mongodb, attempt):
        people = mongodb.client.get_database().people
        once(type(people).create_index, people, "email", unique=True)
        people.insert_one({"email": "ann"})
        with pytest.raises(Exception, match="duplicate key"):
            people.insert_one({"email": "ann"})

    def test_never_there(db):
        db.execute("select * from nowhere")

    def test_wrong_for_another_reason(postgres):
        assert "celery_taskmeta" == "colour"
"""
REPORTER = """
    def pytest_runtest_logreport(report):
        for title, text in report.sections if report.when == "call" else ():
            if "removed by an earlier reset" in title:
                print(f"\\nTOLD {report.nodeid} {text}")
                break
"""


@pytest.mark.slow
def test_a_test_that_misses_what_a_reset_removed_is_told(project):
    items = 'migrations = { sql = "create table items (id int)" }'
    project.configure(f"""
        [tool.seamkit.services]
        postgres = {{ {items} }}
        clones = {{ type = "postgres", isolation = "clone", {items} }}
        mysql = {{ {items} }}
        redis = {{}}
        mongodb = {{}}
    """)
    project.write("test_once.py", MISSING)
    project.write("conftest.py", REPORTER)
    result = project.pytest("--tb=line")
    result.assert_outcomes(passed=10, failed=14)
    told = [line for line in result.outlines if line.startswith("TOLD")]
    names = ["celery_taskmeta"] * 3 + ["colour"] * 3 + ["hstore_to_json", "entries", "shop:orders", "email_1"]
    assert [line.split()[3] for line in told] == [f"{name}." for name in names]
    assert all("told" in line.split()[1] for line in told)
    assert "`migrations` or `seed`, or in a session-scoped fixture" in result.stdout.str()
