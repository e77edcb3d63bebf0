"""`seamkit pin` and the native locks, against a conda channel in a folder."""

import json

import pytest

from seamkit.providers.native.toolchains import current_platform


@pytest.fixture
def publish(project, tmp_path):
    channel = tmp_path / "channel"
    project.configure(f"""
        [tool.seamkit]
        conda_mirror = "{channel.as_uri()}"
        cache_dir = "cache"

        [tool.seamkit.services.redis]
    """)

    def only_version(version):
        record = {
            "name": "redis-server",
            "version": version,
            "build": "0",
            "build_number": 0,
            "sha256": "ab" * 32,
        }
        for subdir, packages in (
            ("noarch", {}),
            (current_platform(), {f"redis-server-{version}-0.conda": record}),
        ):
            (channel / subdir).mkdir(parents=True, exist_ok=True)
            (channel / subdir / "repodata.json").write_text(
                json.dumps({"info": {"subdir": subdir}, "packages.conda": packages})
            )

    return only_version


@pytest.mark.slow
def test_a_project_gets_its_own_locks_on_request_and_later_pins_refresh_them(project, publish):
    lock = project.root / "native-locks/redis-7.2.json"
    publish("7.2.98")
    project.cli("pin", "--only", "native").stdout.fnmatch_lines(
        ["redis-7.2.json: redis-server 7.2.98 (lock *)"]
    )
    assert 'native_locks = "native-locks"' in (project.root / "pyproject.toml").read_text()

    publish("7.2.99")
    assert project.cli("pin").ret == 0
    assert [each["version"] for each in json.loads(lock.read_text())["platforms"][current_platform()]] == [
        "7.2.99"
    ]

    before = lock.read_bytes()
    publish("6.0")
    failed = project.cli("pin")
    failed.stderr.fnmatch_lines(["INTEGRATION.PLATFORM_UNSUPPORTED: * has no build of redis-server=7.2. *"])
    assert (failed.ret, lock.read_bytes()) == (1, before)


def test_shipped_locks_are_left_alone(seamkit, project, publish):
    status, output = seamkit("pin")
    assert status == 0
    assert "seamkit pin --only native" in output
    assert [path.name for path in project.root.iterdir()] == ["pyproject.toml"]
    assert seamkit("pin", "--only", "native", "--check")[0] == 2
