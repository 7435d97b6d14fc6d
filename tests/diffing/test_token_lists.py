import numpy as np
import pandas as pd
import pytest
import torch

from gradaudit import UsageError
from gradaudit.diffing.token_lists import token_ids


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", ["1\r\n5\r\n22", "[[1, 5], [22, -100]]", "Token ID\n1\n\n5.0\n22 # eos", '"1";"5"\t22,']
)
def test_lists_of_ids(tmp_path, text, encoding):
    (tmp_path / "ids").write_bytes(text.encode(encoding))
    assert token_ids(tmp_path / "ids") == {1, 5, 22}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1\n2.5", "line 2: '2.5'"),
        ("id,count\n1,9", "line 1"),
        ("1.000", "line 1"),
        ("id,\n50,0\n7,1", "several columns"),
        ("5\n#N/A", "line 2: '#N/A'"),
        ("", "no token"),
    ],
)
def test_bad_lists_of_ids(tmp_path, text, message):
    (tmp_path / "ids").write_text(text)
    with pytest.raises(UsageError, match=message):
        token_ids(tmp_path / "ids")


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(
    "table",
    [
        pd.Series([50, 7, 22, 9]),
        pd.DataFrame({"token_id": [50, 7, 22, 9]}, index=[4, 1, 0, 3]),
        pd.DataFrame({"Unnamed: 0": range(4), "token id": [50, 7, 22, 9]}),
        pd.DataFrame({"input_ids": [[50, 7], [22, 9]]}),
        pd.DataFrame([[50, 7], [22, 9]]),
    ],
)
def test_the_index_of_pandas_is_no_token(tmp_path, table, separator):
    table.to_csv(tmp_path / "ids.csv", sep=separator)
    assert token_ids(tmp_path / "ids.csv") == {50, 7, 22, 9}


def test_a_table_whose_columns_cannot_be_told_apart(tmp_path):
    pd.Series([50, 7, 22]).to_csv(tmp_path / "bare.csv", header=False)
    pd.DataFrame({"id": [50, 7], "count": [1, 2]}).to_csv(tmp_path / "two.csv")
    for name, message in (("bare.csv", "like an index"), ("two.csv", "several columns")):
        with pytest.raises(UsageError, match=message):
            token_ids(tmp_path / name)


@pytest.mark.parametrize(
    "text", [",50\n,7\n", "\t50\n7", "id,\n50,\n7,", "Used\n\n, id\n0, 50\n1, 7", ",id\n,50\n,7"]
)
def test_empty_cells_and_titles(tmp_path, text):
    (tmp_path / "ids.csv").write_text(text)
    assert token_ids(tmp_path / "ids.csv") == {50, 7}


def test_ids_in_memory():
    given = [torch.tensor([[1, -100]]), np.int64(5), {7}, range(8, 10), pd.Series([22])]
    assert token_ids(given) == {1, 5, 7, 8, 9, 22}
    given.append(given)
    for bad, message in [
        (given, "nested deeper"),
        (range(10**12), "more than the limit"),
        ([10**5000], "beyond 64 bits"),
        ([1.5], "got 1.5"),
        (torch.zeros(2, dtype=torch.long, device="meta"), "meta device"),
    ]:
        with pytest.raises(UsageError, match=message):
            token_ids(bad)
