import os
import secrets
import socket
from urllib.parse import urlsplit

import psycopg
import pytest
from psycopg.sql import SQL, Identifier
from redis import Redis

from seamkit.egress import namespace


def test_a_machine_without_docker_is_fine_until_compose_is_demanded(seamkit, project):
    project.configure("[tool.seamkit.services.postgres]")
    status, output = seamkit("doctor")
    assert status == 0, output
    assert "postgres: native: postgresql 17." in output
    assert "none is needed" in output

    status, output = seamkit("doctor", env={"SEAMKIT_PROVIDER": "compose", "SEAMKIT_POSTGRES_IMAGE": "db:16"})
    assert status == 1
    assert "engine: INTEGRATION.DOCTOR.NO_ENGINE" in output
    assert "postgres: INTEGRATION.IMAGE_NOT_PINNED" in output
    assert output.count("Remedy:") >= 2


def test_with_an_engine_it_names_the_versions_and_the_image(seamkit, project, docker, tmp_path):
    project.configure("[tool.seamkit.services.redis]")
    engine = {"DOCKER_HOST": os.environ.get("DOCKER_HOST")}
    status, output = seamkit("doctor", env=engine)
    assert status == 0, output
    assert f"engine: {docker.version().server.version} at " in output
    assert "ok      compose: " in output
    assert "redis: compose: redis:7.2" in output

    plugin = tmp_path / "cli-plugins/docker-compose"
    plugin.parent.mkdir()
    plugin.write_text(
        """#!/bin/sh\n[ "$2" = version ] && echo 2.9.0 || echo '{"SchemaVersion":"0.1.0","Vendor":"x"}'"""
    )
    plugin.chmod(0o755)
    for provider, expected in (("compose", 1), ("auto", 0)):  # auto takes the native provider
        env = engine | {"DOCKER_CONFIG": str(tmp_path), "SEAMKIT_PROVIDER": provider}
        status, output = seamkit("doctor", env=env)
        assert status == expected, output
        assert "compose 2.9.0 is too old" in output


def test_a_server_that_should_be_on_path_and_is_not(seamkit, project):
    project.configure("[tool.seamkit.services.surrealdb]")
    status, output = seamkit("doctor", env={"PATH": os.defpath, "SEAMKIT_PROVIDER": "native"})
    assert status == 1
    assert "INTEGRATION.DOCTOR.NO_PROGRAM: `surreal` is not on PATH" in output


def test_files_that_a_run_would_miss_are_problems(seamkit, project):
    project.configure("""
        [tool.seamkit.services]
        postgres.migrations = "migratons"
        surrealdb.seed = "sead.surql"
        wiremock.contract = "contracts/carier"
    """)
    status, output = seamkit("doctor")
    problems = [line for line in output.splitlines() if line.startswith("problem")]
    assert (status, len(problems)) == (1, 3)
    assert all(name in line for name, line in zip(("migratons", "sead", "carier"), problems, strict=True))


def test_an_unconfigured_folder_gets_a_warning(seamkit):
    status, output = seamkit("doctor")
    assert status == 0
    assert "warning project: INTEGRATION.NOT_CONFIGURED" in output


def test_a_cache_that_cannot_be_written_is_a_problem(seamkit, project):
    project.configure('[tool.seamkit]\ncache_dir = "pyproject.toml/cache"\nservices.redis = {}')
    status, output = seamkit("doctor")
    assert status == 1
    assert "INTEGRATION.DOCTOR.CACHE_UNUSABLE" in output


@pytest.mark.skipif(os.geteuid() != 0, reason="only root's servers run as another user")
def test_a_cache_that_roots_servers_cannot_reach_is_a_problem(seamkit, project):
    project.configure('[tool.seamkit]\ncache_dir = "cache"\nservices.redis = {}')
    project.root.chmod(0o700)
    status, output = seamkit("doctor")
    assert status == 1
    assert f"who cannot enter {project.root}" in output


