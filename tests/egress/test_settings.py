import pytest

from seamkit.config.project import Project
from seamkit.core.errors import ConfigError
from seamkit.egress.endpoints import endpoints_in
from seamkit.egress.monitor import DnsQuestion


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgresql://me:p%40ss@DB.example./app", ["db.example:5432"]),
        ("postgresql://me@a:1,[::1]:2,c/app?sslmode=require", ["a:1", "[::1]:2", "c:5432"]),
        ("postgresql:///app?host=db&port=6432", ["db:6432"]),
        ("postgresql:///app?host=/run/postgresql", []),
        ("postgresql://%2Frun%2Fpostgresql/app", []),
        ("unix:///run/redis.sock", []),
        ("rediss://:secret@cache", ["cache:6379"]),
        ("one:9092, two:9093", ["one:9092", "two:9093"]),
        ("https://s3.example/path@x", ["s3.example:443"]),
        ("", []),
    ],
)
def test_the_endpoints_in_a_url(url, expected):
    assert list(map(str, endpoints_in(url))) == expected


@pytest.mark.parametrize("entry", ["https://api.example.com", "*", "host:99999", "a b", ""])
def test_a_bad_allow_list_entry_is_refused(tmp_path, entry):
    with pytest.raises(ConfigError, match=r"egress_allow\[0\] cannot be .*write host, host:port"):
        Project.from_table(tmp_path, {"egress_allow": [entry]})


def test_a_pattern_is_no_unit_path(tmp_path):
    with pytest.raises(ConfigError, match="not a pattern"):
        Project.from_table(tmp_path, {"unit_paths": ["tests/unit/**"]})


def test_a_dns_query_that_is_cut_short_is_ignored():
    query = bytes(12) + b"\x01a\x04test\x00\x00\x01\x00\x01"

    assert DnsQuestion.parse(query).name == "a.test"
    assert [DnsQuestion.parse(query[:length]) for length in range(len(query))] == [None] * len(query)
