"""From a `Graph` to findings, a plan and a report. Nothing here depends on a framework."""
