"""HTML in which every string is text, unless it was built here."""

import html


class Markup(str):
    """Needs no escaping."""


def _escaped(part: str) -> str:
    if isinstance(part, Markup):
        return part
    # Controls could reorder the text around a name, and surrogates cannot be encoded.
    return html.escape("".join(x if x.isprintable() else ascii(x)[1:-1] for x in part))


def tag(name: str, /, *children: str, **attributes: object) -> Markup:
    """An attribute's underscores become hyphens, but for a last one, which is dropped."""
    settings = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(str(value))}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{settings}>{''.join(map(_escaped, children))}</{name}>")
