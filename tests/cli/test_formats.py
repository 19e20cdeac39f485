"""Workbooks, Parquet, fastText's lines, and tables with no header."""

import datetime
import json
import re
import shutil
import struct
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow
import pytest
from pyarrow import parquet

from sk_textcnn import save
from sk_textcnn.cli.io import FORMAT_BY_SUFFIX, workbook, writers
from sk_textcnn.cli.io.labels import read_samples
from sk_textcnn.cli.io.source import InputFile, ReadOptions

pytestmark = pytest.mark.usefixtures("run_command")

ROWS = [["good, really", 1], ["很好\n吃", 2], [7, 1]]
EXPECTED = ["good, really", "很好\n吃", "7"], ["1", "2", "1"]
TABLE = [["text", "label"], *ROWS]


def read_file(name, **options):
    data = read_samples(InputFile(name, ReadOptions(**options)))
    return data.texts, data.labels


def write_workbook(edit=lambda book: None, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    edit(book)
    book.save("a.xlsx")


@pytest.mark.parametrize(
    "rows",
    [
        TABLE,
        [["Reviews of May"], [], ["Made by", "Jo", "today"], *TABLE],
        [[], *([None, *row] for row in TABLE)],
        [[" Text", "LABEL "], ROWS[0], [], [None, None], ROWS[1], [7.0, 1.0]],
    ],
)
def test_sheet_layout_variants(rows):
    write_workbook(Notes=[["Read me"]], Data=rows)
    assert read_file("a.xlsx") == EXPECTED


def test_missing_column_error_lists_the_columns():
    write_workbook(Notes=[["Read me"]], Data=[["Reviews of May"], ["review", "stars"], *ROWS])
    with pytest.raises(ValueError, match=r"sheet 'Data': there is no column 'text'.*'review', 'st"):
        read_file("a.xlsx")
    with pytest.raises(ValueError, match=r"there is no column 'star'.*'review', 'stars'"):
        read_file("a.xlsx", text=("review",), label="star")


def test_several_matching_sheets_require_sheet_option():
    write_workbook(May=TABLE[:2], June=TABLE)
    with pytest.raises(ValueError, match=r"several sheets match: \['May', 'June'\].*--sheet"):
        read_file("a.xlsx")
    assert read_file("a.xlsx", sheet="june") == read_file("a.xlsx", sheet="3") == EXPECTED
    with pytest.raises(ValueError, match=r"no sheet 'July'.*'June'"):
        read_file("a.xlsx", sheet="July")
    write_workbook(
        lambda book: setattr(book["May"], "sheet_state", "hidden"), May=TABLE[:2], June=TABLE
    )
    assert read_file("a.xlsx") == EXPECTED


def test_vertically_merged_label_applies_to_each_row():
    rows = [["text", "label"], ["a", "x"], ["b"], ["c", "y"], ["d", "#N/A"]]
    write_workbook(lambda book: book["Data"].merge_cells("B2:B3"), Data=rows)
    assert read_file("a.xlsx") == (["a", "b", "c"], ["x", "x", "y"])


def rewrite_sheets(change, name_filter="worksheets/"):
    with zipfile.ZipFile("a.xlsx") as book:
        parts = {name: book.read(name) for name in book.namelist()}
    with zipfile.ZipFile("a.xlsx", "w") as book:
        for name, content in parts.items():
            book.writestr(name, change(content) if name_filter in name else content)


def test_wrong_dimension_is_ignored_and_corruption_is_reported(monkeypatch):
    write_workbook(Data=TABLE)
    rewrite_sheets(lambda xml: re.sub(rb'dimension ref="[^"]*"', b'dimension ref="A1"', xml))
    assert read_file("a.xlsx") == EXPECTED
    rewrite_sheets(lambda xml: xml[:-150])
    with pytest.raises(ValueError, match=r"a\.xlsx: this is damaged"):
        read_file("a.xlsx")
    monkeypatch.setattr(workbook, "MAX_UNPACKED_BYTES", 100)
    with pytest.raises(ValueError, match="exceeds 4 GiB"):
        read_file("a.xlsx")


TIMESTAMP = datetime.datetime(2024, 3, 5, 14, 7, 9)


def make_formatter(number_format):
    def edit(book):
        for cell in book["Data"]["B"][1:]:
            cell.number_format = number_format

    return edit


@pytest.mark.parametrize(
    "number_format", ['[=1]"pos";[=2]"neg";"neutral"', "GENERAL", '0.0,,"M"', "000"]
)
def test_label_ignores_number_format(number_format):
    write_workbook(
        make_formatter(number_format),
        Data=[["text", "label"], *(["a", n] for n in (0, 3, 12_200_000))],
    )
    assert read_file("a.xlsx")[1] == ["0", "3", "12200000"]


def test_nonstandard_workbooks_are_read():
    write_workbook(make_formatter("mm-dd-yy"), Data=[["text", "label"], ["_xD83D__xDE00_", 45356]])
    assert read_file("a.xlsx") == (expected := (["😀"], ["2024-03-05"]))
    changes = {
        b'numFmtId="14"': b'numFmtId="31"',  # A built-in format of Chinese Excel.
        b"<fills": b"<fills><fill/></fills><fills",
        b"schemas.openxmlformats.org/spreadsheetml/2006": b"purl.oclc.org/ooxml/spreadsheetml",
        b"schemas.openxmlformats.org/officeDocument/2006": b"purl.oclc.org/ooxml/officeDocument",
    }
    for old, new in changes.items():
        rewrite_sheets(lambda xml, old=old, new=new: xml.replace(old, new), name_filter="")
        assert read_file("a.xlsx") == expected


@pytest.mark.parametrize("far", ["XFD1048576", "CL1000000", "B1048576"])
def test_distant_cell_is_rejected_only_if_it_has_a_value(far):
    write_workbook(lambda book: setattr(book["Data"][far], "number_format", "0.0"), Data=TABLE)
    assert read_file("a.xlsx") == EXPECTED
    write_workbook(lambda book: setattr(book["Data"][far], "value", "x"), Data=TABLE)
    with pytest.raises(ValueError, match=f"column {far[:-7]} and row 1,0.*stray cell"):
        read_file("a.xlsx")


def test_passthrough_columns_keep_values_and_types(run_command, fitted):
    save(fitted, "m")
    values = ["soup", 12.345, 1234567890123457, TIMESTAMP, True, "007"]
    write_workbook(make_formatter("0"), Data=[["text", *"abcde"], values])
    output = run_command("predict m a.xlsx").splitlines()[1]
    assert output.startswith("soup,12.345,1234567890123457,2024-03-05 14:07:09,TRUE,007,")
    run_command("predict m a.xlsx -o out.xlsx")
    assert list(list(openpyxl.load_workbook("out.xlsx").active.values)[1][:6]) == values

    values = ["soup", 1234567890123457.0, 0.1 + 0.2, 2**62 + 1]
    pd.DataFrame([values], columns=["text", *"abc"]).to_parquet("a.parquet")
    assert f"soup,1234567890123457,0.30000000000000004,{2**62 + 1}," in run_command(
        "predict m a.parquet"
    )
    run_command("predict m a.parquet -o out.xlsx")
    written = list(openpyxl.load_workbook("out.xlsx").active.values)[1]
    assert list(written[:4]) == [*values[:3], str(2**62 + 1)]  # A workbook's number can't hold it.


def test_hugging_face_class_names_and_missing_labels():
    metadata = {"info": {"features": {"label": {"names": ["neg", "pos"], "_type": "ClassLabel"}}}}
    table = pyarrow.table({"text": list("abc"), "label": [1, -1, 0]})
    parquet.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps(metadata)}), "a.parquet"
    )
    assert read_file("a.parquet") == (["a", "c"], ["pos", "neg"])


