"""The Python API: fit a config, or open a stored run."""

import html
import io
import os
import time
import warnings
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stackrun import runs
from stackrun.errors import InputError, Notice
from stackrun.report import text, wording
from stackrun.report.notebook import show_notebook_progress
from stackrun.runs.records import Verdict

# Opening a run and reading its results imports no numeric library, so each method imports what it needs.
if TYPE_CHECKING:
    import numpy as np
    import polars as pl

    from stackrun.conformal.calibration import ConformalPredictor
    from stackrun.core.predictions import Predictions
    from stackrun.deployment.mlflow_logging import LoggedModel
    from stackrun.inference.predictor import Predictor
    from stackrun.schema.definition import Schema
    from stackrun.schema.table import Table

StrPath = str | os.PathLike[str]


def fit(
    config: StrPath | Mapping[str, Any],
    data: Any = None,
    *,
    test: Any = None,
    runs_dir: StrPath = "runs",
    jobs: int | None = None,
    cache: bool = True,
) -> "Run":
    """Run an experiment, as `stackrun fit` does.

    `data` and `test` are pandas or polars frames that replace dataset.path and dataset.test_path.
    """
    start_time = time.monotonic()
    from stackrun.config.loading import load_config, parse_config
    from stackrun.io.frames import convert_to_table
    from stackrun.user_code.importing import enable_user_imports, register_objects
    from stackrun.workflow.experiment import Options, run_experiment

    _check_numbers(Integral, jobs=jobs)
    parsed_config = parse_config(config) if isinstance(config, Mapping) else load_config(Path(config))
    if data is not None:
        parsed_config.dataset.path = parsed_config.dataset.builtin = None
    if test is not None:
        parsed_config.dataset.test_path, parsed_config.dataset.test_size = None, 0
    table = None if data is None else convert_to_table(data)
    test_table = None if test is None else replace(convert_to_table(test), source="the test frame")
    notices: list[Notice] = []
    import_directory = Path.cwd() if isinstance(config, Mapping) else Path(config).parent
    with (
        enable_user_imports(import_directory),
        register_objects(parsed_config.objects),
        show_notebook_progress(start_time) as progress,
    ):
        options = Options(Path(runs_dir), jobs, cache, progress=progress, warn=notices.append)
        report = run_experiment(parsed_config, options, start_time, table, test_table)
    failures = [
        Notice("incomplete_run", f"The run is incomplete: {name} {reason}")
        for name, reason in report["failures"].items()
    ]
    for warning in notices + failures:
        warnings.warn(warning, stacklevel=2)
    return Run(Path(report["run_dir"]))


def load(run: StrPath = "latest", *, runs_dir: StrPath = "runs") -> "Run":
    """Open a run by its directory, its name, or `latest`."""
    return Run(runs.find_run(Path(run), Path(runs_dir)))


def _to_path_or_table(data: Any) -> "Path | Table":
    from stackrun.io.frames import convert_to_table
    from stackrun.io.records import as_records

    if isinstance(data, str | os.PathLike):
        return Path(data)
    if (records := as_records(data)) is not None:
        names = dict.fromkeys(name for record in records for name in record)
        data = {name: [record.get(name) for record in records] for name in names}
    return convert_to_table(data)


def _to_input(predictor: "Predictor", data: Any) -> "Path | Table":
    """Like `_to_path_or_table`, but records stay independent of each other."""
    from stackrun.io.records import as_records

    records = as_records(data)
    return _to_path_or_table(data) if records is None else predictor.convert_records(records)


def _check_numbers(number_type: type, *, allow_none: bool = True, **arguments: object) -> None:
    """Raise InputError if an argument is not an instance of `number_type`, which is `Real` or `Integral`."""
    for name, value in arguments.items():
        if isinstance(value, bool) or not (isinstance(value, number_type) or (allow_none and value is None)):
            expected = "an integer" if number_type is Integral else "a number"
            raise InputError(f"{name} must be {expected}, not {value!r:.60} ({type(value).__name__}).")


def _to_paths(members: Mapping[str, StrPath] | None) -> dict[str, Path]:
    return {member: Path(path) for member, path in (members or {}).items()}


def _emit_warnings(notices: list[Notice], depth: int = 1) -> None:
    """Emit `notices` at the user's line, which is `depth` frames above the caller."""
    for notice in notices:
        warnings.warn(notice, stacklevel=2 + depth)


