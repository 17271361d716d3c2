"""Reading a data set in RecBole's atomic files: tab-separated, with ``name:type`` headers."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from .data import DataError, Tables

COLUMN = re.compile(r"(.+):(token|token_seq|float|float_seq)")


def read_atomic_files(folder: Path, click_rating: float) -> Tables:
    """Read ``NAME.inter`` and, where they exist, ``NAME.user`` and ``NAME.item``."""
    if not folder.is_dir():
        raise DataError(f"{folder}: no such folder")
    found = sorted(folder.glob("*.inter"))
    if len(found) != 1:
        names = ", ".join(path.name for path in found) or "none"
        raise DataError(f"{folder}: expected one file like {folder.name}.inter, found {names}")
    events = _read_events(found[0], click_rating)
    return Tables(
        events,
        users=_read_features(found[0].with_suffix(".user"), events["user_id"]),
        items=_read_features(found[0].with_suffix(".item"), events["item_id"]),
        source=str(found[0]),
    )


def _read_events(path: Path, click_rating: float) -> pd.DataFrame:
    table, _ = _read_table(path, required=["user_id", "item_id"])
    if "label" in table:
        label = _numbers(path, table["label"])
        _refuse(path, table["label"], ~label.isin([0, 1]), "0 or 1")
        table["click"] = label == 1
    elif "rating" in table:
        table["click"] = _numbers(path, table["rating"]) >= click_rating
    else:
        raise DataError(f"{path}: the header has no column rating or label")
    if "timestamp" in table:
        table = table.iloc[_numbers(path, table["timestamp"]).argsort(kind="stable")]
    else:
        print(f"{path} has no column timestamp: taking its rows to be in order of time")
    return table[["user_id", "item_id", "click"]]


def _read_features(path: Path, used_ids: pd.Series) -> pd.DataFrame:
    key = str(used_ids.name)
    if not path.exists():
        print(f"{path} does not exist: {key} is the only feature of its side")
        return pd.DataFrame()
    table, types = _read_table(path, required=[key])
    _refuse(path, table[key], table[key].duplicated(), "each id once")
    unknown = used_ids[~used_ids.isin(table[key])].unique()
    if len(unknown) == used_ids.nunique():
        raise DataError(f"{path}: lists no {key} of the .inter file, such as {unknown[0]!r}")
    if len(unknown):
        print(f"{path} lacks {len(unknown)} ids, such as {unknown[0]!r}: they get no features")
    features = pd.DataFrame(index=table.index)
    for name, cells in table.drop(columns=key).items():
        if types[str(name)] == "token":
            features[name] = cells.str.split().str.join("_")  # one token, even of several words
        elif types[str(name)] == "token_seq":
            features[name] = cells
        elif types[str(name)] == "float":
            features[name] = _numbers(path, cells[cells != ""])
    return features.set_index(table[key]).sort_index(axis="columns")


def _read_table(path: Path, required: list[str]) -> tuple[pd.DataFrame, dict[str, str]]:
    """Return the cells as text, indexed by line number, and the type of each column."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            # Checked first, since a title or another separator would only confuse the parser.
            types = _parse_header(path, file.readline())
            file.seek(0)
            table = pd.read_csv(
                file, sep="\t", header=None, dtype=str, na_filter=False, skip_blank_lines=False
            )
    except UnicodeDecodeError as error:
        raise DataError(f"{path}: not UTF-8 text ({error})") from None
    except (OSError, pd.errors.ParserError) as error:
        raise DataError(f"{path}: {str(error).strip()}") from None
    table.index += 1
    table = table.iloc[1:].apply(lambda cells: cells.str.normalize("NFC").str.strip())
    for _, cells in table.iloc[:, len(types) :].items():
        _refuse(path, cells.rename("a cell under no header"), cells != "", "nothing")
    table = table.iloc[:, : len(types)].set_axis(list(types), axis="columns")
    table = table[(table != "").any(axis="columns")]
    if table.empty:
        raise DataError(f"{path}: no rows below the header")
    for _, cells in table.items():
        _refuse(path, cells, cells.str.contains("\n"), "one line (is a quote left open?)")
    for name in required:
        if name not in types:
            raise DataError(f"{path}: the header has no column {name}")
        _refuse(path, table[name], table[name] == "", "an id")
    return table, types


def _parse_header(path: Path, line: str) -> dict[str, str]:
    types: dict[str, str] = {}
    for field in line.rstrip().split("\t"):
        match = COLUMN.fullmatch(field.strip(' "').lower())
        if match is None or ":" in match[1]:
            raise DataError(
                f"{path}, line 1: found {field[:80]!r}, expected a header of tab-separated "
                "name:type columns, with the types token, token_seq, float or float_seq"
            )
        if match[1] in types:
            raise DataError(f"{path}, line 1: the header has the column {match[1]} twice")
        types[match[1]] = match[2]
    return types


def _numbers(path: Path, cells: pd.Series) -> pd.Series:
    numbers = pd.to_numeric(cells, errors="coerce")
    _refuse(path, cells, ~numbers.abs().lt(np.inf), "a number such as 3.5")
    return numbers


def _refuse(path: Path, cells: pd.Series, is_wrong: pd.Series, expected: str) -> None:
    if is_wrong.any():
        line, cell = next(iter(cells[is_wrong].items()))
        raise DataError(f"{path}, line {line}: {cells.name} is {cell[:80]!r}, expected {expected}")