def test_parquet_directory():
    Path("parts").mkdir()
    Path("parts/_SUCCESS").touch()
    frame = pd.DataFrame({"text": EXPECTED[0], "label": EXPECTED[1]})
    for start in (0, 2):
        frame[start : start + 2].to_parquet(f"parts/part-{start}.parquet")
    assert read_file("parts") == EXPECTED


def test_timestamps_outside_datetime_range_pass_through(run_command, fitted):
    save(fitted, "m")
    far = pyarrow.array([2**58, None], pyarrow.timestamp("us"))
    fine = pyarrow.array([1, 2], pyarrow.timestamp("ns"))
    parquet.write_table(pyarrow.table({"text": ["a", "b"], "far": far, "fine": fine}), "a.parquet")
    first, second = (
        line.split(",")[1:3] for line in run_command("predict m a.parquet").splitlines()[1:]
    )
    assert (first[0][:6], first[1], second[0]) == ("11103-", "1970-01-01 00:00:00.000000001", "")


def test_workbook_output_stores_texts_as_strings(run_command, fitted, monkeypatch):
    save(fitted, "m")
    texts = ["=1+1", "007", "#N/A", "a\x01\r_x000D_b", "soup"]
    pd.DataFrame({"text": texts}).to_csv("new.csv", index=False, quoting=1)
    run_command("predict m new.csv -o out.xlsx")
    _, *rows = openpyxl.load_workbook("out.xlsx").active.rows
    assert [[cell.data_type for cell in row] for row in rows] == [["s", "s", "n"]] * 5
    assert read_file("out.xlsx", label="prediction") == (texts, fitted.predict(texts).tolist())
    monkeypatch.setattr(writers, "MAX_SHEET_ROWS", 3)
    assert "Write a .csv instead" in run_command("predict m new.csv -o long.xlsx", fails=True)
    assert not Path("long.xlsx").exists()


