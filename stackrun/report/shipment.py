"""Describe the card of a shipped ONNX file in sentences."""

from pathlib import Path
from typing import Any

from stackrun.errors import format_list
from stackrun.report.wording import format_metric_name, format_number, format_size


def describe_shipment(card: dict[str, Any], output_directory: Path) -> list[str]:
    metric, best, members = card["metric"], card["best"], card["members"]
    subject = card["result"] or "a new blend"
    subject += "" if members in ([], [subject]) else f", made of {format_list(members)}"
    lines = [f"Wrote {output_directory / 'model.onnx'}: {subject}."]
    if card["refitted"]:
        lines.append(
            f"To keep to the budget, it uses one fit on all training rows for {format_list(card['refitted'])}, "
            "instead of one fit for each fold."
        )
    lines.append(
        f"Its size is {format_size(card['bytes'])}. It predicts one row in {card['ms_per_row']:.2g} ms on this machine."
    )
    for part, title in (("cv", "cross-validated"), ("test", "test")):
        if card[part]:
            comparison = (
                ""
                if card["result"] == best["name"]
                else f", against {format_number(best[part][metric])} for {best['name']}"
            )
            lines.append(
                f"Its {title} {format_metric_name(metric)} is {format_number(card[part][metric])}{comparison}."
            )
    counts = [f"{count:,} {kind}" for kind, count in card["checked"]["rows"].items()]
    lines.append(f"It was checked against the run, and gave the same answers on {', '.join(counts)}.")
    if card["training_rows_in"]:
        lines.append(
            f"The file holds training rows, as part of {format_list(card['training_rows_in'])}. "
            "Share it only with people who may see the data."
        )
    if not card["takes_blanks"]:
        lines.append("The file cannot take missing values, because a model in it has `preprocess: none`.")
    card_path, example_path = output_directory / "model.json", output_directory / "example.py"
    return [*lines, f"{card_path} lists its inputs, and {example_path} shows how to call it."]
