"""Check the user's functions on the training table: their outputs, their inputs, and row independence."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice

import numpy as np
import pandas as pd

from stackrun.config.specs import Config
from stackrun.errors import InputError, Notice
from stackrun.io.functions.chain import FunctionChain, find_differing_column, find_differing_rows, split_batch
from stackrun.io.functions.inputs import InputReader, infer_input_columns, partition_by_dtypes
from stackrun.io.functions.probes import Probe, generate_probes, group_columns
from stackrun.io.functions.replay import replay_chain
from stackrun.io.functions.runner import merge_columns
from stackrun.schema.definition import FEATURE_ROLES, Schema
from stackrun.schema.table import Table
from stackrun.user_code.functions import FeatureFunction

_SAMPLE_ROW_COUNT, _RANDOM_ROW_COUNT, _EDGE_ROW_COUNT = 300, 8, 40
_MAX_ATTEMPTS = 200
_PROBE_ROW_COUNT = 24
_PIPELINE_ADVICE = (
    "So a row would get one value in training and another when it is predicted. What must be learnt from the rows, "
    "such as a mean, a rank or a list of categories, belongs in a scikit-learn pipeline with `preprocess: frame`, "
    "which learns it inside each fold. Compute lags and running totals beforehand, as columns of the file."
)
_CLOCK_ADVICE = "Use a date from the row, or a constant such as pd.Timestamp('2025-01-01')."


@contextmanager
def _suppress_output() -> Iterator[None]:
    """Hide the prints and warnings of repeated calls, since the first call has shown them."""
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        yield


class FunctionChecker:
    """Applies the functions to the training table. `table` is the result."""

    def __init__(self, config: Config, functions: Sequence[FeatureFunction], raw: Table) -> None:
        spec = config.dataset
        target = raw.require_column(spec.target or "target", spec, "target")
        self.config, self.chain = config, FunctionChain(functions, target)
        self.id = spec.id and raw.require_column(spec.id, spec, "id")
        input_table = raw.select(name for name in raw.frame.columns if name != target)
        self.inputs, self.reading = infer_input_columns(input_table, spec)
        schema = Schema([], target, [], {"missing": spec.missing}, raw.separator)
        frame = InputReader(replace(schema, inputs=self.inputs, input_reading=self.reading)).read_table(input_table)
        (self.frame,) = partition_by_dtypes(frame, self.inputs)
        self.made_by: dict[str, str] = {}
        self.dropped_by: dict[str, str] = {}
        try:
            self.output = self._trace_changes(self.frame)
        except InputError as error:
            raise config.make_error(str(error), "features") from error.__cause__
        with _suppress_output(), suppress(InputError):
            self._trace_extreme_rows()
        self.made_by.pop(self.id or "", None)  # predictions carry the original id
        self.table = merge_columns(raw, {name: self.output[name] for name in self.output if name in self.made_by})

    def _trace_changes(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return the output for `frame`, and record the last function that changed or dropped each column."""
        for function, before, frame in self.chain.iter_steps(frame):  # noqa: B020
            changed = [name for name in frame if name not in before or not before[name].equals(frame[name])]
            self.made_by |= dict.fromkeys(changed, function.name)
            self.dropped_by |= {name: function.name for name in before if name not in frame}
        self.dropped_by = {
            name: dropper for name, dropper in self.dropped_by.items() if name in self.frame and name not in frame
        }
        return frame

    def _trace_extreme_rows(self) -> None:
        """Record a fillna() or a clip() that changes no training row."""
        for function, before, after in self.chain.iter_steps(self._build_extreme_rows(self._nullable_columns)):
            for name in (name for name in after if name in before and name in self.output):
                if find_differing_rows(before[name], after[name]).any():
                    self.made_by.setdefault(name, function.name)

    @cached_property
    def _sample(self) -> np.ndarray:
        return np.random.default_rng(0).permutation(len(self.frame))[:_SAMPLE_ROW_COUNT]

    @cached_property
    def _nullable_columns(self) -> set[str]:
        """The largest set of columns in which the functions accept missing values and outliers at the same time."""
        return _find_accepted_subset(
            list(self.frame), lambda names: self._accepts_rows(self._build_extreme_rows(names))
        )

    def _accepts_rows(self, rows: pd.DataFrame) -> bool:
        with suppress(InputError):
            self.chain(rows)
            return True
        return False

    def _build_extreme_rows(self, names: set[str]) -> pd.DataFrame:
        """Return the sample and three more rows, in which the columns `names` are very low, very high and missing."""
        selected, rows = [name for name in self.frame if name in names], self.frame.iloc[[*self._sample, 0, 0, 0]]
        numeric_names = rows[selected].select_dtypes("number", exclude="timedelta").columns
        dtypes = dict.fromkeys([*numeric_names, *rows[selected].select_dtypes("bool")], float)
        rows = rows.astype(dtypes).reset_index(drop=True)
        rows.loc[rows.index[-3:-1], numeric_names] = np.outer(
            [-1e3, 1e3], rows[numeric_names].abs().max().fillna(0) + 1
        )
        rows.loc[rows.index[-1:], selected] = None
        return rows

    @_suppress_output()
    def check_and_update_schema(self, schema: Schema) -> list[Notice]:
        """Check the columns that the run uses, and record the functions' outputs and inputs in `schema`."""
        for column in schema.columns:
            column.made_by = self.made_by.get(column.name, "") if column.name in self.output else ""
            if column.role == "dropped" and column.name in self.dropped_by:
                column.reason = f"{self.dropped_by[column.name]} drops it"
        feature_names = [column.name for column in schema.feature_columns]
        metadata_names = [
            column.name
            for column in schema.columns
            if column.made_by
            and (column.role in ("group", "weight", "fold") or column.is_among([self.config.dataset.time or ""]))
        ]
        checked_columns = list(dict.fromkeys(feature_names + metadata_names))
        notices = self._check_environment(checked_columns)
        self._check_row_independence(checked_columns)
        non_feature_names = [
            column.name for column in schema.columns if column.role not in FEATURE_ROLES and column.name in self.frame
        ]
        unread = self._find_unread_columns(non_feature_names, checked_columns)
        schema.inputs = [column for column in self.inputs if column.name not in unread]
        schema.input_reading, schema.verify_batches = self.reading, True
        return notices

    def _generate_probes(self, names: list[str]) -> Iterator[Probe]:
        return generate_probes(self.frame, self._sample[:_PROBE_ROW_COUNT], names)

    def _group_columns(self) -> list[list[str]]:
        """Return the sets of columns to probe. The last two show a fallback that needs several missing values."""
        nullable = [name for name in self.frame if name in self._nullable_columns]
        return [*group_columns(list(self.frame)), nullable, list(self.frame[nullable].select_dtypes("number"))]

    def _build_replay_rows(self) -> pd.DataFrame:
        """Return the sample, followed by the first rows of each probe that the functions accept in one batch."""
        sample = self.frame.iloc[self._sample]
        probes = (probe for names in self._group_columns() for probe in self._generate_probes(names))
        probe_rows = {str(index): probe.rows.head(4) for index, probe in enumerate(probes)}

        def concatenate_rows(keys: set[str]) -> pd.DataFrame:
            return pd.concat([sample, *map(probe_rows.get, sorted(keys))], ignore_index=True)

        accepted_keys = _find_accepted_subset(list(probe_rows), lambda keys: self._accepts_rows(concatenate_rows(keys)))
        return concatenate_rows(accepted_keys)

    def _check_environment(self, columns: list[str]) -> list[Notice]:
        """Raise InputError if `columns` depend on the clock or on the process. Return a notice for each file read."""
        sample = self._build_replay_rows()
        try:
            outputs, repeated = ([output for _, _, output in self.chain.iter_steps(sample)] for _ in range(2))
        except InputError:  # _check_row_independence reports a function that fails on a subset of the rows
            return []
        self._require_equal_outputs(
            outputs,
            repeated,
            columns,
            "is not repeatable: called twice on the same rows, it gave other values of {column!r}. "
            "Make each value depend on its row alone, with no random numbers, clock or counter.",
        )
        if not (replays := replay_chain(self.chain, sample, hash_seed=1)):
            return []
        if location := replays[0].numpy_clock_location:
            raise self.config.make_error(f"numpy.datetime64 reads the clock at {location}. {_CLOCK_ADVICE}", "features")
        self._require_equal_outputs(
            replays[0].outputs,
            replays[-1].outputs,
            columns,
            "reads the clock, or its module draws unseeded random numbers: imported and called at another system "
            f"time, it gave other values of {{column!r}}. {_CLOCK_ADVICE} Seed any random number generator.",
        )
        # This process may also differ because the caller has set a module's variables, which the run stores.
        if find_differing_column(
            outputs[-1], replays[0].outputs[-1], [name for name in columns if name in outputs[-1]]
        ):
            for replay in replay_chain(self.chain, sample, hash_seed=2)[:1]:
                self._require_equal_outputs(
                    replays[0].outputs,
                    replay.outputs,
                    columns,
                    "gives other values of {column!r} in each Python process, as hash() of a string and the order "
                    "of a set do. Use zlib.crc32(text.encode()) or sorted().",
                )
        return [
            Notice(
                "unsteady_feature",
                f"{function.name} reads the file {paths[0]} when it is called, so the run will need that file. "
                "Read it at the top of your module instead, and the run stores its content.",
            )
            for function, paths in zip(self.chain.functions, replays[0].opened_files, strict=True)
            if paths
        ]

    def _require_equal_outputs(
        self, expected: list[pd.DataFrame], actual: list[pd.DataFrame], columns: list[str], message: str
    ) -> None:
        """If the last frames differ in `columns`, raise `message` for the first function whose output differs."""
        if not find_differing_column(expected[-1], actual[-1], [name for name in columns if name in expected[-1]]):
            return
        for index, function in enumerate(self.chain.functions):
            names = sorted(expected[index], key=lambda name: name not in columns)
            if column := find_differing_column(expected[index], actual[index], names):
                raise self.config.make_error(f"{function.name} {message.format(column=column)}", "features", index)

    def _find_unread_columns(self, candidates: list[str], columns: list[str]) -> set[str]:
        """Return those of `candidates` that can be dropped without changing the output `columns`."""

        def is_output_unchanged(dropped: set[str], rows: np.ndarray | slice) -> bool:
            try:
                output = self.chain(self.frame.iloc[rows].drop(columns=list(dropped)))
            except InputError:
                return False
            return not find_differing_column(self.output.iloc[rows], output, columns)

        unread = _find_accepted_subset(candidates, lambda names: is_output_unchanged(names, self._sample))
        if not unread or is_output_unchanged(unread, slice(None)):
            return unread
        return _find_accepted_subset(candidates, lambda names: is_output_unchanged(names, slice(None)))

    def _check_row_independence(self, columns: list[str]) -> None:
        if not (problem := self._describe_row_dependence(self.chain, self.output, columns)):
            return
        functions = self.chain.functions
        for count in range(1, len(functions)):  # an earlier function may be the cause
            chain = replace(self.chain, functions=functions[:count])
            if earlier := self._describe_row_dependence(chain, output := chain(self.frame), list(output)):
                raise self.config.make_error(f"{functions[count - 1].name} {earlier}", "features", count - 1)
        raise self.config.make_error(f"{functions[-1].name} {problem}", "features", len(functions) - 1)

    def _describe_row_dependence(self, chain: FunctionChain, output: pd.DataFrame, columns: list[str]) -> str:
        """Return a message if the values of `columns` in a row depend on other rows, and otherwise ""."""
        try:
            rows = self._select_edge_rows(output)
            name = find_differing_column(output.iloc[self._sample], chain(self.frame.iloc[self._sample]), columns)
            name = name or find_differing_column(
                output.iloc[rows], _call_row_by_row(chain, self.frame.iloc[rows]), columns
            )
            for indices in split_batch(len(output)):
                name = name or find_differing_column(output.iloc[indices], chain(self.frame.iloc[indices]), columns)
        except InputError as error:
            return (
                "works on the whole file, but not on some of its rows alone, and a later file may have just one row. "
                f"{error} If it learns from the rows, make it a step of a pipeline with `preprocess: frame`."
            )
        name = name or self._run_probes(chain, columns)
        return name and f"gives a row values of {name!r} that depend on the other rows. {_PIPELINE_ADVICE}"

    def _run_probes(self, chain: FunctionChain, columns: list[str]) -> str:
        """Return one of `columns` whose values depend on the batch in rows with synthetic values, or ""."""
        column_groups = self._group_columns()
        for names in islice(column_groups, _MAX_ATTEMPTS):
            has_failed = False
            for probe in self._generate_probes(names):
                try:
                    if name := _find_batch_dependence(chain, probe, columns):
                        return name
                except InputError:  # the functions need not accept a value that no training row has
                    has_failed = True
            if has_failed and len(names) > 1:  # one column's error must not mask the other columns
                column_groups += [names[::2], names[1::2]]
        return ""

    def _select_edge_rows(self, output: pd.DataFrame) -> list[int]:
        """Return the indices of a few random rows, and of those that a fill, a clip or a count would affect."""
        rows: list[int] = []
        changed = [name for name in output if name in self.made_by]
        for name in (name for name in changed if name in self.frame):
            rows += np.flatnonzero(find_differing_rows(self.frame[name], output[name]))[:1].tolist()
        for name in changed:
            with suppress(TypeError):  # such as lists, which have no order
                codes, _ = pd.factorize(output[name], sort=True)
                frequencies = np.bincount(codes + 1)[codes + 1]
                rows += [int(frequencies.argmin()), int(codes.argmax()), int(codes.argmin())]
        is_missing = self.frame.isna()
        rows += is_missing.loc[:, is_missing.any()].idxmax().tolist()
        return list(
            dict.fromkeys([*list(dict.fromkeys(rows))[:_EDGE_ROW_COUNT], *self._sample[:_RANDOM_ROW_COUNT].tolist()])
        )


