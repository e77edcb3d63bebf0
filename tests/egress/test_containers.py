"""Containers, on an engine of these tests' own whose only neighbour is the far host."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.metadata import distribution
from pathlib import Path
from zipfile import ZipFile

import pytest

from seamkit import SeamkitError, TeardownError, eventually
from seamkit.config.project import Project
from seamkit.egress.runner import run_in_runner
from seamkit.providers.docker import endpoint
from seamkit.runtime.run import Run
from support.netns import AS_USER, FAR, USER, outside_world

IMAGES = ("SEAMKIT_REDIS_IMAGE", "SEAMKIT_RELAY_IMAGE", "SEAMKIT_RUNNER_IMAGE")
PACKAGES = """
annotated-doc annotated-types click filelock iniconfig markdown-it-py mdurl packaging pluggy
psutil pydantic pydantic-core pydantic-settings pygments pytest python-dotenv redis rich shellingham typer
typing-extensions typing-inspection
"""
# In a process namespace of its own, so that every container ends with the shell.
ENGINE = """
cd "$0"
for folder in c data; do mkdir $folder; mount -t tmpfs none $folder; done
echo '{}' > daemon.json
# A resolver on loopback, as on most desktops. Older engines ask it on behalf of any container.
echo 'nameserver 127.0.0.1' > resolv.conf
mount --bind resolv.conf /etc/resolv.conf
echo 'disabled_plugins = ["cri"]' > containerd.toml
containerd --config containerd.toml --address "$0/containerd.sock" --root "$0/c" --state "$0/s" &
dockerd --config-file daemon.json --host "unix://$0/docker.sock" --containerd "$0/containerd.sock" \
    --data-root "$0/data" --exec-root "$0/exec" --pidfile "$0/pid" \
    --host tcp://127.0.0.1:2375 --tls=false &
read _
"""
REACH = f"""
import os, socket

os.environ["RES_OPTIONS"] = "timeout:1 attempts:1"

def reaches(host, port):
    try:
        socket.create_connection((host, port), 1).close()
    except OSError:
        return False
    return True

def try_everything():
    targets = [("address", "{FAR}", 8000), ("name", "a.outside.test", 8001)]
    # A relay is on two networks, listed in no fixed order. Each may have the engine at its first address.
    for own in set(socket.gethostbyname_ex(socket.gethostname())[2]):
        targets.append(("engine", own.rpartition(".")[0] + ".1", 8002))
    return sorted(name for name, host, port in targets if reaches(host, port))

if __name__ == "__main__":
    print(try_everything())
"""


@pytest.fixture(scope="module")
def engine_host(hosts):
    """Listeners and a resolver on the engine's own host."""
    with outside_world(hosts[0]) as world:
        yield world


@pytest.fixture(scope="module")
def engine(docker, hosts, engine_host):
    """The variables that lead to it. It has copies of the suite's images."""
    if os.geteuid() != 0 or not shutil.which("dockerd") or not all(map(os.environ.get, IMAGES)):
        pytest.skip("needs root, dockerd and the stand-in images")
    tags = {name: os.environ[name].partition("@")[0] for name in IMAGES}
    with tempfile.TemporaryDirectory(prefix="engine-") as folder:
        Path(folder).chmod(0o755)
        address = f"unix://{folder}/docker.sock"
        client = ["docker", "--host", address]
        argv = hosts[0].command(
            "unshare", "--pid", "--mount-proc", "--kill-child", "sh", "-ec", ENGINE, folder
        )
        with subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ):
            eventually(
                lambda: not subprocess.run([*client, "version"], capture_output=True).returncode, timeout=90
            )
            with subprocess.Popen(
                ["docker", "-H", endpoint(), "save", *tags.values()], stdout=subprocess.PIPE
            ) as save:
                subprocess.run([*client, "load", "--quiet"], stdin=save.stdout, check=True)
            Path(folder, "docker.sock").chmod(0o666)
            yield {
                **tags,
                "DOCKER_HOST": address,
                "SEAMKIT_PROVIDER": "compose",
                "SEAMKIT_ALLOW_UNPINNED_IMAGES": "1",  # a copy has no digest
            }