@pytest.mark.parametrize(("egress", "expected"), [("guard", 0), ("sealed", 1)])
def test_an_impossible_seal_is_a_problem_only_where_it_is_wanted(
    seamkit, project, monkeypatch, egress, expected
):
    monkeypatch.setattr(namespace, "why_impossible", lambda: "namespaces are switched off")
    project.configure(f'[tool.seamkit]\negress = "{egress}"')
    status, output = seamkit("doctor")
    assert status == expected
    assert "INTEGRATION.DOCTOR.CANNOT_SEAL: namespaces are switched off" in output


def as_user(url, name, password):
    parts = urlsplit(url)
    return parts._replace(netloc=f"{name}:{password}@{parts.hostname}:{parts.port}").geturl()


def test_a_bridged_postgres_is_checked_for_version_privileges_and_connections(seamkit, project, servers):
    url = servers("postgres").url
    project.configure('[tool.seamkit.services.postgres]\nversion = "14"')
    status, output = seamkit("doctor", "-n", 2, env={"SEAMKIT_POSTGRES_URL": url})
    assert status == 0, output
    assert "warning postgres: INTEGRATION.DOCTOR.VERSION_DIFFERS: the server is 17." in output
    assert "postgres is a superuser" in output
    assert urlsplit(url).password not in output

    role = f"weak_{secrets.token_hex(4)}"
    with psycopg.connect(url, autocommit=True) as admin:
        admin.execute(
            SQL("create role {} login password 'weak-secret' connection limit 10").format(Identifier(role))
        )
        status, output = seamkit(
            "doctor", "-n", 3, env={"SEAMKIT_POSTGRES_URL": as_user(url, role, "weak-secret")}
        )
        admin.execute(SQL("drop role {}").format(Identifier(role)))
    assert status == 1
    assert f"INTEGRATION.DOCTOR.PRIVILEGE_MISSING: {role} may not create databases" in output
    assert "INTEGRATION.DOCTOR.TOO_MANY_WORKERS" in output
    assert "-n 3 needs at least 18" in output


def test_a_bridged_redis_is_checked_for_databases_and_privileges(seamkit, project, servers):
    url = servers("redis").url
    project.configure("[tool.seamkit.services.redis]")
    assert seamkit("doctor", "-n", 2, env={"SEAMKIT_REDIS_URL": url})[0] == 0
    status, output = seamkit("doctor", "-n", 255, env={"SEAMKIT_REDIS_URL": url})
    assert status == 1
    assert "INTEGRATION.DOCTOR.TOO_MANY_WORKERS" in output

    with Redis.from_url(url) as admin:
        admin.execute_command("ACL SETUSER no_scripts on >weak-secret ~* +@all -eval")
        status, output = seamkit(
            "doctor", env={"SEAMKIT_REDIS_URL": as_user(url, "no_scripts", "weak-secret")}
        )
        admin.acl_deluser("no_scripts")
    assert status == 1
    assert "INTEGRATION.DOCTOR.PRIVILEGE_MISSING" in output


def test_a_dead_bridge_does_not_hide_the_other_services(seamkit, project):
    project.configure("[tool.seamkit.services.redis]\n[tool.seamkit.services.postgres]")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"redis://:hunter2-secret@127.0.0.1:{closed.getsockname()[1]}"
        status, output = seamkit("doctor", env={"SEAMKIT_REDIS_URL": url})
    assert status == 1
    assert "INTEGRATION.REDIS.BRIDGE_UNREACHABLE" in output
    assert "hunter2" not in output
    assert "ok      postgres: native" in output


def test_a_dedicated_service_cannot_be_bridged(seamkit, project):
    project.configure('[tool.seamkit.services.redis]\nserver = "dedicated"')
    assert "one for each worker" in seamkit("doctor")[1]
    status, output = seamkit("doctor", env={"SEAMKIT_REDIS_URL": "redis://127.0.0.1:1"})
    assert status == 1
    assert "redis is dedicated, so its reset would wipe the bridged server" in output
