"""The templates, and what makes any text safe to put in them."""

import base64
import functools
import hashlib
import re
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from maxagent.evidence import describe_evidence, describe_speedup, time_source
from maxagent.leaderboard.descriptions import describe_workload, diagnosis_rows
from maxagent.leaderboard.escaping import without_controls
from maxagent.leaderboard.web import charts, migrations, table
from maxagent.leaderboard.web.diffs import side_by_side
from maxagent.migration.output import report_contents

STATIC = Path(__file__).with_name("static")
STYLE, SCRIPT = (Markup((STATIC / name).read_text(encoding="utf-8")) for name in ("style.css", "page.js"))

_BETWEEN_NAMES = re.compile(r"(?<=[(\[])|(?<=[.,=*/])(?![\d\s.,=*/])")


def render(template: str, **values: Any) -> Markup:
    """Render a template. Every text in it passes through `values["hide_paths"]`, if that is given."""
    return Markup(_templates().get_template(f"{template}.html").render(**values))


def warm_up() -> None:
    """Compile the templates and the lexer, or the first pages would wait for that."""
    for name in _templates().list_templates():
        _templates().get_template(name)
    side_by_side("", "pass")


def policy_hash(text: str) -> str:
    """The hash that admits an inline style or script in a Content-Security-Policy."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        finalize=_finalize,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        breakable=_breakable,
        dollars=lambda value: f"${value:.4f}" if 0 < value < 0.01 else f"${value:.2f}",
        figure=lambda value: f"{value:,.0f}" if value >= 1e4 else f"{value:.4g}",
        moment=lambda text: f"{datetime.fromisoformat(text):%Y-%m-%d %H:%M} UTC",
        speedup=describe_speedup,
        with_code=_with_code,
    )
    templates.globals.update(
        charts=charts,
        contents=report_contents,
        describe_evidence=describe_evidence,
        describe_workload=describe_workload,
        diagnosis_rows=diagnosis_rows,
        filters=table.FILTERS,
        finished=migrations.finished,
        time_source=time_source,
    )
    return templates


@jinja2.pass_context
def _finalize(context: jinja2.runtime.Context, value: Any) -> Any:
    """Clean each value that a template prints."""
    if type(value) is not str:  # `Markup`, its subclass, was cleaned when it was rendered.
        return value
    hide_paths = context.get("hide_paths")
    return without_controls(hide_paths(value) if hide_paths else value)


def _breakable(code: str) -> Markup:
    """A line of code that may wrap between names, even where it has no space."""
    return Markup("<wbr>").join(_BETWEEN_NAMES.split(without_controls(code)))


def _with_code(sentence: str) -> Markup:
    """One of maxagent's own sentences, with what it has between backticks set as code."""
    return Markup(re.sub("`(.+?)`", r"<code>\1</code>", str(escape(sentence))))