def pack_wheels(folder):
    """A local folder of wheels, made from what is installed here."""
    folder.mkdir()
    for installed in map(distribution, PACKAGES.split()):
        tag = re.search(r"Tag: (.*3.*)", installed.read_text("WHEEL"))[1]
        with ZipFile(
            folder / f"{installed.name.replace('-', '_')}-{installed.version}-{tag}.whl", "w"
        ) as wheel:
            for file in installed.files:
                if file.suffix != ".pyc" and file.parts[0] != "..":
                    wheel.write(file.locate(), file)


def docker_in(near, engine, *args):
    result = near.run("docker", *args, env=engine)
    assert result.ret == 0
    return result.outlines


def test_neither_a_service_nor_its_relay_can_reach_out(near, engine, engine_host, outside, request):
    near.configure("[tool.seamkit.services.redis]\nexport = { URL = '{url}' }")

    def reached_from(network):
        image = engine["SEAMKIT_RUNNER_IMAGE"]
        return docker_in(near, engine, "run", "--rm", f"--network={network}", image, "python", "-c", REACH)[0]

    docker_in(near, engine, "network", "create", "control")
    assert reached_from("control") == "['address', 'engine', 'name']"
    assert outside.take_arrivals() == ["tcp 8000", "tcp 8001"]
    assert set(engine_host.take_arrivals()) == {"dns a.outside.test", "tcp 8002"}

    run = near.spawn(
        sys.executable,
        "-m",
        "seamkit",
        "run",
        "--",
        "sh",
        "-c",
        "echo up; exec tail -f /dev/null",
        env=engine,
    )
    request.addfinalizer(run.wait)
    request.addfinalizer(run.terminate)
    assert run.stdout.readline() == "up\n"
    relay, server = sorted(
        docker_in(near, engine, "ps", "--format={{.Names}}"), key=lambda name: "relay" not in name
    )

    assert reached_from(f"container:{server}") == "[]"
    assert outside.take_arrivals() == engine_host.take_arrivals() == []
    # A port is published through the engine's address, so the relay must be able to see that.
    assert reached_from(f"container:{relay}") == "['engine']"
    assert (outside.take_arrivals(), engine_host.take_arrivals()) == ([], ["tcp 8002"])
    [listens, forwards] = json.loads(docker_in(near, engine, "inspect", "--format={{json .Args}}", relay)[0])[
        -2:
    ]
    assert (listens.split(",")[0], forwards.split(",")[0]) == ("TCP-LISTEN:6379", "TCP:redis:6379")


