"""Sphinx's configuration for `make docs`. The pages stay plain Markdown, to be read in a checkout too."""

import re

from pygments.lexers.special import TextLexer

project = "seamkit"
extensions = ["myst_parser"]
html_theme = "furo"
html_title = project
html_show_copyright = False
html_copy_source = False
myst_heading_anchors = 3
smartquotes = False

_LINK_OUT_OF_THE_SITE = re.compile(r"\[([^\]]+)\]\(\.\./[^)]*\)")


def sidebar(index):
    """Make the sidebar from the index's own links and headings, so that pages are listed in one place."""
    for section in index.split("\n## ")[1:]:
        pages = "\n".join(re.findall(r"\]\(([\w/-]+)\.md\)", section))
        yield f"\n```{{toctree}}\n:hidden:\n:caption: {section.splitlines()[0]}\n\n{pages}\n```\n"


def prepare(app, name, source):
    if not name.startswith("reference/"):
        source[0] = _LINK_OUT_OF_THE_SITE.sub(r"\1", source[0])
    if name == "index":
        source[0] += "".join(sidebar(source[0]))


def setup(app):
    app.add_lexer("surql", TextLexer)
    app.connect("source-read", prepare)
