"""Write a shipment: a directory with model.onnx, its card and an example script."""

import json
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from stackrun import runs
from stackrun.deployment.parity import MismatchError, ParityResult
from stackrun.deployment.shipping.budgets import Budget, BudgetSearch
from stackrun.deployment.shipping.card import build_card
from stackrun.deployment.shipping.shipper import Shipment, Shipper
from stackrun.errors import InputError, Notice, StackrunError, format_list
from stackrun.onnx import NotConvertibleError
from stackrun.report.wording import format_metric_name, format_number
from stackrun.schema.table import Table

_MODEL_FILE, _CARD_FILE, _EXAMPLE_FILE = "model.onnx", "model.json", "example.py"


def write_shipment(
    shipper: Shipper,
    output_directory: Path,
    use: str | None,
    budget: Budget,
    convertible: bool,
    data: Path | Table | None,
) -> dict[str, Any]:
    """Return the card. Nothing is written unless the file passes the parity check."""
    _check_output_directory(output_directory)
    result = runs.get_result(shipper.report, use or "recommended")
    if result["leaky"]:
        raise InputError(f"{result['name']} is {result['note']}. Ship another result.")
    if budget or convertible:
        search = BudgetSearch(shipper, budget, use and result["name"])
        if (selected := search.find_best()) is None:
            raise search.build_error()
        shipper.notices += [
            Notice("left_out", f"{reason}. It was left out.") for reason in dict.fromkeys(search.excluded.values())
        ]
    else:
        selected = _build_named_shipment(shipper, result["name"])
    if shipper.schema.inputs:
        text = (
            "The file does not run your feature functions. It uses only columns that they left unchanged in training. "
            "If they change these columns for other values, use `stackrun serve` instead."
        )
        shipper.notices.append(Notice("features_left_out", text))
    card = build_card(shipper, *selected, data)
    contents = {
        _MODEL_FILE: selected[0].file.content,
        _CARD_FILE: (json.dumps(card, indent=1, ensure_ascii=False, allow_nan=False) + "\n").encode(),
        _EXAMPLE_FILE: Path(__file__).with_name(_EXAMPLE_FILE).read_bytes(),
    }
    with ExitStack() as files:  # no file is renamed until all are written
        for name, content in contents.items():
            (file := files.enter_context(runs.open_atomic(output_directory / name, create_parents=True))).write(content)
            file.flush()
    return card


def _check_output_directory(output_directory: Path) -> None:
    """Raise InputError if a file would be overwritten, unless it belongs to an earlier shipment."""
    with suppress(OSError, ValueError, TypeError):
        if "stackrun" in json.loads((output_directory / _CARD_FILE).read_bytes()):
            return
    for path in (output_directory / name for name in (_MODEL_FILE, _CARD_FILE, _EXAMPLE_FILE)):
        if path.exists():
            raise InputError(f"--out would overwrite {path}, which stackrun did not write. Choose another directory.")


def _build_named_shipment(shipper: Shipper, name: str) -> tuple[Shipment, ParityResult]:
    try:
        shipment = shipper.get_stored_shipment(name)
        return shipment, shipper.check_file(shipment.file)
    except (NotConvertibleError, MismatchError) as error:
        error_type = InputError if isinstance(error, NotConvertibleError) else StackrunError
        raise error_type(
            f"Cannot ship {name}. {error}. No file was written. {_describe_alternatives(shipper, name, error)}"
        ) from None


def _describe_alternatives(shipper: Shipper, name: str, error: NotConvertibleError | MismatchError) -> str:
    search, metric = BudgetSearch(shipper, Budget()), shipper.report["metric"]
    search.excluded[error.result or name] = str(error)
    serving_advice = f"`stackrun serve` can serve {name} as it is."
    with suppress(InputError):  # as when the run's scorer cannot be imported here
        if selected := search.find_best():
            shipment = selected[0]
            description = shipment.result or f"a blend of {format_list(shipper.list_members(shipment.file.graph))}"
            score = runs.get_score(shipper.results[name], "cv", metric)
            option = f"--use {shipment.result}" if shipment.result else "--convertible"
            return (
                f"The best that can be shipped is {description}, with a cross-validated {format_metric_name(metric)} "
                f"of {format_number(shipment.cv[metric])} against {format_number(score)}. "
                f"Ship it with {option}. Or {serving_advice}"
            )
    return serving_advice