def test_the_runner_reaches_the_services_the_doors_and_nothing_else(
    near, engine, engine_host, outside, tmp_path, request
):
    engine_host.take_arrivals()
    pack_wheels(near.root / "wheels")
    near.configure(
        """
        [tool.seamkit]
        egress_allow = ["ok.outside.test:8011", "192.0.2.2:8012", "localhost:8013", "named.outside.test:8015"]
        runner_install = '''
            pip install -q --no-compile --no-deps --no-index -c "$SEAMKIT_REQUIREMENTS" wheels/*.whl
            echo x >> installs
        '''
        [tool.seamkit.services.redis]
        export = { CACHE_URL = "{url}" }
        [tool.seamkit.services.partner]
        type = "partner:Partner"
        [tool.seamkit.services.named]
        type = "partner:Partner"
        """
    )
    near.copy("partner.py")
    near.write("reach.py", REACH)
    near.copy("in_runner.py", "test_inside.py")
    image = engine["SEAMKIT_RUNNER_IMAGE"]
    [earlier] = docker_in(near, engine, "run", "-dp", "7610:80", image, "python", "-m", "http.server", "80")
    request.addfinalizer(lambda: near.run("docker", "rm", "--force", earlier, env=engine))
    env = engine | {
        "SEAMKIT_PARTNER_URL": f"http://{FAR}:8010",
        "SEAMKIT_NAMED_URL": "http://named.outside.test:8014",
        "CACHE_URL": f"redis://{FAR}:8020",  # a development address that only the host's shell knows
    }
    in_runner = [*AS_USER, sys.executable, "-m", "seamkit", "run", "--runner"]
    # To the engine, the folders are still root's.
    (near.root / ".seamkit" / "runner" / "venv").mkdir(parents=True)
    subprocess.run(["chmod", "-R", "a+rwX", near.root], check=True)

    pytest_command = ["pytest", "--junitxml=report.xml", "-m", "live or not live"]

    result = near.run(*in_runner, "--", *pytest_command, env=env | {"SEAMKIT_ALLOW_DOCKER": "1"})

    result.assert_outcomes(passed=8, failed=2)
    assert result.ret == 1
    result.stdout.fnmatch_lines(
        [
            "seamkit: egress: sealed (by the runner's*allowed: ok.outside.test:8011, *, Docker)",
            "*_BLOCKED: DNS look-up of b.outside.test*",
            "*SKIPPED_AFTER_BLOCK*",
            "*the run FAILS because of blocked attempts*",
            f"*connection to {FAR}:8000, during test_inside.py::test_all_else_is_shut",
        ]
    )
    assert set(outside.take_arrivals()) == {
        *(f"tcp {port}" for port in (8010, 8011, 8012, 8014, 8015, 8021)),
        "udp 8012",
        *(f"dns {name}.outside.test" for name in ("ok", "named", "live", "records")),
    }
    assert engine_host.take_arrivals() == ["tcp 8013"]
    assert 'failures="2"' in (near.root / "report.xml").read_text()
    docker_in(near, engine, "rm", "--force", earlier)

    # As an engine whose kernel allows no namespace. The container's own network must then hold.
    strict = tmp_path / "bin/docker"
    strict.parent.mkdir()
    strict.write_text(
        "#!/bin/sh\n"
        """case "$*" in *" run --rm "*) sed -i 's/"seccomp=unconfined", //' "$3";; esac\n"""
        f'exec {shutil.which("docker")} "$@"\n'
    )
    strict.chmod(0o755)
    script = 'python reach.py; ls /var/run/docker.sock; echo "$CACHE_URL $1" > made; exit 7'
    command = ["--service=redis", "--", "sh", "-c", script, "sh", "$HOME 'a'"]

    result = near.run(*in_runner, *command, env=env | {"PATH": f"{strict.parent}:{os.environ['PATH']}"})

    assert (result.ret, result.outlines) == (7, ["[]"])
    result.stderr.fnmatch_lines(["seamkit: the runner has no doors here, because the system refuses*"])
    assert outside.take_arrivals() == engine_host.take_arrivals() == []
    made = near.root / "made"
    assert made.stat().st_uid == (near.root / "report.xml").stat().st_uid == USER
    assert made.read_text().startswith("redis://")
    assert made.read_text().endswith(" $HOME 'a'\n")
    assert (near.root / "installs").read_text() == "x\n"
    assert docker_in(near, engine, "ps", "--all", "--quiet") == []
    assert docker_in(near, engine, "network", "ls", "--quiet", "--filter=name=seamkit") == []


def test_the_kernel_seal_reaches_a_container_and_hides_the_engine(near, engine, as_whom):
    near.configure("[tool.seamkit.services.redis]\nserver = 'dedicated'")
    near.write(
        "test_it.py",
        """
        import signal, subprocess
        from seamkit import eventually
        from seamkit.providers.inspection import read_logs, send_signal

        def test_the_engine_is_hidden():
            assert subprocess.run(["docker", "ps"]).returncode == 1

        def test_seamkit_still_reads_the_log_and_restarts(redis):
            assert "Ready to accept" in read_logs(redis.server)
            redis.restart()
            assert redis.client.ping()

        def test_seamkit_still_signals(redis):
            send_signal(redis.server, signal.SIGSTOP)
            send_signal(redis.server, signal.SIGCONT)
            assert redis.client.ping()
        """,
    )

    result = near.run(*as_whom, *near.project.pytest_command(), env=engine)

    result.stdout.fnmatch_lines(["seamkit: egress: sealed (by a network*", "*(compose)", "*3 passed*"])
    assert result.ret == 0