def test_pandas_parquet_file():
    frame = pd.DataFrame({"text": [*EXPECTED[0], "unlabeled"], "label": [1, 2, 1, None]})
    frame.astype({"text": "category"}).set_axis([9, 3, 5, 1]).to_parquet("a.parquet")
    assert read_file("a.parquet") == EXPECTED
    Path("a.parquet").write_bytes(Path("a.parquet").read_bytes()[:-20])
    with pytest.raises(ValueError, match="truncated, damaged or not Parquet"):
        read_file("a.parquet")


@pytest.mark.parametrize(
    ("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.txt", "\t"), ("a.xlsx", "")]
)
def test_columns_by_number(name, delimiter):
    frame, options = pd.DataFrame(ROWS)[[1, 0]], {"header": False, "index": False}
    frame.to_csv(name, sep=delimiter, **options) if delimiter else frame.to_excel(name, **options)
    assert read_file(name, no_header=True, text=("2",), label="1") == EXPECTED
    with pytest.raises(ValueError, match="--text takes a column's number: 1 to 2"):
        read_file(name, no_header=True)
    with pytest.raises(ValueError, match="add --no-header"):
        read_file(name)


def test_fasttext_lines():
    Path("a.txt").write_text("\ufeff__label__1 good, really\r\n\r\nfine __label__2\n__label__1\t7")
    assert (
        read_file("a.txt")
        == read_file("a.txt", format="fasttext")
        == (["good, really", "fine", "7"], EXPECTED[1])
    )
    Path("a.txt").write_text("__label__a __label__b both\n__label__b one\nnone\n")
    assert read_file("a.txt") == (["both", "one"], [["a", "b"], ["b"]])


@pytest.mark.parametrize(
    ("content", "is_unambiguous"),
    [
        ("May\nid,text\n1,a\n", True),
        ("May, 2024\n\nid,text\n1,a\n", True),
        ("note,type\nhi,text\n", False),
    ],
)
def test_header_with_one_required_column_is_accepted_only_below_a_title(
    run_command, fitted, content, is_unambiguous
):
    save(fitted, "m")
    Path("new.csv").write_text(content)
    output = run_command("predict m new.csv", fails=not is_unambiguous)
    assert ("id,text,prediction" if is_unambiguous else "the header may be on line 2") in output


def write_archive(path, parts):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)


def write_ods(path):
    def encode_cell(value):
        if isinstance(value, str):
            paragraphs = "".join(f"<text:p>{line}</text:p>" for line in value.splitlines())
            return f'<table:table-cell office:value-type="string">{paragraphs}</table:table-cell>'
        return f'<table:table-cell office:value-type="float" office:value="{value}"/>'

    rows = [f"<table:table-row>{''.join(map(encode_cell, row))}</table:table-row>" for row in TABLE]
    content = f'<table:table table:name="Data">{"".join(rows)}</table:table>'
    mimetype = "application/vnd.oasis.opendocument.spreadsheet"
    write_archive(path, {"mimetype": mimetype, "META-INF/manifest.xml": "", "content.xml": content})


