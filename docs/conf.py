"""Sphinx's settings for the site. The pages are Markdown that also reads well on its own."""

import anygpu

project, version = "anygpu", anygpu.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

myst_heading_anchors = 3
default_role = "literal"  # docstrings put code between single backticks

autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True

html_theme, html_title = "furo", "anygpu"
html_show_copyright = False


def setup(app):
    from pygments.lexers.graphics import HLSLShaderLexer

    app.add_lexer("slang", HLSLShaderLexer)
