"""`seamkit init --compose`, and `seamkit pin --check` on what it writes. No engine is needed."""

import pytest
import yaml

from seamkit.runtime.catalog import built_in_types
from support.registry import running_registry

CONFIG = """
[tool.seamkit.services]
ledger = { type = "postgres", version = "18", settings = { work_mem = "8MB" } }
redis = { server = "dedicated", password = "1e3" }
"""


def written(project):
    return yaml.safe_load((project.root / "compose.seamkit.yaml").read_text())


def test_the_file_has_the_projects_services_as_configured(init, project, seamkit):
    init({"pyproject.toml": CONFIG}, "--compose")

    document = written(project)
    assert list(document["services"]) == ["ledger", "ledger-relay", "redis", "redis-relay"]
    ledger = document["services"]["ledger"]
    assert "postgres:18.7-bookworm@sha256:" in ledger["image"]
    assert ledger["command"][-1] == "--work_mem=8MB"
    assert "ports" not in ledger
    assert [document["networks"][name]["internal"] for name in ledger["networks"]] == [True]
    assert "- '1e3'" in (project.root / "compose.seamkit.yaml").read_text()
    assert (project.root / "compose.yaml").read_text() == "include: [compose.seamkit.yaml]\n"
    assert seamkit("pin", "--check")[0] == 0


def test_every_type_is_pinned_has_a_healthcheck_and_is_written_the_same_each_time(init, project, seamkit):
    kinds = sorted(set(built_in_types()) - {"compose", "process"})
    tables = "".join(f'{kind} = {{ server = "dedicated", faults = true }}\n' for kind in kinds)
    init({"pyproject.toml": f"[tool.seamkit.services]\n{tables}"}, "--compose")

    services = written(project)["services"]
    assert [name for name in services if not name.endswith("-relay")] == kinds
    assert all(service["profiles"] == ["integ"] for service in services.values())
    assert seamkit("pin", "--check") == (0, "0 finding(s) in 2 file(s)\n")


@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [
        ('"18"', '"16"', "ledger differs from the configuration in: image"),
        ('work_mem = "8MB"', "", "ledger differs from the configuration in: command"),
        ("redis = {", 'cache = { type = "redis",', "redis is no longer configured"),
        ("redis = {", "s3 = {}\nredis = {", "s3 is missing"),
    ],
)
def test_a_change_fails_the_check_until_the_file_is_written_anew(init, project, seamkit, old, new, finding):
    init({"pyproject.toml": CONFIG}, "--compose")
    project.configure(CONFIG.replace(old, new))
    status, output = seamkit("pin", "--check")
    assert status == 1
    assert f"compose.seamkit.yaml: ERR_COMPOSE_STALE: {finding}" in output

    file = project.root / "compose.seamkit.yaml"
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))  # as git may check it out
    init({}, "--compose")
    assert seamkit("pin", "--check")[0] == 0


def test_an_edited_file_is_kept_and_fails_the_check_only_where_it_differs(init, project, seamkit):
    init({"pyproject.toml": CONFIG}, "--compose")
    file = project.root / "compose.seamkit.yaml"
    file.write_text(file.read_text().replace("  ledger:\n", "  ledger:\n    mem_limit: 1g\n"))
    assert seamkit("pin", "--check")[0] == 0

    edited = file.read_text().replace("internal: true", "internal: false")
    _, output = init({"compose.seamkit.yaml": edited}, "--compose")
    assert "because it was edited" in output
    assert file.read_text() == edited
    assert "seamkit-internal differs from the configuration in: internal" in seamkit("pin", "--check")[1]


def test_the_users_compose_file_is_left_alone_and_keeps_its_names(init, project):
    own = "services: {redis: {image: redis}, mail: {image: mail}}\n"
    config = CONFIG + 'mail = { type = "compose", port = 25 }'
    _, output = init({"pyproject.toml": config, "docker-compose.yml": own}, "--compose")

    assert "include: [compose.seamkit.yaml]" in output.splitlines()
    assert "Note: mail has no profile" in output
    assert (project.root / "docker-compose.yml").read_text() == own
    assert not (project.root / "compose.yaml").exists()
    assert list(written(project)["services"])[2:] == ["seamkit-redis", "seamkit-redis-relay"]
    _, output = init({"docker-compose.yml": f"{own}include: [compose.seamkit.yaml]"}, "--compose")
    assert "include" not in output


def test_pin_carries_a_new_digest_into_the_file(init, project, seamkit, tmp_path):
    with running_registry(tmp_path) as registry:
        digest, image = registry.push_index("cache", "8"), f"{registry.address}/cache:8"
        _, output = init({"pyproject.toml": f'[tool.seamkit.services.redis]\nimage = "{image}"'}, "--compose")
        assert f"{image} has no digest" in output
        assert seamkit("pin", env=registry.docker_config())[0] == 0
    assert written(project)["services"]["redis"]["image"] == f"${{SEAMKIT_REDIS_IMAGE:-{image}@{digest}}}"
    assert seamkit("pin", "--check")[0] == 0