def write_xlsb(path):
    """The minimal records of [MS-XLSB], since no Python library writes this format."""

    def encode_record(record_type, payload=b""):
        high, low = divmod(record_type, 128)
        return bytes([low + 128, high] if high else [low]) + bytes([len(payload)]) + payload

    def encode_string(text):
        return struct.pack("<I", len(text)) + text.encode("utf-16-le")

    sheet = encode_record(148, struct.pack("<4I", 0, len(ROWS), 0, 1)) + encode_record(145)
    for row_index, row in enumerate(TABLE):
        sheet += encode_record(0, struct.pack("<I13x", row_index))
        for column_index, value in enumerate(row):
            cell = struct.pack("<I4x", column_index)
            if isinstance(value, str):
                sheet += encode_record(6, cell + encode_string(value))
            else:
                sheet += encode_record(5, cell + struct.pack("<d", value))
    sheet_entry = encode_record(156, bytes(8) + encode_string("rId1") + encode_string("Data"))
    parts = {
        "xl/workbook.bin": sheet_entry + encode_record(144) + encode_record(132),
        "xl/_rels/workbook.bin.rels": '<Relationship Id="rId1" Target="worksheets/sheet1.bin"/>',
        "xl/worksheets/sheet1.bin": sheet + encode_record(146) + encode_record(130),
    }
    write_archive(path, parts)


FRAME = pd.DataFrame({"text": EXPECTED[0], "label": [1, 2, 1]})
WRITERS = {
    ".csv": lambda path: FRAME.to_csv(path, index=False),
    ".tsv": lambda path: FRAME.to_csv(path, index=False, sep="\t"),
    ".tab": lambda path: FRAME.to_csv(path, index=False, sep="\t"),
    ".json": lambda path: FRAME.to_json(path, orient="records"),
    ".jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    ".ndjson": lambda path: FRAME.to_json(path, orient="records", lines=True),
    ".xlsx": lambda path: FRAME.to_excel(path, index=False, engine="openpyxl"),
    ".xlsm": lambda path: FRAME.to_excel(path, index=False, engine="openpyxl"),
    ".xlsb": write_xlsb,
    # TABLE, as written by xlwt 1.3.
    ".xls": lambda path: shutil.copy(Path(__file__).parent / "fixtures/table.xls", path),
    ".ods": write_ods,
    ".parquet": FRAME.to_parquet,
    ".pq": FRAME.to_parquet,
}


@pytest.mark.parametrize("suffix", sorted(FORMAT_BY_SUFFIX))
def test_every_extension_is_read(suffix):
    WRITERS[suffix](f"a{suffix}")
    assert read_file(f"a{suffix}") == EXPECTED


def test_ods_is_detected_by_content():
    write_ods("a.xlsx")
    assert read_file("a.xlsx") == EXPECTED


def test_stray_cell_matters_only_in_sheets_that_are_read():
    def add_stray_cell(book):
        book["Old"]["XFD1048576"] = "x"
        book["Old"].sheet_state = "hidden"

    write_workbook(add_stray_cell, Old=TABLE, Data=TABLE)
    assert read_file("a.xlsx") == read_file("a.xlsx", sheet="3") == EXPECTED
    with pytest.raises(ValueError, match="sheet 'Old' is nearly empty"):
        read_file("a.xlsx", sheet="2")


@pytest.mark.parametrize("days", [2e9, -2e9, 1e300])
def test_duration_overflow_names_sheet_and_line(days):
    write_workbook(make_formatter("[h]:mm"), Data=[[], ["text", "label"], ["a", 1], ["b", days]])
    with pytest.raises(ValueError, match=r"line 4: a duration in sheet 'Data' is too large"):
        read_file("a.xlsx")


@pytest.mark.parametrize("column", ["text", "label"])
@pytest.mark.parametrize(
    "cell_xml",
    [
        b"><f>A1</f><v /></c>",
        b"><f>A1</f><v></v></c>",
        b' t="str"><f>A1</f></c>',
        b'><f t="shared" si="0"/></c>',
        b"><f>A1</f><v>0</v></c>",  # XlsxWriter's placeholder.
    ],
)
def test_uncached_formula_is_an_error(column, cell_xml):
    row = ["=A1" if name == column else "a" for name in TABLE[0]]
    write_workbook(Data=[*TABLE, row])
    rewrite_sheets(lambda xml: re.sub(rb"><f>.*?</c>", cell_xml, xml))
    with pytest.raises(ValueError, match=f"line 5: the formula in column '{column}' has no cached"):
        read_file("a.xlsx")


