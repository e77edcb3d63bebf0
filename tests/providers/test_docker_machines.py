"""Imitations of the ways in which users' machines have Docker."""

import os
import shutil
import subprocess

import pytest
import yaml

from seamkit.providers.compose.files import shipped_folder

IN_OWN_NETWORK = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
SNAP = """
for word; do
    case $before:$word in
    --file:/tmp/* | --file:*/.*) echo "open $word: no such file or directory" >&2; exit 1 ;;
    esac
    before=$word
done
exec {docker} "$@"
"""


def program(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}")
    path.chmod(0o755)
    return path


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="a network namespace stands for the container")
def test_in_a_container_with_the_hosts_socket_auto_is_native_and_compose_says_why_not(docker, project):
    project.configure("[tool.seamkit.services.redis]\nstartup_timeout = 3600")
    project.write("test_a.py", "def test_a(redis):\n    assert redis.client.ping()")
    command = [*IN_OWN_NETWORK, *project.pytest_command()]

    result = project.run(command, env={"SEAMKIT_PROVIDER": "auto"})
    result.stdout.fnmatch_lines(["seamkit: redis (redis): native, *", "*1 passed*"])
    result = project.run(command, env={"SEAMKIT_PROVIDER": "compose"})
    result.stdout.fnmatch_lines(["*START_FAILED*the tests run in a container*", "*Set docker_address*"])


@pytest.mark.slow
def test_a_client_that_cannot_read_tmp_starts_a_server_with_enough_open_files(docker, project, tmp_path):
    client = program(tmp_path / "snap/docker", SNAP.format(docker=shutil.which("docker")))
    project.configure('[tool.seamkit]\nprovider = "compose"\nallow_docker = true\nservices.redis = {}')
    project.write(".env", "COMPOSE_FILE=none.yaml\nnot a variable")
    project.write(
        "test_a.py",
        """
        import json, subprocess

        def test_a(redis):
            [container] = json.loads(subprocess.check_output(["docker", "inspect", redis.server.container]))
            assert container["HostConfig"]["Ulimits"] == [{"Name": "nofile", "Soft": 20000, "Hard": 20000}]
        """,
    )
    project.pytest(env={"PATH": f"{client.parent}:{os.environ['PATH']}"}).assert_outcomes(passed=1)


@pytest.mark.parametrize("has_plugin", [True, False])
def test_opensearch_is_told_to_make_no_index_of_its_own_where_it_knows_that_setting(tmp_path, has_plugin):
    server = yaml.safe_load((shipped_folder() / "opensearch.yaml").read_text())["services"]["opensearch"]
    (tmp_path / "opensearch-docker-entrypoint.sh").write_text('#!/bin/bash\necho "$@"\nenv')
    (tmp_path / "opensearch-docker-entrypoint.sh").chmod(0o755)
    if has_plugin:
        (tmp_path / "plugins/query-insights").mkdir(parents=True)
    command = [word.replace("$$", "$") for word in server["command"]]
    env = {"PATH": os.environ["PATH"], **server["environment"]}

    lines = subprocess.check_output(command, cwd=tmp_path, env=env, text=True).splitlines()

    assert lines[0] == "opensearch"
    assert "discovery.type=single-node" in lines
    assert ("search.insights.top_queries.exporter.type=none" in lines) == has_plugin


def test_fetch_pulls_with_the_profiles_platform(project, tmp_path):
    pulls = tmp_path / "pulls"
    script = f"""
        case "$*" in
        *pull*) echo "$*" >>{pulls} ;;
        *) for image; do :; done
           grep -qsF -- "$image" {pulls} || {{ echo "Error: No such image: $image" >&2; exit 1; }}
           echo '[{{"Id": "sha256:1"}}]' ;;
        esac
    """
    client = program(tmp_path / "bin/docker", script)
    project.configure('[tool.seamkit]\nprovider = "compose"\nservices.postgres.extensions = ["postgis"]')
    env = {name: None for name in os.environ if name.endswith("_IMAGE")}

    assert project.cli("fetch", env=env | {"PATH": f"{client.parent}:{os.environ['PATH']}"}).ret == 0

    relay, postgis = pulls.read_text().splitlines()
    assert "--platform" not in relay
    assert "--platform=linux/amd64 postgis/postgis:17" in postgis
