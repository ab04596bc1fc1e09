"""Sphinx's settings for the manual. Its sources are the Markdown files of the whole repository."""

import re
import sys
from pathlib import Path
from unittest import mock

import tomllib
from pygments.lexers.rust import RustLexer
from sphinx.application import Sphinx

ROOT = Path(__file__).parents[2]

project = "trainyard"
release = tomllib.loads((ROOT / "Cargo.toml").read_text())["package"]["version"]

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/site/contents"
include_patterns = ["*.md", "docs/**", "data/*.md", "benches/peers/*.md", "python/examples/*.md"]
exclude_patterns = ["target", "**/target", ".git"]
myst_heading_anchors = 4
highlight_language = "text"

html_theme = "furo"
html_title = f"trainyard {release}"
html_show_copyright = False
html_extra_path = ["index.html"]

# The docstrings are read from the sources, which need not be built or installed for that.
sys.path.insert(0, str(ROOT / "python"))
autodoc_typehints = "description"
autodoc_member_order = "bysource"
default_role = "literal"
napoleon_use_ivar = True
with mock.patch("importlib.metadata.version", return_value=release):
    sys.modules["trainyard_torch._native"] = mock.MagicMock()
    import trainyard_torch  # noqa: F401


def hide_doctest_endings(_app: Sphinx, _page: str, source: list[str]) -> None:
    """Such a line only gives a Rust example its type of error, and rustdoc hides it too."""
    source[0] = re.sub(r"(?m)^# \S*Result::<\(\)>::Ok\(\(\)\)\n", "", source[0])


def setup(app: Sphinx) -> None:
    app.connect("source-read", hide_doctest_endings)
    for option in ("test_harness", "no_run", "ignore"):
        app.add_lexer(f"rust,{option}", RustLexer)
