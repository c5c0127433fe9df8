"""The frame of the pages that commands write. A page has no script and no outside file."""

from html import escape
from pathlib import Path


def document(title: str, ok: bool, facts: dict[str, str], sections: dict[str, str]) -> str:
    """The title and the facts are text. The sections are HTML already."""
    style = Path(__file__).with_name("page.css").read_text()
    summary = "".join(f"<dt>{escape(name)}</dt><dd>{escape(value)}</dd>" for name, value in facts.items() if value)
    body = "".join(
        f"<section><h2>{escape(name)}</h2>{content}</section>" for name, content in sections.items() if content
    )
    return (
        "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'>"
        f"<title>{escape(title)}</title><style>{style}</style>"
        f"<h1 class={'ok' if ok else 'error'}>{escape(title)}</h1><dl>{summary}</dl>{body}</html>\n"
    )


def table(heads: list[str], rows: list[list[str]], style: str = "") -> str:
    """Cells are HTML already."""
    head = "".join(f"<th>{escape(name)}" for name in heads)
    body = "".join("<tr>" + "".join(f"<td>{cell}" for cell in row) for row in rows)
    return f"<div class=scroll><table class='{style}'><thead><tr>{head}<tbody>{body}</table></div>"
