"""The example's reader gives the right tables for files as people save them, or says why not."""

import pandas as pd
import pytest
import torch

from examples.dlrm.atomic_files import read_atomic_files
from examples.dlrm.data import ClickData, DataError, Tables

FILES = {
    "inter": "user_id:token\titem_id:token\trating:float\ttimestamp:float\n"
    "NA\t7\t4\t30\n007\t8\t3.5\t10\nNA\t8\t5\t20\n",
    "user": "user_id:token\tcity:token\tincome:float\nNA\tSão Paulo\t1.5\n007\tOslo\t\n",
    "item": "item_id:token\tgenres:token_seq\tvector:float_seq\n7\tWar Drama\t1 2\n8\t\t3 4\n",
}


def read(folder, **changed):
    for suffix, text in (FILES | changed).items():
        if text is not None:
            (folder / f"shop.{suffix}").write_bytes(text.encode() if type(text) is str else text)
    return read_atomic_files(folder, click_rating=4)


def each_row(change):
    return lambda text: "".join("\t".join(change(r.split("\t"))) + "\n" for r in text.splitlines())


SAME_DATA = {
    "plain": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no final line end": lambda text: text[:-1],
    "byte-order mark": lambda text: "\ufeff" + text,
    "empty rows": lambda text: text.replace("\n", "\n\n \n\t\t\n"),
    "header in capitals": lambda text: text.replace("_id:token", "_ID:Token"),
    "accents as separate characters": lambda text: text.replace("ã", "a\u0303"),
    "no-break space": lambda text: text.replace("o P", "o\u00a0P"),
    "trailing tabs": each_row(lambda cells: [*cells, ""]),
    "quoted": each_row(lambda cells: [f'"{cell}"' for cell in cells]),
    "spaces": each_row(lambda cells: [f" {cell} " for cell in cells]),
    "column order": each_row(reversed),
}


@pytest.mark.parametrize("form", SAME_DATA)
def test_reads_files_however_they_were_saved(tmp_path, form):
    tables = read(tmp_path, **{suffix: SAME_DATA[form](text) for suffix, text in FILES.items()})
    assert tables.events.values.tolist() == [["007", "8", 0], ["NA", "8", 1], ["NA", "7", 1]]
    assert list(tables.users) == ["city", "income"]
    assert tables.users["city"].to_dict() == {"NA": "São_Paulo", "007": "Oslo"}
    assert tables.users["income"].dropna().to_dict() == {"NA": 1.5}
    assert tables.items.to_dict() == {"genres": {"7": "War Drama", "8": ""}}


@pytest.mark.parametrize(
    ("suffix", "old", "new", "message"),
    [
        ("inter", "\t", ",", r", line 1: found 'user_id:token,item.*tab-separated"),
        ("user", "\t", ";", r", line 1: found 'user_id:token;city.*tab-separated"),
        ("item", "item_id", "Films\nitem_id", r", line 1: found 'Films', expected a header"),
        ("item", "genres:token_seq", "genres", r", line 1: found 'genres'"),
        ("item", "genres", "vector", r", line 1: the header has the column vector twice"),
        ("inter", "item_id", "film", r": the header has no column item_id"),
        ("inter", "rating", "stars", r": the header has no column rating or label"),
        ("inter", "rating", "label", r", line 2: label is '4', expected 0 or 1"),
        ("inter", "3.5", "3,5", r", line 3: rating is '3,5', expected a number"),
        ("inter", "\t20", "", r", line 4: timestamp is '', expected a number"),
        ("inter", "007", "\n", r", line 4: user_id is '', expected an id"),
        ("inter", "\t10", "\t10\t1", r": .*Expected 4 fields in line 3, saw 5"),
        ("user", "float\nNA", "float\t\nNA\t", r", line 2: a cell under no header is '1.5'"),
        ("user", "1.5", "inf", r", line 2: income is 'inf', expected a number"),
        ("user", "007", "NA", r", line 3: user_id is 'NA', expected each id once"),
        ("item", "War Drama\t1 2\n8\t", '"War\t1 2\n8\t12"', r", line 2: .*quote left open"),
        ("item", "\n7\tWar Drama\t1 2\n8", "\n7.0\t\t\n8.0", r": lists no item_id.*such as '8'"),
        ("item", "7\tWar Drama\t1 2\n8\t\t3 4\n", "", r": no rows below the header"),
        ("item", FILES["item"], "", r", line 1: found '', expected a header"),
    ],
)
def test_names_the_file_and_the_cause(tmp_path, suffix, old, new, message):
    with pytest.raises(DataError, match=rf"shop\.{suffix}{message}"):
        read(tmp_path, **{suffix: FILES[suffix].replace(old, new)})


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_refuses_other_encodings(tmp_path, encoding):
    with pytest.raises(DataError, match=r"shop\.user: not UTF-8"):
        read(tmp_path, user=FILES["user"].encode(encoding))


def test_names_what_is_missing(tmp_path):
    with pytest.raises(DataError, match="absent: no such folder"):
        read_atomic_files(tmp_path / "absent", click_rating=4)
    with pytest.raises(DataError, match=rf"{tmp_path.name}\.inter, found none"):
        read(tmp_path, inter=None)


def test_says_what_it_does_without(tmp_path, capsys):
    inter = "user_id:token\titem_id:token\tlabel:float\nb\t7\t1\na\t9\t0\n"
    tables = read(tmp_path, inter=inter, user=None)
    assert tables.events.values.tolist() == [["b", "7", 1], ["a", "9", 0]]
    notes = capsys.readouterr().out
    assert "shop.inter has no column timestamp" in notes
    assert "shop.user does not exist" in notes
    assert "shop.item lacks 1 ids, such as '9'" in notes


def test_refuses_a_split_without_both_classes(tmp_path):
    with pytest.raises(DataError, match=r"shop\.inter: 1 of the 2 training examples are clicks"):
        ClickData(read(tmp_path), torch.device("cpu"))


def test_a_batch_holds_each_user_and_item_once():
    events = pd.DataFrame({"user_id": ["a", "b"] * 60, "item_id": ["x", "y", "z"] * 40})
    events["click"] = events["user_id"] == "a"
    items = pd.DataFrame({"genres": ["war drama", "war"], "price": [9.5, 1.0]}, index=["x", "z"])
    data = ClickData(Tables(events, pd.DataFrame(), items, "test"), torch.device("cpu"))
    splits = [data.train, data.validation, data.test]
    assert [s.tolist() for s in splits] == [[*range(96)], [*range(96, 108)], [*range(108, 120)]]

    batch = data.batch(torch.tensor([2, 0, 4, 6]))  # user a, with the items z, x, y, x
    assert batch.user_bags.tolist() == [0, 0, 0, 0]
    assert batch.item_bags.tolist() == [2, 0, 1, 0]
    # The table's rows: 2 users, 3 items, 2 genres, 2 prices.
    assert data.num_tokens == 9
    assert [ids.tolist() for ids in batch.ids] == [[0], [2, 3, 4], [5, 6, 6], [7, 8]]
    assert [o.tolist() for o in batch.offsets] == [[0, 1], [0, 1, 2, 3], [0, 2, 2, 3], [0, 1, 1, 2]]
