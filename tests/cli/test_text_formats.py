import json
import zipfile

import pytest

from sk_textcnn.cli.io import source
from sk_textcnn.cli.io.labels import read_training_data
from sk_textcnn.cli.io.source import InputFile, ReadOptions

pytestmark = pytest.mark.filterwarnings("ignore:.*only one row has the label")

TEXTS = ['Good, "very" good; yes', "NA", "很好\n吃", "007"]
LABELS = ["null", "007", "None", "NA"]
CLEAN = 'text,label\n"Good, ""very"" good; yes",null\nNA,007\n"很好\n吃",None\n007,NA\n'
ROWS = [{"text": text, "label": label} for text, label in zip(TEXTS, LABELS, strict=True)]
JSON_LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def format_delimited(delimiter):
    return CLEAN.replace(",", delimiter).replace(f"Good{delimiter}", "Good,")


@pytest.fixture
def read_file(tmp_path):
    def read_file(content, name="data.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_training_data(InputFile(str(path), ReadOptions(**options)))

    return read_file


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CLEAN),
        ("bom.csv", '\ufeff"text"' + CLEAN[4:]),
        ("crlf.csv", CLEAN.replace("\n", "\r\n").replace("好\r", "好")),
        ("cr.csv", CLEAN.replace("\n", "\r").replace("好\r", "好\n")),
        ("semicolons.csv", format_delimited(";")),
        ("tabs.csv", format_delimited("\t")),
        ("tabs.txt", format_delimited("\t")),
        ("UPPER.TSV", format_delimited("\t")),
        ("blank rows.csv", "\n,\n" + CLEAN.replace("null\n", "null\n\n,\n  \n") + "\n\n"),
        ("header.csv", CLEAN.replace("text,label", " TEXT , Label\u00a0")),
        ("label spaces.csv", CLEAN.replace(",null", ", null\u200b\u00a0")),
        ("spare commas.csv", CLEAN.replace("label\n", "label,,\n").replace("null\n", "null,,\n")),
        ("no last break.csv", CLEAN.rstrip()),
        (
            "long header.csv",
            '"a,\nb";' + format_delimited(";").replace("\n", "\n;").replace("\n;吃", "\n吃"),
        ),
        (
            "typed.csv",
            'label, text\nnull, "Good, ""very"" good; yes"\n007, NA\nNone, "很好\n吃"\nNA, 007',
        ),
        ("title.csv", "Reviews, May\n\n" + CLEAN),
        ("quoted title.csv", '"Best" of May\nsep=;\n' + format_delimited(";")),
        ("clean.jsonl", JSON_LINES),
        ("array.json", json.dumps(ROWS)),
        ("indented.json", json.dumps(ROWS, indent=2) + "\n"),
        ("windows.json", "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n")),
        ("keys", JSON_LINES.replace('"text"', '"Text "')),
    ],
)
def test_format_variants_match_the_clean_file(read_file, name, content):
    data = read_file(content, name)
    assert (data.texts, data.labels, data.skipped) == (TEXTS, LABELS, {})


@pytest.mark.parametrize("encoding", ["gbk", "utf-16", "utf-16-le"])
def test_other_encoding_requires_the_encoding_option(read_file, encoding):
    with pytest.raises(ValueError, match=r"not utf-8 text.*--encoding"):
        read_file(CLEAN.encode(encoding))
    assert read_file(CLEAN.encode(encoding), encoding=encoding).texts == TEXTS


def test_incomplete_rows_are_skipped_and_counted(read_file):
    data = read_file(CLEAN + "a,\nb, \n ,x\nText,Label\n")
    assert data.texts == TEXTS
    assert data.skipped == {"with no label": 2, "with no text": 1, "repeating the header": 1}


def test_json_numbers_keep_their_text(read_file):
    labels = ["1.50", "10", "true", "null", "NaN"]
    lines = ['{"id": [1]}', *(f'{{"text": 7, "label": {label}}}' for label in labels)]
    data = read_file("\n".join(lines), "data.jsonl")
    assert (data.texts, data.labels) == (["7"] * 3, labels[:3])
    assert data.skipped == {"with no text": 1, "with no label": 2}


def test_line_length_limit(read_file, monkeypatch):
    content = f"text,label\n{'a' * 200_000},x\n"
    assert len(read_file(content).texts[0]) == 200_000
    monkeypatch.setattr(source, "MAX_LINE_LENGTH", 1000)
    monkeypatch.setattr(source, "CHUNK_CHARACTERS", 100)
    with pytest.raises(ValueError, match="line 2: a line exceeds"):
        read_file(content)


