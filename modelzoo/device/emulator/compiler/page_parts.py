"""The parts that the compile report's page and the plan's share."""

from html import escape

from modelzoo.device.emulator.compiler import report_text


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
