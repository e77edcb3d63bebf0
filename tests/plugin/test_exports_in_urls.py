"""A field is escaped where an export puts it into a URL, and nowhere else."""

from types import SimpleNamespace

import psycopg.conninfo
import pytest

from seamkit.spi.exports import fill

LEASE = SimpleNamespace(
    url="http://127.0.0.1:9/base",
    host="127.0.0.1",
    port=9,
    user="me@shop",
    password="P@ss/w://%rd #?",
    database="my/shop",
    vhost="/",
    folder="/tmp/a b",
    bootstrap_servers="a:1,b:2",
    topics={"orders": "a&b"},
)
PASSWORD = "P%40ss%2Fw%3A%2F%2F%25rd%20%23%3F"


@pytest.mark.parametrize(
    ("template", "filled"),
    [
        (
            "x+y://{user}:{password}@{host}:{port}/{database}",
            f"x+y://me%40shop:{PASSWORD}@127.0.0.1:9/my%2Fshop",
        ),
        ("redis://:{password}@{host}", f"redis://:{PASSWORD}@127.0.0.1"),
        ("jdbc:x://{host}/a?user={user}&p={password}", f"jdbc:x://127.0.0.1/a?user=me%40shop&p={PASSWORD}"),
        ("amqp://{host}/{vhost}", "amqp://127.0.0.1/%2F"),
        ("{url}?topic={topics[orders]}", "http://127.0.0.1:9/base?topic=a%26b"),
        ("x://a/?next={url}", "x://a/?next=http%3A%2F%2F127.0.0.1%3A9%2Fbase"),
        ("jdbc:{url}", "jdbc:http://127.0.0.1:9/base"),
        ("kafka://{bootstrap_servers}", "kafka://a:1,b:2"),
        ("file://{folder}/x", "file:///tmp/a%20b/x"),
        ("{password}", LEASE.password),
        ("{password}{user}", f"{LEASE.password}me@shop"),
        ("{user}:{password}@tcp({host})/{database}", f"me@shop:{LEASE.password}@tcp(127.0.0.1)/my/shop"),
        ("--url x://{user}@a --user {user}", "--url x://me%40shop@a --user me@shop"),
        ('{{"url": "{url}", "user": "{user}"}}', '{"url": "http://127.0.0.1:9/base", "user": "me@shop"}'),
        ("Endpoint={url};User={user}", "Endpoint=http://127.0.0.1:9/base;User=me@shop"),
        ("{port:03}", "009"),
    ],
)
def test_a_field_is_escaped_for_its_place(template, filled):
    assert fill(template, LEASE) == filled


@pytest.mark.parametrize("host", ["db.example", "::1", "/run/my sockets"])
def test_libpq_reads_back_what_went_in(host):
    lease = SimpleNamespace(**vars(LEASE) | {"host": host})

    url = fill("postgresql://{user}:{password}@{host}:{port}/{database}", lease)

    assert psycopg.conninfo.conninfo_to_dict(url) == {
        "user": LEASE.user,
        "password": LEASE.password,
        "host": host,
        "port": "9",
        "dbname": LEASE.database,
    }
