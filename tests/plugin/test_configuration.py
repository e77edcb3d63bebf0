import tomllib

import pytest

from seamkit import ConfigError
from seamkit.config.project import Project
from seamkit.runtime.run import Run


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ('provder = "native"', "tool.seamkit.provder is not a setting. Did you mean 'provider'?"),
        ('provider = "natve"', "tool.seamkit.provider cannot be 'natve'. Did you mean 'native'?"),
        ('_env_file = "x"', "tool.seamkit._env_file is not a setting"),
        ('reap = "sometimes"', "tool.seamkit.reap cannot be 'sometimes'"),
        ('services = ["redis"]', "tool.seamkit.services cannot be ['redis']"),
        ("[services.postgress]", "type cannot be 'postgress'. Did you mean 'postgres'?"),
        ("[services.db]\ntype = 5", "type cannot be 5"),
        (
            '[services.postgres]\nmigration = "m"',
            "postgres.migration is not a setting. Did you mean 'migrations'?",
        ),
        ('[services.redis]\nversion = "7.3"', "Did you mean '7.2'?"),
        ('[services.redis]\nexport = { A = "{ulr}" }', "uses {ulr}, which is no field. Did you mean 'url'?"),
        ('[services.redis]\nexport = { A = "{url" }', "Write a literal brace twice"),
        ('[services.redis]\nexport = { "A=B" = "x" }', "cannot be the name of a variable"),
        ('[services.redis]\ndepends_on = ["db"]', "INTEGRATION.UNKNOWN_DEPENDENCY"),
        ('[services.redis]\ndepends_on = ["redis"]', "INTEGRATION.DEPENDENCY_CYCLE"),
        ('[services.my-cache]\ntype = "redis"', "'my-cache' cannot be a service's key"),
        ('[services.request]\ntype = "redis"', "is reserved"),
        ('[services.a]\ntype = "nowhere:Thing"', "cannot import nowhere:Thing"),
        ('[services.a]\ntype = "json:JSONDecoder"', "is not a subclass of seamkit.Service"),
        ('[services.a]\ntype = "seamkit:Service"', "does not define lease, probe, variables, code"),
        ('[services.a]\ntype = "process"', "services.a.command is required"),
        ('[services.a]\ntype = "process"\ncommand = ""', "command is empty"),
        ('[services.a]\ntype = "process"\ncommand = "x"\nready = { htp = "/" }', "Did you mean 'http'?"),
        ('[services.a]\ntype = "compose"\nport = 1\nfile = "absent.yaml"', "there is no file"),
        ('[services.redis]\nexport.A = "x"\n[services.postgres]\nexport.A = "y"', "both export A"),
    ],
)
def test_a_mistake_is_named_with_the_nearest_valid_choice(tmp_path, toml, message):
    with pytest.raises(ConfigError) as raised:
        Run(Project.from_table(tmp_path, tomllib.loads(toml)))
    assert message in str(raised.value)


def test_variables_override_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("SEAMKIT_PROVIDER", "compose")
    monkeypatch.setenv("SEAMKIT_REAP", "0")
    monkeypatch.setenv("SEAMKIT_SERVICES__DB__VERSION", "15")
    table = {
        "provider": "native",
        "compose_dir": "here",
        "services": {"db": {"type": "postgres", "version": "16"}},
    }
    run = Run(Project.from_table(tmp_path, table))
    settings = run.project.settings
    assert (settings.provider, settings.reap, settings.compose_dir) == ("compose", False, tmp_path / "here")
    assert run.services["db"].config.version == "15"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("SEAMKIT_PROVIDER", "docker", "The value comes from SEAMKIT_PROVIDER"),
        ("SEAMKIT_SERVICES", "redis", "Give lists and tables as JSON"),
        ("SEAMKIT_REDIS_URL", "redis://:hunter2@[broken", "SEAMKIT_REDIS_URL is not a URL$"),
    ],
)
def test_a_bad_variable_is_named(tmp_path, monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=message):
        Run(Project.from_table(tmp_path, {"services": {"redis": {}}}))


def test_pytest_and_the_command_give_one_message_and_no_traceback(project):
    project.configure("[tool.seamkit.services.redis]\nexprot = {}")
    for result, status in (
        (project.pytest("-n", "2"), pytest.ExitCode.USAGE_ERROR),
        (project.cli("status"), 2),
    ):
        assert result.ret == status
        [line] = filter(None, result.errlines + result.outlines)
        assert line.endswith("tool.seamkit.services.redis.exprot is not a setting. Did you mean 'export'?")


def test_a_missing_extra_names_the_install_command(project):
    project.configure("[tool.seamkit.services.redis]")
    project.write("conftest.py", "import sys\nsys.modules['redis'] = None")
    project.write("test_a.py", "def test_a(redis): pass")
    result = project.pytest()
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*INTEGRATION.MISSING_EXTRA*", "*the extra redis: pip install 'redis>=*'"])


def test_windows_is_refused_with_a_way_out(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ConfigError, match=r"(?s)PLATFORM_UNSUPPORTED.*WSL"):
        patch.setattr("sys.platform", "win32")
        Project.from_table(tmp_path, {})