def test_allow_docker_opens_the_containers_that_start_during_the_run(near, engine, as_whom, request):
    near.configure('[tool.seamkit]\nallow_docker = true\non_blocked = "warn"')
    near.write(
        "containers.py",
        f"""
        import subprocess

        def docker(*arguments):
            return subprocess.check_output(["docker", *arguments], text=True).strip()

        def start(port):
            image = "{engine["SEAMKIT_RUNNER_IMAGE"]}"
            server = ["python", "-m", "http.server", "80"]
            return docker("run", "--detach", "--rm", f"--publish={{port}}:80", image, *server)

        def addresses(container):
            fields = "{{{{range .NetworkSettings.Networks}}}}{{{{.IPAddress}}}} {{{{.Gateway}}}}{{{{end}}}}"
            own, gateway = docker("inspect", "--format", fields, container).split()
            port = docker("port", container, "80").split()[0].rpartition(":")[2]
            return [f"http://localhost:{{port}}", f"http://{{gateway}}:{{port}}", f"http://{{own}}:80"]

        def is_refused(url):
            return subprocess.run(["curl", "--silent", url], capture_output=True).returncode == 7
        """,
    )
    near.write(
        "test_it.py",
        """
        import os, urllib.request
        from containers import addresses, docker, is_refused, start
        from seamkit import eventually

        def test_it():
            container = start(7601)
            try:
                assert not is_refused("localhost:7601")
                urls = addresses(container)
                for url in urls:
                    eventually(lambda: os.system(f"curl --silent --fail {url}") == 0, timeout=60)
                    urllib.request.urlopen(url).close()
                assert all(map(is_refused, addresses(os.environ["EARLIER"])))
            finally:
                docker("rm", "--force", container)
            assert all(map(is_refused, urls))
        """,
    )
    [earlier] = near.run(
        sys.executable, "-c", "import containers; print(containers.start(7600))", env=engine
    ).outlines
    request.addfinalizer(lambda: docker_in(near, engine, "rm", "--force", earlier))
    command = near.project.pytest_command(*["-n1"] * bool(as_whom))
    over_tcp = {} if as_whom else {"DOCKER_HOST": "tcp://127.0.0.1:2375"}

    result = near.run(*as_whom, *command, env=engine | over_tcp | {"EARLIER": earlier})

    result.stdout.fnmatch_lines(["seamkit: egress: sealed (*allowed: Docker)"])
    result.assert_outcomes(passed=1)


def test_a_failed_install_runs_nothing(near, engine):
    near.configure("[tool.seamkit]\nrunner_install = 'exit 3'")

    result = near.cli("run", "--runner", "--", "touch", "ran", env=engine)

    assert result.ret == 2
    result.stderr.fnmatch_lines(["INTEGRATION.RUNNER.INSTALL_FAILED: *status 3"])
    assert not (near.root / "ran").exists()


def test_an_engine_that_refuses_the_runner_is_quoted(docker, tmp_path, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        monkeypatch.setenv("DOCKER_HOST", address)
        monkeypatch.setenv("SEAMKIT_STATE_DIR", str(tmp_path / "state"))
        # The clean-up cannot reach that engine either.
        with (
            suppress(TeardownError),
            Run(Project.from_table(tmp_path, {"runner_install": "true"})) as run,
            pytest.raises(SeamkitError) as raised,
        ):
            run_in_runner(run, ["true"])

    assert raised.value.code == "INTEGRATION.RUNNER.START_FAILED"
    assert address in raised.value.evidence
