"""`stackrun ship`: choose what to ship, write it as one ONNX file, check that file, and describe it."""

from pathlib import Path
from typing import Any

from stackrun import runs
from stackrun.core.machine import count_usable_cores
from stackrun.deployment.compiled_graph import import_onnx_libraries
from stackrun.errors import Notice
from stackrun.schema.table import Table


def ship(
    run_directory: Path,
    out: Path,
    use: str | None,
    max_ms: float | None,
    max_mb: float | None,
    convertible: bool,
    data: Path | Table | None,
    jobs: int | None,
) -> tuple[dict[str, Any], list[Notice]]:
    """Write the files to the directory `out`, and return the model card and the warnings."""
    runs.reject_format_1(runs.read_report(run_directory), "`stackrun ship`")
    import_onnx_libraries()
    from stackrun.deployment.shipping.budgets import Budget
    from stackrun.deployment.shipping.output import write_shipment
    from stackrun.deployment.shipping.shipper import Shipper

    budget, shipper = Budget(max_ms, max_mb), Shipper(run_directory, data, count_usable_cores(jobs))
    return write_shipment(shipper, out, use, budget, convertible, data), shipper.notices
