import typer
from typer.testing import CliRunner

from seamkit.cli import build_app


def commands(command, words=()):
    yield words
    for word, below in getattr(command, "commands", {}).items():
        yield from commands(below, (*words, word))


def test_no_flag_is_shown_as_if_it_took_a_value():
    app = build_app()
    pages = {
        words: CliRunner().invoke(app, [*words, "--help"]).output
        for words in commands(typer.main.get_command(app))
    }
    assert all("Show this message" in page for page in pages.values())
    assert ("quarantine", "add") in pages
    assert [words for words, page in pages.items() if "<bool" in page or "BOOL" in page] == []
    assert "TYPE" in pages["init",]