class Run:
    """A stored run. Its results are read without unpickling; only predicting loads models."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.report = runs.read_report(folder)
        self._predictors: dict[str, Predictor] = {}
        self._conformal: ConformalPredictor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_predictors": {}}  # they hold locks

    @property
    def best(self) -> str:
        return self.report["best"]

    @property
    def recommended(self) -> str:
        """The result to ship: the cheapest to run that is as good as `best`."""
        return self.report["recommended"]

    @property
    def verdict(self) -> Verdict | None:
        return self.report["verdict"]

    @property
    def classes(self) -> list[str]:
        """The labels as written in the data, in the order of `predict_proba`'s columns."""
        return self.report["data"]["classes"]

    @property
    def table(self) -> "pl.DataFrame":
        """A row for each result, best first, with its scores by the run's metric."""
        import polars as pl

        metric = self.report["metric"]
        keys = ["difference", "ranked", "leaky", "fit_seconds", "predict_ms", "bytes"]
        keys += ["threshold"] * any("threshold" in result for result in self.report["results"])
        return pl.DataFrame(
            {"name": result["name"], "kind": result["kind"]}
            | {part: runs.get_score(result, part, metric) for part in ("cv", "test")}
            | {key: result.get(key) for key in keys}
            for result in self.report["results"]
        )

    @property
    def out_of_fold(self) -> "pl.DataFrame":
        """Each training row's id, fold and target, and every result's prediction of it."""
        from stackrun.inference.prediction_tables import OUT_OF_FOLD_FILE, read_stored_table

        return read_stored_table(self.folder / OUT_OF_FOLD_FILE)

    def predict(
        self,
        data: Any,
        use: str | None = None,
        members: Mapping[str, StrPath] | None = None,
        *,
        threshold: float | None = None,
    ) -> "np.ndarray":
        """Predict in the target's type, for a data frame, a file, a record or a list of records.

        `members` maps external models to their prediction files. With two classes, `threshold` is the probability from
        which the positive one is predicted.
        """
        from stackrun.inference.prediction_tables import to_target_type

        _check_numbers(Real, threshold=threshold)
        return to_target_type(*self._predict(self._get_predictor(use, members).apply_threshold(threshold), data))

    def predict_proba(
        self, data: Any, use: str | None = None, members: Mapping[str, StrPath] | None = None
    ) -> "np.ndarray":
        if not self.classes:
            raise InputError("predict_proba needs classes, and this run is a regression.")
        return self._predict(self._get_predictor(use, members), data)[0].values

    def predict_interval(
        self,
        data: Any,
        level: float = 0.9,
        use: str | None = None,
        members: Mapping[str, StrPath] | None = None,
        *,
        threshold: float | None = None,
    ) -> "pl.DataFrame":
        """Return the columns of `predict --interval`: the prediction, with `lower` and `upper` or a `set` of labels."""
        _check_numbers(Real, allow_none=False, level=level)
        _check_numbers(Real, threshold=threshold)
        return self._predict_table(self._get_predictor(use, members).apply_threshold(threshold), data, False, level)

    def predict_frame(
        self,
        data: Any,
        use: str | None = None,
        members: Mapping[str, StrPath] | None = None,
        *,
        interval: float | None = None,
        threshold: float | None = None,
    ) -> Any:
        """Return the columns of `predict --proba`: as pandas with the same index for pandas, and else as polars."""
        from stackrun.inference.output_frames import to_input_frame_type

        _check_numbers(Real, interval=interval, threshold=threshold)
        predictor = self._get_predictor(use, members).apply_threshold(threshold)
        return to_input_frame_type(
            data, self._predict_table(predictor, data, bool(self.classes), interval), predictor.schema
        )

    def _predict_table(self, predictor: "Predictor", data: Any, proba: bool, level: float | None) -> "pl.DataFrame":
        import polars as pl

        intervals = None if level is None else self._get_conformal_predictor(predictor.result, level)
        extra_columns = intervals.predict_columns if intervals else None
        session = predictor.start_session()
        table = pl.concat(session.iter_prediction_tables(_to_input(predictor, data), proba, True, extra_columns))
        _emit_warnings(session.collect_notices() + (intervals.notices if intervals else []), depth=2)
        return table

    def explain(
        self, data: Any, top: int | None = None, use: str | None = None, background: Any = None, effort: int = 1
    ) -> "pl.DataFrame":
        """Return the columns of `stackrun explain`. `background`, a frame or a file, replaces the training file."""
        import polars as pl

        from stackrun.explanation.background import choose_background
        from stackrun.explanation.explainer import Explainer, reject_prediction_files

        _check_numbers(Integral, top=top)
        _check_numbers(Integral, allow_none=False, effort=effort)
        with reject_prediction_files():
            predictor = self._get_predictor(use)
        rows = choose_background(predictor, None if background is None else _to_path_or_table(background))
        explainer, session = Explainer(predictor, rows, effort), predictor.start_session()
        table = pl.concat(explainer.iter_tables(session.predict_chunks(_to_input(predictor, data)), top, True))
        _emit_warnings(session.collect_notices())
        return table

    def score(
        self,
        data: Any,
        against: "Run | StrPath | None" = None,
        use: str | None = None,
        *,
        against_use: str | None = None,
        metric: str | None = None,
        members: Mapping[str, StrPath] | None = None,
    ) -> dict[str, Any]:
        """Return the output of `score --json` for a frame or a file.

        `against` is a run, its directory, or the name of a run in the same runs directory.
        """
        from stackrun.core.machine import count_usable_cores
        from stackrun.monitoring.scoring import ScoreRequest, score_run

        other = against if against is None or isinstance(against, Run) else load(against, runs_dir=self.folder.parent)
        request = ScoreRequest(
            self.folder,
            _to_path_or_table(data),
            use,
            other.folder if other else None,
            against_use,
            metric,
            _to_paths(members),
        )
        scores, notices = score_run(request, count_usable_cores(None))
        _emit_warnings(notices)
        return scores

    def _predict(self, predictor: "Predictor", data: Any) -> "tuple[Predictions, Schema]":
        from stackrun.core.predictions import concatenate

        session = predictor.start_session()
        predictions = concatenate([chunk.predictions for chunk in session.predict_chunks(_to_input(predictor, data))])
        _emit_warnings(session.collect_notices(), depth=2)
        return predictions, predictor.schema

    def _get_predictor(
        self, use: str | None, members: Mapping[str, StrPath] | None = None, jobs: int | None = None
    ) -> "Predictor":
        """Return a cached predictor, or a new one for `jobs` or for `members`, whose files may have changed."""
        from stackrun.core.machine import count_usable_cores
        from stackrun.inference.predictor import Predictor

        name = runs.get_result(self.report, use)["name"]
        if members or jobs:
            return Predictor(self.folder, name, count_usable_cores(jobs), _to_paths(members))
        if name not in self._predictors:
            self._predictors[name] = Predictor(self.folder, name, count_usable_cores(None))
        return self._predictors[name]

    def _get_conformal_predictor(self, result: runs.ResultRecord, level: float) -> "ConformalPredictor":
        from stackrun.conformal.calibration import ConformalPredictor

        conformal = self._conformal  # another thread may replace it
        if conformal is None or (conformal.result_name, conformal.level) != (result["name"], level):
            self._conformal = conformal = ConformalPredictor(self.folder, self.report, result, level)
        return conformal

    def ship(
        self,
        out: StrPath,
        use: str | None = None,
        *,
        max_ms: float | None = None,
        max_mb: float | None = None,
        convertible: bool = False,
        data: Any = None,
        jobs: int | None = None,
    ) -> dict[str, Any]:
        """Write one ONNX file, as `stackrun ship` does, and return its card. `data` has rows to check it on."""
        from stackrun.deployment.shipping import ship

        _check_numbers(Real, max_ms=max_ms, max_mb=max_mb)
        _check_numbers(Integral, jobs=jobs)
        rows = None if data is None else _to_path_or_table(data)
        card, notices = ship(self.folder, Path(out), use, max_ms, max_mb, convertible, rows, jobs)
        _emit_warnings(notices)
        return card

    def serve(
        self,
        host: str = "127.0.0.1",
        port: int = 8000,
        use: str = "recommended",
        members: Mapping[str, StrPath] | None = None,
        jobs: int | None = None,
    ) -> None:
        """Serve HTTP requests, as `stackrun serve` does, until Ctrl-C or SIGTERM."""
        from stackrun.deployment.serving import serve

        _check_numbers(Integral, allow_none=False, port=port)
        _check_numbers(Integral, jobs=jobs)
        serve(self._get_predictor(use, members, jobs), host, port)

    def export_mlflow(self, use: str = "recommended") -> "LoggedModel":
        """Log the run to MLflow's tracking URI, with the result `use` as its model."""
        from stackrun.deployment.mlflow_logging import log_run

        logged = log_run(self._get_predictor(use), self._render_page)
        _emit_warnings(list(logged.notices))
        return logged

    def export(self, folder: StrPath) -> list[Path]:
        """Write the folds, and each result's out-of-fold and test predictions, as CSV files."""
        from stackrun.inference.prediction_tables import build_export_tables

        paths = []
        for name, table in build_export_tables(self.folder, self.report).items():
            paths.append(Path(folder) / name)
            with runs.open_atomic(paths[-1], create_parents=True) as file:
                file.write(table.write_csv().encode())
        return paths

    def migrate(self, runs_dir: StrPath | None = None) -> "Run":
        """Write this run in the current format, by default beside itself. A run of that format is returned as it is."""
        from stackrun.deployment.migration import migrate_run

        directory, notices = migrate_run(self.folder, self.folder.parent if runs_dir is None else Path(runs_dir))
        _emit_warnings(notices)
        return Run(directory)

    def write_html(self, importance: bool = False, use: str | None = None) -> Path:
        """Write report.html into the run. `importance` also loads the models, and reads the data again."""
        page = self._render_page(importance, use)
        with runs.open_atomic(self.folder / "report.html") as file:
            file.write(page.encode())
        return self.folder / "report.html"

    def _render_page(self, importance: bool = False, use: str | None = None) -> str:
        from stackrun.workflow.reporting import render_run_page

        return render_run_page(self.folder, self.report, importance, use)

    def __repr__(self) -> str:
        return f"{self.folder.name}\n{text.format_summary(self.report, 100)}"

    def _repr_html_(self) -> str:
        columns, rows = text.build_ranking_table(self.report)
        buffer = io.StringIO()
        buffer.write(f"<p><b>{html.escape(self.folder.name)}</b></p><table>")
        for tag, cells in [("th", [column.title for column in columns]), *(("td", row) for row in rows)]:
            buffer.write("<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>")
        buffer.write("</table>" + "".join(f"<p>{html.escape(line)}</p>" for line in wording.list_findings(self.report)))
        return buffer.getvalue()
