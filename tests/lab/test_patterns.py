import pytest

from gradaudit import UsageError
from gradaudit.lab.patterns import parse_pattern, read_pattern

GLIDER = {(0, 1), (1, 2), (2, 0), (2, 1), (2, 2)}
FORMS = [
    "#N Glider\n#C café: $5!\nx = 3, y = 3, rule = B3/S23\nbob$2bo$3o!\n",
    "x=3,y=3,rule=23/3\nbo$2b\no$3\no! trailing words",
    "X = 3, Y = 3, Rule = b3/s23:T20,20\n b o $ 2b o $ 3o !",
    "bo$2bo$3o!",
    "!Name: Glider, $1!\n!\n.O\n..O\nOOO\n\n",
    "\n.....  \n..*..\n...*.\n.***.\t\n",
]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_glider_as_people_save_it(tmp_path, encoding, newline):
    for text in FORMS:
        (tmp_path / "glider.txt").write_bytes(text.replace("\n", newline).encode(encoding))
        assert read_pattern(tmp_path / "glider.txt").cells == GLIDER, text


@pytest.mark.parametrize("text", ["o2$o!", "O\n\nO"])
def test_an_empty_row_keeps_its_place(text):
    assert parse_pattern("p", text).cells == {(0, 0), (2, 0)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 3, y = 1, rule = B36/S23\n3o!", "only B3/S23"),
        ("x = 3, y = 3\nbo$2bo$3", "cut short"),
        ("x = 3, y = 1\n3q!", "line 2: 'q'"),
        ("99999999999o!", "larger than"),
        (".O.\n.?.", "line 2: '\\?'"),
        ("#Life 1.06\n0 0", "Life 1.06 format"),
        ("", "no live cell"),
    ],
)
def test_a_bad_pattern_is_named(text, message):
    with pytest.raises(UsageError, match=message):
        parse_pattern("p", text)