@pytest.mark.parametrize(
    "rows", ['"Hi" she said\tx\nb\ty\n', '"Hi\tx\nbye"\ty\n', '"Hi\tx\nb\ty\n']
)
def test_stray_quotes_require_no_quotes_option(read_file, rows):
    with pytest.raises(ValueError, match=r"line 2: .*quotation mark.*--no-quotes"):
        read_file("text\tlabel\n" + rows)
    assert read_file("text\tlabel\n" + rows, quotes=False).labels == ["x", "y"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "review;stars\na;1\n", r"no column 'text'; .*\['review', 'stars'\].*--text"),
        ("a.csv", "text,stars\na,1\n", "no column 'label'.*--label"),
        ("a.csv", "text,label,Label\na,1,2\n", "2 columns are named 'label'"),
        (
            "a.csv",
            CLEAN + "a, b,x\n",
            "line 7: the header has 2 cells, but this row has 3.*quote a text",
        ),
        ("a.csv", CLEAN + "a\n", "line 7: the header has 2 cells, but this row has 1. Give each"),
        ("a.csv", CLEAN + "a,NULL\n", r"line 7: .*'NULL' and 'null' \(line 2\).*letter case"),
        ("a.csv", "text,label\na,good\nb,good.\n", "letter case or punctuation"),
        ("a.csv", "text,label,\na,x\nb,y\nnice, really,x\n", "line 4: the label 'x' is in a col"),
        ("a.csv", "text,label\n" + "".join(f"a,{n}\n" for n in range(200)), "200 different labels"),
        ("a.csv", "text,label\n", "no row has both"),
        ("a.csv", 'text,label\na,x\nb, "x"\n', "letter case or punctuation"),
        ("a.csv", CLEAN + "label,text\nx,a\n", "line 7: a second header swaps"),
        ("a.csv", "message,type\nhi,text\n", r"no column 'text'; .*\['message', 'type'\]"),
        ("a.csv", "", "the file is empty"),
        ("a.jsonl", "\n", "the file is empty"),
        ("a.jsonl", JSON_LINES + '{"text": "a"', "line 5: each line must be one complete JSON"),
        ("a.json", json.dumps(ROWS, indent=1)[:-9], "line 14: each line must be"),
        ("a.jsonl", '{"text": "a", "label": [1.0, 0.0, 0.0]}', "rows of 0 and 1"),
        ("a.jsonl", '{"text": "a", "label": [true, false]}', "rows of 0 and 1"),
        ("a.csv", 'text,label\na,"[1.0, 0.0]"\nb,[0. 1.]\n', "rows of 0 and 1"),
        ("a.csv", 'text,label\na,0\na,1\na,"0,27"\na,"1,27"\n', "give --label-separator ','"),
        ("a.txt", "A fine film __label__good\n", "Add --format fasttext"),
        ("a.csv", "__label__good A fine film\n", "Add --format fasttext"),
        ("a.txt", "__label__a, __label__b both\n", "the label 'a,' is malformed"),
        ("a.jsonl", '{"text": "a", "label": {"x": 1}}', "line 1: the label must be a string"),
        ("a.xlsx", "PK", "not an .xlsx workbook"),
        ("a.xls", "PK", "workbook.*Save it as CSV"),
    ],
)
def test_ambiguous_file_error_names_the_cause(read_file, name, content, message):
    with pytest.raises(ValueError, match=message):
        read_file(content, name)


def test_workbook_with_csv_extension_is_rejected(read_file, tmp_path):
    with zipfile.ZipFile(tmp_path / "book", "w") as book:
        book.writestr("xl/workbook.xml", "")
    with pytest.raises(ValueError, match="workbook"):
        read_file((tmp_path / "book").read_bytes())


def test_singleton_label_warns(read_file):
    with pytest.warns(UserWarning, match=r"only one row has the label 'really' \(line 4\)"):
        read_file("text,label\na,x\nb,x\nnice, really\n")


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_result_is_independent_of_chunk_and_block_size(read_file, monkeypatch, ending):
    monkeypatch.setattr(source, "BLOCK_ROWS", 2)
    content = CLEAN.replace("\n", ending).replace(f"好{ending}", "好\n")
    for size in range(13, len(content)):
        monkeypatch.setattr(source, "CHUNK_CHARACTERS", size)
        data = read_file(content)
        assert (data.texts, data.lines) == (TEXTS, [2, 3, 4, 6])


def test_labels_as_typed_keeps_equal_numbers_distinct(read_file):
    with pytest.raises(ValueError, match="--labels-as-typed"):
        read_file(content := "text,label\na,1.1\nb,1.10\n")
    assert read_file(content, labels_as_typed=True).labels == ["1.1", "1.10"]


def test_delimiter_option_resolves_missing_column(read_file):
    content, by_number = (
        "Sport;Der Verein\nWeb;Ein Wort; noch eins\n",
        {"text": ("2",), "label": "1"},
    )
    with pytest.raises(ValueError, match=r"--text takes a column's number: 1 to 1.*--delimiter"):
        read_file(content, no_header=True, **by_number)
    with pytest.raises(ValueError, match="line 2: the first row has 2 cells"):
        read_file(content, no_header=True, delimiter=";", **by_number)
    assert read_file("a:x,y\nb:z,w\n", no_header=True, delimiter=":", **by_number).texts == [
        "x,y",
        "z,w",
    ]


def test_line_numbers_count_multiline_cells_after_the_profiled_rows(read_file):
    content = "text,label\n" + "a,x\n" * 1100 + '"b\nc\r\nd",y\n\ne\rf,y\n'
    data = read_file(content)
    assert (data.texts[-2:], data.lines[-3:]) == (["b\nc\r\nd", "e\rf"], [1101, 1102, 1106])
    with pytest.raises(ValueError, match="line 1107: a cell opens a quotation mark"):
        read_file(content + '"g" h,x\n')