def _find_accepted_subset(names: list[str], is_accepted: Callable[[set[str]], bool]) -> set[str]:
    """Return a maximal subset of `names` that `is_accepted`, by trying all of them and then bisecting."""
    accepted, pending = set[str](), [names] if names else []
    for _ in range(_MAX_ATTEMPTS):
        if not pending:
            break
        if is_accepted(accepted.union(names := pending.pop(0))):
            accepted.update(names)
        elif len(names) > 1:
            pending += [names[: len(names) // 2], names[len(names) // 2 :]]
    return accepted


def _call_row_by_row(chain: FunctionChain, rows: pd.DataFrame) -> pd.DataFrame:
    return pd.concat([chain(rows.iloc[[row]]) for row in range(len(rows))])


def _find_batch_dependence(chain: FunctionChain, probe: Probe, columns: list[str]) -> str:
    """Return the first of `columns` whose values in `probe.rows` depend on the batch, or "".

    Raises InputError if the functions fail on the reference batch, in which each probe row follows its original.
    """

    def call_interleaved(*frames: pd.DataFrame) -> pd.DataFrame:
        batch = pd.concat(frames).sort_index(kind="stable").reset_index(drop=True)
        return chain(batch).iloc[len(frames) - 1 :: len(frames)]

    expected = call_interleaved(probe.original_rows, probe.rows)
    columns = [name for name in columns if name in expected]
    # A batch may fail for another reason than a dependence, such as `.str` on a column of missing values.
    with suppress(InputError):
        if name := find_differing_column(
            expected, call_interleaved(probe.constant_rows, probe.rows, probe.rows), columns
        ):
            return name
    with suppress(InputError):
        return find_differing_column(expected, chain(probe.rows), columns)
    return ""
