"""Render one run as a self-contained HTML page."""

import base64
import io
import warnings
from importlib import resources

import jinja2
import matplotlib
from matplotlib.figure import Figure

from stackrun.config.document import to_yaml
from stackrun.report import text, wording
from stackrun.report.page.effects import Effects
from stackrun.report.page.overview import Overview
from stackrun.report.page.overview_plots import assign_class_colours, iter_overview_plots
from stackrun.report.page.plots import OutOfFoldValues, Plot, iter_technical_plots
from stackrun.runs.records import Importance

_STYLE = {
    "svg.fonttype": "none",  # the browser's fonts cover every script
    "text.parse_math": False,  # a $ in a name stays a $
    "font.size": 9,
    "font.sans-serif": ["Arial", "Liberation Sans", "Helvetica", "DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#b6bcc4",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef1",
    "legend.frameon": False,
}


def render_page(overview: Overview, out_of_fold: OutOfFoldValues, importance: Importance | None) -> str:
    report = overview.report
    effects = (
        Effects(overview.drivers, overview.target, assign_class_colours(overview))
        if overview.drivers and overview.drivers["columns"]
        else None
    )
    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)
    return template.render(
        report=report,
        overview=overview,
        effects=effects,
        overview_figures=[(plot, _render_data_url(plot)) for plot in iter_overview_plots(overview)],
        effect_figures=[(plot, _render_data_url(plot)) for plot in (effects.iter_plots() if effects else ())],
        description=text.describe_run(report),
        verdict=report["verdict"] and wording.describe_verdict(report["verdict"], report["metric"]),
        remarks=wording.list_remarks(report),
        ranking=text.build_ranking_table(report),
        technical_figures=[
            (plot, _render_data_url(plot)) for plot in iter_technical_plots(report, out_of_fold, importance)
        ],
        sections=list(text.iter_sections(report, importance)),
        config=to_yaml(report["config"]),
    )


def _render_data_url(plot: Plot) -> str:
    """Render `plot` as an SVG data URL. No script can run in an image."""
    svg = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(plot.size, layout="constrained")
        plot.draw(figure.subplots())
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
