"""Find the rows of a new file that a result was trained on. Uncertain findings are added to the file's notices."""

import numpy as np
import polars as pl

from stackrun.errors import Notice, format_count
from stackrun.inference.input_checks import MIN_ROW_COUNT, compute_log_likelihood_ratio
from stackrun.monitoring.row_digests import compute_group_digests
from stackrun.monitoring.scored_file import ScoredFile
from stackrun.monitoring.sketch_matching import GridMatches, match_grids
from stackrun.schema.cells import as_text, normalize_cells

_LOW_COLLISION_RATE = 0.05  # below this share of duplicates in training, a row that equals a training row is one
_MIN_LOG_RATIO = 5.0  # of the likelihoods, for a match rate to exceed chance


def find_training_rows(file: ScoredFile) -> np.ndarray:
    """Return a mask of the rows of `file` that its result was trained on."""
    training, digests, ids = file.training_digests, pl.Series(file.digests), file.predictor.get_ids(file.table)
    is_match = _is_in(digests, training["row"])
    duplicate_rate = float(training["row"].is_duplicated().to_numpy().mean())
    if ids is None:
        is_match |= _find_rounded_rows(file, ~is_match)
        if _are_matches_coincidental(file, is_match, duplicate_rate):
            text = (
                f"Rows often have equal values by chance ({duplicate_rate:.0%} of the training rows of {file.name}), "
                "so its training rows cannot be identified, and none is left out. Set dataset.id to identify them."
            )
            file.notices.append(Notice("unknown_overlap", text))
            return np.zeros(len(is_match), bool)
    else:
        ids, training_ids = normalize_cells(ids), normalize_cells(as_text(training["id"]))
        has_known_id = _is_in(ids, training_ids)
        is_certain = _is_in(digests.cast(pl.String) + " " + ids, training["row"].cast(pl.String) + " " + training_ids)
        is_certain |= _find_rounded_rows(file, has_known_id & ~is_certain, (ids, training_ids))
        is_match |= is_certain
        is_match |= _find_rounded_rows(file, ~is_match)
        if duplicate_rate and not _accept_matches_with_new_ids(file, is_match[~is_certain], duplicate_rate):
            is_match = is_certain
        if count := int(np.sum(has_known_id & ~is_match)):
            text = (
                f"The id of {format_count(count, 'row')} is among the training rows of {file.name}, with other values. "
                "Such rows are scored as new."
            )
            file.notices.append(Notice("known_ids", text))
    if "group" in training.columns and (groups := file.read_groups()) is not None:
        has_known_group = _is_in(pl.Series(compute_group_digests(groups)), training["group"].drop_nulls())
        if count := int(np.sum(has_known_group & ~is_match)):
            text = f"{file.name} trained on the group of {format_count(count, 'new row')}, so it may score too well."
            file.notices.append(Notice("known_groups", text))
    return is_match


def _find_rounded_rows(
    file: ScoredFile, is_candidate: np.ndarray, ids: tuple[pl.Series, pl.Series] | None = None
) -> np.ndarray:
    """Return a mask of the candidate rows that are a training row with fewer digits.

    With `ids`, those of the file and of the training rows, a match also needs the same id.
    """
    is_rounded, training = np.zeros(len(is_candidate), bool), file.training_digests
    if file.sketches is None or not is_candidate.any():
        return is_rounded
    new_ids, training_ids = np.zeros(len(is_candidate), np.uint64), np.zeros(len(training), np.uint64)
    if ids:
        new_ids, training_ids = (series.hash().to_numpy() for series in ids)
    is_distinct = pl.Series(training["row"].to_numpy() + training_ids).is_first_distinct().to_numpy()
    training_cells = (training["cell_digests"].to_numpy() + training_ids[:, None])[is_distinct]
    for tolerances in file.sketches.tolerances.swapaxes(0, 1):  # one for each assumption about number formats
        row_indices = np.flatnonzero(is_candidate & ~is_rounded & tolerances.any(axis=1))
        for matches in match_grids(file.sketches, tolerances, row_indices, new_ids, training_cells):
            is_rounded[matches.row_indices] = matches.is_match & _accept_grid_matches(file, matches)
    return is_rounded


def _accept_grid_matches(file: ScoredFile, matches: GridMatches) -> bool:
    """Return whether `matches` are training rows. Add a notice if rounding hides whether they are."""
    if matches.is_sparse:
        return True
    match_rate, collision_rate, row_count = matches.is_match.mean(), matches.collision_rate, len(matches.is_match)
    log_ratio = compute_log_likelihood_ratio(collision_rate, matches.sample_size, float(match_rate), row_count)
    exceeds_chance = bool(match_rate > collision_rate and log_ratio >= _MIN_LOG_RATIO)
    if collision_rate < _LOW_COLLISION_RATE:
        return exceeds_chance
    is_coarse_file = not matches.is_finest_grid and row_count >= max(MIN_ROW_COUNT, len(file.digests) / 4)
    if exceeds_chance or (is_coarse_file and file.predictor.get_ids(file.table) is None):
        text = (
            f"{file.table.source} is rounded too coarsely to identify all the rows that {file.name} trained on. "
            "If it has such rows, the scores are too good. Export the file with more digits."
        )
        file.notices.append(Notice("unknown_overlap", text))
    return False


def _accept_matches_with_new_ids(file: ScoredFile, is_match: np.ndarray, duplicate_rate: float) -> bool:
    """Return whether the rows that equal a training row, except for their id, are too many to be coincidences."""
    match_rate = int(is_match.sum()) / max(len(is_match), 1)
    log_ratio = compute_log_likelihood_ratio(duplicate_rate, len(file.training_digests), match_rate, len(is_match))
    if match_rate <= 2 * duplicate_rate or log_ratio < _MIN_LOG_RATIO:
        return False
    if duplicate_rate < _LOW_COLLISION_RATE:
        return True
    text = (
        f"{match_rate:.0%} of the rows with new ids have the values of a training row of {file.name}, where chance "
        f"would give about {duplicate_rate:.0%}. If they are training rows with other ids, the scores are too good."
    )
    file.notices.append(Notice("unknown_overlap", text))
    return False


def _are_matches_coincidental(file: ScoredFile, is_match: np.ndarray, duplicate_rate: float) -> bool:
    """Return whether the match rate is about `duplicate_rate`. A later row with a date cannot match by chance."""
    has_dates = "time" in file.metadata_columns or any(column.role == "date" for column in file.schema.feature_columns)
    if has_dates or duplicate_rate < _LOW_COLLISION_RATE or not is_match.any():
        return False
    match_rate = float(is_match.mean())
    log_ratio = compute_log_likelihood_ratio(duplicate_rate, len(file.training_digests), match_rate, len(is_match))
    return bool(log_ratio < _MIN_LOG_RATIO)


def _is_in(values: pl.Series, candidates: pl.Series) -> np.ndarray:
    return values.is_in(candidates.implode()).to_numpy(writable=True)
