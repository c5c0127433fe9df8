"""The parts that the compile report's page and the plan's share. A page has no script and no outside file."""

from html import escape
from pathlib import Path

from modelzoo.device.emulator.compiler import report_text


def document(title: str, ok: bool, facts: dict[str, str], sections: dict[str, str]) -> str:
    """The title and the facts are text. The sections are HTML already."""
    style = Path(__file__).with_name("report.css").read_text()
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


def legend(colours: dict[str, str], note: str) -> str:
    keys = "".join(
        f"<span><i style='background:{colour}'></i>{escape(name)}</span>" for name, colour in colours.items()
    )
    return f"<p class=legend>{keys}</p><p class=quiet>{escape(note)}</p>"


def findings(report: report_text.ReportFields) -> str:
    blocks = []
    for finding, elsewhere in report_text.grouped_findings(report):
        parts = [f"<b>{finding['severity']}[{finding['code']}]</b> {escape(finding['message'])}"]
        for where, _, code in report_text.places_of(finding):
            parts.append(f"<div class=quiet>{escape(where)}</div>" + (f"<pre>{escape(code)}</pre>" if code else ""))
        details = {"Also at": elsewhere, "Params key": report_text.key_of(finding), "Fix": finding["fix"]}
        parts += [f"<div>{name}: {escape(text)}</div>" for name, text in details.items() if text]
        blocks.append(f"<div class='finding {finding['severity']}'>{''.join(parts)}</div>")
    return "".join(blocks)
