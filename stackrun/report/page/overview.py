"""The opening of the HTML report: what was predicted and how well, in non-technical words."""

from dataclasses import dataclass

import numpy as np

from stackrun.errors import format_count
from stackrun.report import wording
from stackrun.report.formatting import format_amount, format_percent, join_words, quote_label, to_date
from stackrun.report.page.cases import Cases
from stackrun.report.tables import Column
from stackrun.runs import Report, ResultRecord, get_baseline_result, get_interval, get_score
from stackrun.runs.records import Drivers, ScorePart

Headline = tuple[str, str]  # a formatted number, and its caption
TOP_SHARE = 0.2  # the share of the highest-scored cases for which the gain is quoted
_MAX_CLASSES = 30
_MIN_RELIABLE_CASES = 100


@dataclass(frozen=True)
class Overview:
    report: Report
    result: ResultRecord
    folds: Cases | None  # out-of-fold predictions; None for a leaky result
    test: Cases | None
    unit: str | None  # of a numeric target
    costs: np.ndarray | None  # (actual class, predicted class)
    drivers: Drivers | None
    omitted: list[str]  # what this run cannot show, and why

    @property
    def cases(self) -> Cases:
        """The cases that the text describes: the test rows, or else the out-of-fold predictions."""
        cases = self.test or self.folds
        assert cases is not None
        return cases

    @property
    def target(self) -> str:
        return self.report["data"]["target"]

    @property
    def classes(self) -> list[str]:
        return self.report["data"]["classes"]

    @property
    def positive(self) -> int:
        return self.report["data"]["positive"]

    @property
    def label(self) -> str:
        return quote_label(self.classes[self.positive])

    @property
    def threshold(self) -> float | None:
        """None for a result that does not decide by a probability threshold, such as a hard vote."""
        cases = self.cases
        if (threshold := self.result.get("threshold")) is not None:
            return threshold
        return 0.5 if (cases.predicted == cases.values.argmax(axis=1)).all() else None

    @property
    def has_dates(self) -> bool:
        time, columns = self.report["config"]["dataset"].get("time") or "", self.report["data"]["columns"]
        return any(column["role"] == "date" and column["name"].casefold() == time.casefold() for column in columns)

    @property
    def source_words(self) -> str:
        return "test cases" if self.test else "training cases"

    def describe_purpose(self) -> list[str]:
        data, cases = self.report["data"], self.cases
        feature_count = sum(column["role"] in ("number", "category", "date", "text") for column in data["columns"])
        training_sentence = (
            f"It learnt from {format_count(data['training_rows'], 'past case')}, "
            f"and reads {format_count(feature_count, 'column')} of each."
        )
        if not self.classes:
            low, high = (format_amount(cases.compute_quantile(cases.actual, level)) for level in (0.1, 0.9))
            return [
                f"The model predicts {self.target}{f', in {self.unit},' if self.unit else ''} for each case.",
                training_sentence,
                f"In 8 of 10 {self.source_words}, {self.target} was between {low} and {high}.",
            ]
        if len(self.classes) == 2:
            share = format_percent(cases.compute_mean(cases.actual == self.positive))
            return [
                f"For each case, the model gives the chance that {self.target} is {self.label}.",
                training_sentence,
                f"Of the {self.source_words}, {share} were {self.label}.",
            ]
        names = (
            join_words(list(map(quote_label, self.classes)), "or")
            if len(self.classes) <= 6
            else f"one of {len(self.classes)} values"
        )
        return [f"For each case, the model predicts whether {self.target} is {names}.", training_sentence]

    def describe_sample(self) -> str:
        """Describe the rows that the scores come from."""
        cases, dataset = self.cases, self.report["config"]["dataset"]
        count = format_count(len(cases), "case")
        if self.result["leaky"]:
            return f"These figures come from {count} that this result also learnt from, so they are too good."
        if not self.test:
            others = "earlier cases" if dataset.get("time") else "the other cases"
            text = (
                f"No cases with a known {self.target} were set aside. "
                f"These figures come from {count}, each predicted by a model that learnt only from {others}."
            )
        else:
            times = cases.times if self.has_dates else None
            span = "" if times is None else f", dated {to_date(times.min())} to {to_date(times.max())},"
            text = (
                f"These figures come from {count}{span} that were set aside as a test. "
                "The model never learnt from them."
            )
        if dataset.get("weight") and np.ptp(cases.weights):
            text += f" Each case counts by its {dataset['weight']}."
        return text + " So few cases give only a rough idea." * (len(cases) < _MIN_RELIABLE_CASES)

    def compute_constant_costs(self) -> list[float]:
        """Return the mean cost of always predicting each class."""
        costs = self.costs
        return [] if costs is None else [self.cases.compute_mean_cost(costs, code) for code in range(len(costs))]

    def describe_quality(self) -> tuple[list[Headline], list[str]]:
        describe = (
            self._describe_regression
            if not self.classes
            else self._describe_binary
            if len(self.classes) == 2
            else self._describe_multiclass
        )
        headlines, lines = describe()
        if (costs := self.costs) is not None:
            model_cost, constant_costs = (
                self.cases.compute_mean_cost(costs, self.cases.predicted),
                self.compute_constant_costs(),
            )
            cheapest = f"treating every case as {quote_label(self.classes[int(np.argmin(constant_costs))])}"
            headlines = [
                (
                    format_amount(model_cost),
                    f"is the cost per case, against {format_amount(min(constant_costs))} for {cheapest}",
                ),
                *headlines,
            ]
            lines.insert(
                0,
                f"Following the model costs {format_amount(model_cost)} per case. "
                f"Without it, the cheapest rule is {cheapest}, which costs {format_amount(min(constant_costs))}.",
            )
        return headlines, lines

    def _describe_regression(self) -> tuple[list[Headline], list[str]]:
        cases = self.cases
        errors = cases.predicted - cases.actual
        model_error, baseline_error, bias = (
            cases.compute_mean(values) or 0
            for values in (np.abs(errors), np.abs(cases.constant - cases.actual), errors)
        )
        median_error, error_90 = (format_amount(cases.compute_quantile(np.abs(errors), level)) for level in (0.5, 0.9))
        headlines = [
            (format_amount(model_error), f"is the average error in {self.target}"),
            (error_90, "is the error that 9 in 10 predictions stay within"),
        ]
        lines = [
            f"Half of the predictions are off by {median_error} or less.",
            f"Giving every case the same typical value would be off by {format_amount(baseline_error)} on average.",
        ]
        if baseline_error:
            change = "less" if model_error <= baseline_error else "more"
            headlines.append(
                (
                    format_percent(abs(1 - model_error / baseline_error)),
                    f"{change} error than giving every case the same value",
                )
            )
        if self.test and self.folds and self.folds.times is not None:
            earlier = self.folds.compute_mean(np.abs(self.folds.predicted - self.folds.actual)) or 0
            lines.append(
                f"In earlier periods, with less history to learn from, the average error was {format_amount(earlier)}."
            )
        if abs(bias) > model_error / 4:
            lines.append(
                f"The predictions run too {'high' if bias > 0 else 'low'}, by {format_amount(abs(bias))} on average."
            )
        return headlines, lines

    def _describe_binary(self) -> tuple[list[Headline], list[str]]:
        cases, label = self.cases, self.label
        is_actual, is_flagged = cases.actual == self.positive, cases.predicted == self.positive
        recall, precision = cases.compute_mean(is_flagged, is_actual), cases.compute_mean(is_actual, is_flagged)
        if recall is None:
            return [], [f"None of these cases was {label}, so they cannot show how well the model finds such cases."]
        top_gain = float(cases.compute_gains(self.positive, np.array([TOP_SHARE]))[0])
        headlines = [
            (
                format_percent(top_gain),
                f"of the {label} cases are among the {format_percent(TOP_SHARE)} that it rates most likely",
            )
        ]
        lines = [
            f"Starting with the {format_percent(TOP_SHARE)} of cases that it rates most likely finds "
            f"{top_gain / TOP_SHARE:.1f} times as many {label} cases as picking at random."
        ]
        rule = "" if self.threshold is None else f" when its chance is above {format_percent(self.threshold)}"
        if precision is None:
            return headlines, [*lines, f"A case is flagged as {label}{rule}, and none of these cases was flagged."]
        headlines += [
            (format_percent(recall), f"of the {label} cases are flagged"),
            (format_percent(precision), f"of the flagged cases really are {label}"),
        ]
        flagged_share = format_percent(cases.compute_mean(is_flagged))
        return headlines, [*lines, f"A case is flagged as {label}{rule}. That flags {flagged_share} of all cases."]

    def _describe_multiclass(self) -> tuple[list[Headline], list[str]]:
        cases, training_cases = self.cases, self.folds or self.cases
        majority_class = int(np.bincount(training_cases.actual.clip(0), training_cases.weights).argmax())
        accuracy, baseline_accuracy = (
            format_percent(cases.compute_mean(cases.predicted == cases.actual)),
            format_percent(cases.compute_mean(cases.actual == majority_class)),
        )
        name = quote_label(self.classes[majority_class])
        headlines = [
            (accuracy, "of its answers are right"),
            (baseline_accuracy, f"would be right by always answering {name}"),
        ]
        lines = []
        recalls = {
            code: recall
            for code in range(len(self.classes))
            if (recall := cases.compute_mean(cases.predicted == code, cases.actual == code)) is not None
        }
        if len(set(recalls.values())) > 1:
            easy, hard = (choose(recalls, key=lambda code: recalls[code]) for choose in (max, min))
            easiest, hardest = quote_label(self.classes[easy]), quote_label(self.classes[hard])
            headlines.append((format_percent(recalls[hard]), f"of the hardest kind, {hardest}, are found"))
            lines.append(
                f"It finds {format_percent(recalls[easy])} of the {easiest} cases, "
                f"and {format_percent(recalls[hard])} of the {hardest} cases."
            )
        return headlines, lines

    def build_class_table(self) -> tuple[list[Column], list[list[str]]] | None:
        if len(self.classes) < 3:
            return None
        cases, rows = self.cases, []
        sizes = np.bincount(cases.actual[cases.actual >= 0], minlength=len(self.classes))
        for code in np.argsort(-sizes, kind="stable")[:_MAX_CLASSES]:
            is_actual, is_predicted = cases.actual == code, cases.predicted == code
            rows.append(
                [
                    self.classes[code],
                    f"{sizes[code]:,}",
                    format_percent(cases.compute_mean(is_predicted, is_actual)),
                    format_percent(cases.compute_mean(is_actual, is_predicted)),
                ]
            )
        return [
            Column(self.target, True),
            Column("Cases"),
            Column("Found by the model"),
            Column("Right when it gives this answer"),
        ], rows

    def list_cautions(self) -> list[str]:
        report, lines = self.report, []
        if not self._is_better_than_constant():
            lines.append(
                "The model is not clearly better than giving every case the same answer. Do not rely on it yet."
            )
        if self._is_worse_on_test():
            lines.append(
                "The model did clearly worse on the test cases than on the training cases. "
                "Expect the test figures, or worse."
            )
        if report["failures"]:
            lines.append("Some of the models that were to be tried failed, so a better one may have been missed.")
        if count := len(report["warnings"]):
            lines.append(f"The analysis raised {format_count(count, 'warning')}, listed in the technical part below.")
        return lines

    def _is_better_than_constant(self) -> bool:
        if self.report["verdict"] and self.result["name"] == self.report["best"]:
            return self.report["verdict"]["beats_constant"]
        metric = self.report["metric"]
        bounds = get_interval(self.result, "cv", metric)
        baseline_score = get_score(get_baseline_result(self.report), "cv", metric)
        if bounds is None or baseline_score is None:
            return True
        return bounds[0] > baseline_score if self.report["greater_is_better"] else bounds[1] < baseline_score

    def _is_worse_on_test(self) -> bool:
        cv, test = (get_interval(self.result, part, self.report["metric"]) for part in ("cv", "test"))
        if cv is None or test is None:
            return False
        return test[1] < cv[0] if self.report["greater_is_better"] else test[0] > cv[1]

    def describe_scores(self) -> str:
        metric = self.report["metric"]
        parts: dict[ScorePart, str] = {"test": "on the test rows", "cv": "in cross-validation"}
        scores = [
            f"{wording.format_number(value)} {words} (95% interval "
            f"{wording.format_interval(get_interval(self.result, part, metric))})"
            for part, words in parts.items()
            if (value := get_score(self.result, part, metric)) is not None
        ]
        return (
            f"The part above describes {self.result['name']}. "
            f"Its {wording.format_metric_name(metric)} is {join_words(scores) or 'undefined'}."
        )
