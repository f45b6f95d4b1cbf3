"""`--array` and `--each`, as people type them and as spreadsheets save them."""

import io

import msgspec
import pytest

from harvester import arrays
from harvester.client import array_input
from harvester.errors import HarvesterError


def commands(data, *command, name="list.txt"):
    (file := io.BytesIO(data)).name = name
    array, pages = array_input.read_each(file, command, {})
    rows = [row for page in pages.values() for row in msgspec.msgpack.decode(page)]
    assert array.size == len(rows)
    return [arrays.fill(command, dict(zip(array.columns, row, strict=True))) for row in rows]


def test_labels_keep_their_order_and_lead_back_to_their_items():
    labels = arrays.Labels(array := array_input.parse_array("10-20:5, 0,3 - 4,11-13:2"))
    assert (seen := [labels.of(item) for item in range(array.size)]) == [10, 15, 20, 0, 3, 4, 11, 13]
    assert [labels.item_with(label) for label in (*seen, 12)] == [*range(8), None]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("5-1", "goes upwards"),
        ("1-5:0", "at least 1"),
        ("1..5", "not a number or a range"),
        ("1-10,000", "leading zero"),
        ("1,,2", "not a number or a range"),
        ("1-9:2,3-4", "names 3 twice"),
        ("1-999999999999", "at most 10,000,000"),
    ],
)
def test_a_bad_array_is_refused(text, cause):
    with pytest.raises(HarvesterError, match=cause):
        array_input.parse_array(text)


@pytest.mark.parametrize("data", [b"a b\nc\n", b"\xef\xbb\xbfa b\r\nc", b"a b \r\rc\r", b"\na b\n \n c\n\n"])
def test_a_list_reads_the_same_however_it_was_saved(data):
    assert commands(data, "x{}", "${HOME}") == [["xa b", "${HOME}"], ["xc", "${HOME}"]]


@pytest.mark.parametrize(
    "data",
    [
        b'rate,note,file name\n1,,"a, b"\n2,,\n',
        b'\xef\xbb\xbf"rate","note","file name"\r\n"1","","a, b"\r\n"2","",""\r\n,,\r\n',
        b"sep=;\nrate;note;file name;;\n1;x,y,z,w,v;a, b;;\n2;;;;\n",
        b"rate\tnote\tfile name\r1\t\ta, b\r2\t\t\r",
        b'RATE,note,File Name\n1,,"a, b"\n2,,\n',
        b'rate, note, file name\n1, , "a, b"\n\n2, ,',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(data):
    filled = commands(
        data, "{file name}", '{"r": {rate}}', script := "awk { print } ${rate}", name="sheet.csv"
    )
    assert filled == [["a, b", '{"r": 1}', script], ["", '{"r": 2}', script]]


@pytest.mark.parametrize(
    ("name", "data", "word", "cause"),
    [
        ("a.txt", b"\n \n", "{}", "it is empty"),
        ("a.txt", "é\n".encode("cp1252"), "{}", "line 1 is not UTF-8"),
        ("a.txt", "a\n".encode("utf-16"), "{}", "CSV UTF-8"),
        ("a.xlsx", b"PK\3\4\0\0", "{}", "a workbook"),
        ("a.txt", b"a\n", "plain", "uses none of it; put {}"),
        ("a.txt", b"a" * 200_000, "{}", "over the limit"),
        ("a.csv", b"name\nx\n", "{}", "write {name} in place of {}"),
        ("a.txt", b'"Smith, J"\n', "{}", "may be a spreadsheet's"),
        ("a.csv", b"a,b,,\n1,5,2,\n", "{a}", "line 2 has 4 values"),
        ("a.csv", b"a,rate\n1,2\n", "{a} {rate:.2f}", "no column rate:.2f"),
        ("a.csv", b"name\n", "{name}", "no rows"),
        ("a.csv", b"name\nx\n", "--to={nmae}", "no column nmae, only {name}"),
        ("a.csv", b"name,b\nx,1\n", "echo {names} {b}", "no column names"),
        ("a.csv", b"a,a\n1,2\n", "{a}", "two columns called a"),
        ("a.csv", b"a,b\n1,2\n0,5,2\n", "{a}", "line 3 has 3 values, and the header has 2"),
        ("a.csv", b"a\r\n0,5\r\n", "{a}", "a value that holds ',' needs quotes"),
        ("a.csv", b"a,b\n1\n", "{a}", "line 2 has 1 value,"),
        ("a.csv", b'a,b\n"1,2\n3,4\n', "{a}", "check its quotes"),
    ],
)
def test_what_is_unclear_is_refused_with_the_cause(name, data, word, cause):
    with pytest.raises(HarvesterError) as refusal:
        commands(data, word, name=name)
    assert cause in str(refusal.value) and name in str(refusal.value)
