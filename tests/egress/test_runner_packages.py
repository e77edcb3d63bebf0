import json
import sys

from seamkit.config.project import Project
from seamkit.egress.runner import Packages, requirements


def install(site, name, source=None, installer="pip"):
    folder = site / f"{name}-1.0.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    (folder / "INSTALLER").write_text(f"{installer}\n")
    if source:
        (folder / "direct_url.json").write_text(json.dumps(source))


def test_only_what_came_from_an_index_is_asked_for_by_name(tmp_path, monkeypatch):
    site, root = tmp_path / "site", tmp_path / "my project"
    install(site, "seamkit")
    install(site, "plain")
    install(site, "app", {"url": root.as_uri(), "dir_info": {"editable": True}})
    install(site, "private", {"url": "https://git.test/p", "vcs_info": {"vcs": "git", "commit_id": "abc"}})
    install(site, "sibling", {"url": "file:///elsewhere", "dir_info": {}})
    install(site, "built", {"url": "file:///build/machine", "dir_info": {}}, installer="conda")

    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(site)])
        lines = sorted(requirements(root))

    assert lines == [
        f"--editable {root.as_uri()}",
        "built==1.0",
        "plain==1.0",
        "private @ git+https://git.test/p@abc",
        "sibling @ file:///elsewhere",
    ]


def test_packages_are_stale_once_their_inputs_change(tmp_path):
    project = Project.from_table(tmp_path, {})
    packages = Packages(project, "image")
    packages.venv.mkdir()
    assert not packages.are_current()
    packages.mark_installed()

    assert Packages(project, "image").are_current()
    assert not Packages(project, "another image").are_current()
    (tmp_path / "uv.lock").write_text("changed")
    assert not Packages(project, "image").are_current()
