from urllib.parse import urlsplit
from xml.etree import ElementTree

import pytest

from support.bridge import bridge


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_failure_brings_its_own_evidence_and_no_secret(project, servers, workers):
    project.configure("[tool.seamkit.services.redis]")
    project.write(
        "test_a.py",
        """
        from seamkit import eventually
        def test_passes(redis):
            redis.client.set("earlier-key", 1)
        def test_fails(redis):
            redis.client.mset({f"key-{number:02}": 1 for number in range(30)})
            print(redis.url)
            assert redis.url == "elsewhere"
        def test_times_out(redis):
            eventually(lambda: redis.value("never"), timeout=0.05)
        """,
    )
    server = servers("redis")
    result = project.pytest("-n", workers, "-vv", "-l", "--junitxml=junit.xml", env=bridge("redis", server))

    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(
        ["*seamkit: redis: keys*", "(18 earlier lines left out)", "key-29 (string, ttl inf)"]
    )
    result.stdout.fnmatch_lines(
        ["*1 of the failures INCONCLUSIVE*", "INCONCLUSIVE test_a.py::test_times_out"]
    )
    evidence = project.root / ".seamkit" / "evidence"
    assert not list(evidence.glob("*test_passes*"))
    [keys] = evidence.glob("*test_fails*/*")
    assert keys.read_text().splitlines() == [f"key-{number:02} (string, ttl inf)" for number in range(30)]
    [stacks] = evidence.glob("*test_times_out*/test-process-thread-stacks.txt")
    assert "Thread MainThread" in stacks.read_text()

    junit = (project.root / "junit.xml").read_text()
    suite = ElementTree.fromstring(junit).find("testsuite")
    assert suite.find("properties/property[@name='seamkit.inconclusive']").get("value") == "1"
    marked = [
        case.get("name")
        for case in suite.findall("testcase/properties/property[@value='INCONCLUSIVE']/../..")
    ]
    assert marked == ["test_times_out"]
    assert urlsplit(server.url).password not in result.stdout.str() + junit


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_secret_in_the_evidence_is_in_no_part_of_the_report(project, servers, workers):
    project.configure("[tool.seamkit.services.wiremock]")
    project.write(
        "test_a.py",
        """
        import logging, os, warnings
        from urllib.request import Request, urlopen
        import pytest

        @pytest.fixture(scope="module")
        def wide(wiremock):
            send(wiremock, os.environ["OTHER_KEY"])
            refuse(os.environ["OTHER_KEY"])

        @pytest.mark.parametrize("number", [1, 2])
        def test_wide_fixture(wide, number):
            pass

        def send(wiremock, key):
            print("sending", key)
            logging.warning("sending %s", key)
            wiremock.stub("GET", "/", status=204)
            urlopen(Request(wiremock.url, headers={"X-Api-Key": key})).close()

        def refuse(key):
            warnings.warn(f"refused {key}")
            assert key == "another"

        @pytest.fixture
        def failing(request, wiremock):
            key = os.environ["KEY"] + request.param
            send(wiremock, key)
            if request.param == "setup":
                refuse(key)
            yield
            refuse(key)

        @pytest.mark.parametrize("failing", ["setup", "teardown"], indirect=True)
        def test_fixture(failing):
            pass

        @pytest.mark.parametrize("length", [7, None])
        def test_call(wiremock, record_property, length):
            key = os.environ["KEY"][:length]
            record_property("used", key)
            send(wiremock, key)
            refuse(key)
        """,
    )
    env = bridge("wiremock", servers("wiremock")) | {"KEY": "hush-4f9a1c77e2b8d60a-5d1e0b7c93a2-quiet"}
    env["OTHER_KEY"] = "hush-of-a-wide-fixture"
    options = ("-rA", "-l", "--junitxml=junit.xml", "-o", "junit_logging=all")
    result = project.pytest("-n", workers, *options, env=env)

    result.assert_outcomes(passed=1, failed=2, errors=4)
    files = [project.root / "junit.xml", *(project.root / ".seamkit").rglob("*")]
    for text in [result.stdout.str(), *(file.read_text() for file in files if file.is_file())]:
        assert "hush-" not in text
        assert "-quiet" not in text
    assert all(shown in result.stdout.str() for shown in ("key = '***'", "sending ***", "refused ***"))


@pytest.mark.slow
def test_an_oracle_timeout_brings_the_jvm_threads_and_this_tests_log_lines_only(project):
    project.configure("[tool.seamkit.services.wiremock]\n[tool.seamkit.services.redis]")
    project.write(
        "test_a.py",
        """
        from seamkit import eventually
        def test_passes(redis):
            redis.client.eval("redis.log(redis.LOG_WARNING, 'from the earlier test')", 0)
        def test_times_out(wiremock, redis):
            redis.client.eval("redis.log(redis.LOG_WARNING, 'from this test')", 0)
            eventually(lambda: False, timeout=0.05)
        """,
    )
    project.pytest().assert_outcomes(passed=1, failed=1)
    [folder] = (project.root / ".seamkit" / "evidence").iterdir()
    assert "Full thread dump" in (folder / "wiremock-thread-stacks.txt").read_text()
    [line] = (folder / "redis-server-log.txt").read_text().splitlines()
    assert line.endswith("from this test")