def test_cached_and_unused_formulas_are_accepted():
    write_workbook(Data=[["=Z1"], *TABLE, ["=A1", 1, "=Z1"], ["zero", "=B1"]])
    rewrite_sheets(lambda xml: re.sub(rb"><f>A1.*?</c>", b' t="str"><f>A1</f><v></v></c>', xml))
    rewrite_sheets(lambda xml: re.sub(rb"<f>B1.*?</c>", b"<f>B1</f><v>0</v></c>", xml))
    rewrite_sheets(lambda xml: xml.replace(b'fullCalcOnLoad="1"', b""), "workbook.xml")
    assert read_file("a.xlsx") == ([*EXPECTED[0], "zero"], [*EXPECTED[1], "0"])


def write_part(path, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pyarrow.table(columns), path)


def test_parquet_partition_values_stay_as_written():
    labels = ["007", "7", "a/b", None]
    table = pyarrow.table({"text": list("abcd"), "label": labels})
    parquet.write_to_dataset(table, "parts", partition_cols=["label"])
    assert read_file("parts") == (list("abc"), labels[:3])


@pytest.mark.parametrize("path", ["run=1/a.parquet", "run=1", "./run=1/"])
def test_parquet_ignores_partitions_above_the_input_path(run_command, fitted, path):
    save(fitted, "m")
    write_part("run=1/a.parquet", text=["soup"])
    assert run_command(f"predict m {path}").splitlines()[0] == "text,prediction,probability"


@pytest.mark.parametrize("first_columns", [{}, {"label": [None]}, {"label": [float("nan")]}])
def test_parquet_parts_have_a_unified_schema(first_columns):
    write_part("parts/0.parquet", text=["a"], **first_columns)
    write_part("parts/1.parquet", label=["x"], text=["b"])
    write_part("parts/2.parquet", text=["c"], label=[7])
    assert read_file("parts") == (["b", "c"], ["x", "7"])


@pytest.mark.parametrize(
    "pattern", ["{}-00000.parquet", "{}/0.parquet", "split={}/0.parquet", "imdb_{}.parquet"]
)
@pytest.mark.parametrize("split", ["test", "validation", "Dev"])
def test_training_on_several_splits_is_an_error(run_command, pattern, split):
    for name in ("train", split):
        write_part(f"parts/{pattern.format(name)}", text=["a"], label=["x"])
    message = run_command("train parts -o m", fails=True)
    assert f"the splits {sorted(['train', split.lower()])}" in message


def test_shards_and_other_partitions_are_not_splits():
    write_part("test/label=dev/train-0-latest.parquet", text=["a"])
    write_part("test/label=test/train-1-latest.parquet", text=["b"])
    assert read_file("test") == (["a", "b"], ["dev", "test"])


@pytest.mark.parametrize("cell", ["[]", "()", "{}", "set()", "[1]", "['x']"])
def test_list_among_single_labels_is_an_error(cell):
    Path("a.csv").write_text(f"text,label\na,x\nb,{cell}\nc,y\n")
    with pytest.raises(ValueError, match="line 3: the label is a list"):
        read_file("a.csv")
    assert read_file("a.csv", label_separator="none")[1] == ["x", cell, "y"]
    assert read_file("a.csv", label_separator=",")[1][0] == ["x"]


def test_abstention_keeps_the_top_k_suggestions(run_command, fitted):
    save(fitted, "m")
    Path("a.txt").write_text("soup\nunheardof\n")
    run_command("predict m a.txt --top-k 3 -o all.csv")
    run_command("predict m a.txt --top-k 3 --min-probability 1 -o abstained.csv")
    expected, actual = pd.read_csv("all.csv"), pd.read_csv("abstained.csv")
    assert actual.pop("prediction").isna().all()
    assert actual.pop("prediction_1").tolist() == expected.pop("prediction").tolist()
    pd.testing.assert_frame_equal(actual, expected)
