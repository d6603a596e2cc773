import csv
import json
import sys
from datetime import date, datetime, timedelta
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import pandas as pd
import pytest
from helpers import write_notebook
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from openpyxl import Workbook

from agentlab import Case, Results, compare, load_cases
from agentlab.cases.grading.answers import matches
from agentlab.cases.readers import limits
from agentlab.cli import main

COLUMN_MAPPING = {"input": "Question", "expected": "Answer"}
CLEAN = [Case(id="007", input="2, 3?", expected="5"), Case(id="NA", input="null", expected="NA")]
CSV = 'id,input,expected\n007,"2, 3?",5\nNA,null,NA\n'


def load(name, content, *args, **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_cases(name, *args, **options)


def write_workbook(**sheets):
    workbook = Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        worksheet = workbook.create_sheet(name)
        for r, row in enumerate(rows, 1):
            for c, cell in enumerate(row, 1):
                value, style = cell if isinstance(cell, tuple) else (cell, None)
                worksheet_cell = worksheet.cell(r, c, value)
                worksheet_cell.number_format = style or worksheet_cell.number_format
    workbook.save("c.xlsx")
    return "c.xlsx"


def patch_workbook(path, old, new):
    with ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in part for part in parts.values())
    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        for name, part in parts.items():
            archive.writestr(name, part.replace(old, new))
    return path


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        " ID ;Input;EXPECTED\n007;2, 3?;5\nNA;null;NA",
        "sep=:\nid:input:expected\n007:2, 3?:5\nNA:null:NA",
        "id\tinput\texpected\n007\t2, 3?\t5\nNA\tnull\tNA",
        'id, input, expected\n007, "2, 3?", 5\nNA, null, NA',
        'Input\nMay; final\n,,,,\n,id,input,,expected\n,007,"2, 3?",,5\n\n,,,,\n,NA,null,,NA',
        'id,input,expected,Notes\n007,"2, 3?",5,hard\nNA,null,NA\n,,,checked in May',
        'id,input,expected\n007,"2, 3?",5,\nNA,null,NA,',
    ],
)
def test_table_loads_in_each_csv_dialect(text):
    assert load("c.csv", text) == load("c.TSV", text) == CLEAN


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.csv", "question,Lang,answer,Note\nhi,en,ok,x"),
        ("c.jsonl", '{"question": "hi", "Lang": "en", "answer": "ok", "Note": 1}'),
        ("c.json", '{"cases": [\n{"question": "hi", "Lang": "en", "answer": "ok"}]}'),
        ("c.yaml", "- {question: hi, Lang: en, answer: ok, Note: x}"),
    ],
)
def test_columns_are_mapped_in_every_format(name, text):
    assert load(name, text, COLUMN_MAPPING) == [Case(id="1", input="hi", expected="ok")]
    (case,) = load_cases(name, {"input": ["Question", "Lang"], "expected": None})
    assert case.input == {"Question": "hi", "Lang": "en"}
    assert "expected" not in case.model_fields_set
    with pytest.raises(ValueError, match=r"every trial would pass.*'answer'"):
        load_cases(name, {"input": "Question"})


def test_cells_hold_lists_json_and_long_text():
    long_text = 'line "one"\n' + "x" * 300_000
    with Path("c.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [
                ["input", "expected", "tags", "answers", "paths", "detours", "endings"],
                [
                    long_text,
                    '{"a": 1}',
                    "easy, two words; b",
                    "yes, do",
                    "find, pay",
                    "1",
                    "ok|refused",
                ],
                ["[1]", "[2]", '["a,b"]', '{"why": "x"}', '[["a"], ["b"]]', "", ""],
            ]
        )
    limit = csv.field_size_limit()
    one, two = load_cases("c.csv")
    assert (one.input, one.expected, one.tags) == (long_text, {"a": 1}, ["easy", "two words", "b"])
    assert (one.answers, one.paths, one.detours) == (["yes, do"], [["find", "pay"]], 1)
    assert (two.input, two.expected, two.tags, two.answers) == ("[1]", [2], ["a,b"], {"why": "x"})
    assert (one.endings, two.endings) == (["ok", "refused"], ["ok"])
    assert csv.field_size_limit() == limit


def test_empty_expected_cell_loads_as_none_with_a_warning():
    with pytest.warns(match="Nothing is expected in row 3,"):
        loaded_cases = load("c.csv", "input,expected,endings\na,1,\nb,,\nc,,refused")
    assert ["expected" in case.model_fields_set for case in loaded_cases] == [True, True, False]


def test_a_decimal_mark_is_never_guessed():
    text = "input;expected\n1,5;12,5\nb;1.234\nc;1,234\nd;2.5"
    assert [c.expected for c in load("c.csv", text, decimal=",")] == [
        "12.5",
        "1234",
        "1.234",
        "2.5",
    ]
    assert [c.expected for c in load("c.csv", text, decimal=".")] == [
        "12,5",
        "1.234",
        "1234",
        "2.5",
    ]


@pytest.mark.parametrize(
    ("output", "expected", "same"),
    [
        (5.0, "5", True),
        (1.1, "1.10", True),
        (True, "TRUE", True),
        (False, " false", True),
        (True, "FALSE", False),
        (True, "1", False),
        (1, "TRUE", False),
        ({"a": [1]}, '{"a": [1]}', True),
        ([1], "[2]", False),
        (12.5, "12,5", False),
    ],
)
def test_default_grader_parses_cell_text(output, expected, same):
    assert matches(output, expected) is same


EXPONENTIAL_ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)
)
INVALID_FILES = [
    ("c.csv", CSV + "007,again,1", "row 4: the id '007' is used by 2 cases, first at row 2"),
    ("c.csv", CSV + ",no id,1", "row 4: id: Field required"),
    ("c.csv", CSV + "x,,1", "row 4: the input is empty"),
    ("c.csv", CSV + CSV, "row 4: it repeats the header"),
    ("c.csv", CSV + "x,a, b,1", "row 4: it has 4 cells and the header has 3"),
    ("c.csv", CSV + 'x,"open,1\ny,b,2', "row 4: a cell's quotes do not close"),
    ("c.csv", (CSV + "x,café,1").encode("cp1252"), "line 4: not UTF-8"),
    ("c.csv", CSV.encode("utf-16"), "line 1: not UTF-8"),
    ("c.csv", CSV.encode("utf-16-le"), "line 1: not UTF-8"),
    ("c.csv", "Title\nQuestion;Answer\na;b", "row 2: there is no column 'input', only 'Question'"),
    ("c.csv", "input,expcted\na,b", "row 1: no column is named 'expected'.*'expcted'"),
    ("c.csv", "input,expected\na,\nb,", "the expected column is empty"),
    ("c.csv", "input,Input,expected\na,b,c", "row 1: 2 columns are named 'input'"),
    ("c.csv", "input;expected\na;12,5", "row 2, column 'expected': '12,5' depends on"),
    ("c.csv", "input;expected\na;1.234", "row 2, column 'expected': '1.234' depends on"),
    ("c.csv", "input,expected\na,[1]\nb,[1 2]", "row 3, column 'expected'.*not valid JSON"),
    ("c.csv", "input,expected\n", "no cases"),
    ("c.csv", "", "no cases"),
    ("c.xls", "", "Save it as .xlsx"),
    ("c.xlsx", CSV, "not an Excel workbook"),
    ("c.json", "[1]", "item 1: a case is an object"),
    ("c.json", "[" * 100_000, "nested more than 200"),
    ("c.jsonl", '{"input": ' + "[" * 201 + "]" * 201 + "}", "line 1: .*nested more than 200"),
    ("c.yaml", "[" * 100_000, "nest"),
    ("c.yaml", "[" * 201 + "]" * 201, "line 1: it is nested more than 200"),
    ("c.yaml", EXPONENTIAL_ALIASES, r"line \d+: with its aliases written out"),
    ("c.yaml", "- &a {input: *a}", "line 1: .a names no finished value"),
    ("c.yaml", "- input: a\n  input: b", "line 1: the key 'input' is given twice"),
    ("c.yaml", "- input: a\n- input: b: c", "line 2: not valid YAML"),
    ("c.yaml", "- input: !!python/name:len", "line 1: the tag"),
    ("c.yaml", "- {input: a, expcted: b}", "item 1: expcted"),
]


@pytest.mark.parametrize(
    ("name", "content", "message"), INVALID_FILES, ids=[r[2] for r in INVALID_FILES]
)
def test_error_names_file_row_and_cause(name, content, message):
    with pytest.raises(ValueError, match=f"^{name}.*{message}"):
        load(name, content)


def test_yaml_scalars_are_not_converted_lossily():
    text = """
    - &base
      id: 007
      input: [007, no, 1.10, 2024-01-02, 12:30, 1e3, NA, "5", 5, 1.5, true, null, {1: 0x1F}]
      tags: [2024]
    - {<<: *base, id: 1.10}
    """
    one, two = load("c.yml", text)
    scalars = ["007", "no", "1.10", "2024-01-02", "12:30", "1e3", "NA", "5"]
    assert one.input == two.input == [*scalars, 5, 1.5, True, None, {"1": "0x1F"}]
    assert (one.id, two.id, one.tags) == ("007", "1.10", ["2024"])
    assert [c.input for c in load("c.yml", "input: a\n---\ninput: b\n---\n")] == ["a", "b"]


def test_excel_cells_load_as_displayed():
    expected_texts = {
        (7, "000"): "007",
        (5.0, None): "5",
        (0.1 + 0.2, None): "0.3",
        (1.1, "0.00"): "1.10",
        (-1.125, "0.00"): "-1.125",
        (1234.5, "#,##0.00"): "1234.5",
        (0.15, "0%"): "15%",
        (1234567, r"00000\-0000"): "00123-4567",
        (1e-7, None): "0.0000001",
        (True, None): "TRUE",
        (date(2024, 1, 2), None): "2024-01-02",
        (datetime(2024, 1, 2, 3, 4), None): "2024-01-02 03:04:00",
        ("NA", None): "NA",
    }
    rows = [["Cases"], [], [None, "Question", "Answer", "Sum"]]
    rows += [[None, cell, cell, "=1+1"] for cell in expected_texts]
    loaded_cases = load_cases(write_workbook(About=[["Read me"]], Cases=rows), COLUMN_MAPPING)
    assert (
        [c.input for c in loaded_cases]
        == [c.expected for c in loaded_cases]
        == list(expected_texts.values())
    )


def test_formula_loads_its_cached_value_or_is_rejected():
    path = write_workbook(S=[["input", "expected"], ["a", "=2+3"]])
    with pytest.raises(ValueError, match=r"sheet 'S', row 2, column 'expected'.*no saved value"):
        load_cases(path)
    with ZipFile(path) as archive:
        empty = archive.read("xl/worksheets/sheet1.xml").split(b"</f>")[1].split(b"</c>")[0]
    assert load_cases(patch_workbook(path, b"</f>" + empty, b"</f><v>5</v>"))[0].expected == "5"
    with pytest.raises(ValueError, match="the error #DIV/0!"):
        load_cases(write_workbook(S=[["input"], ["#DIV/0!"]]))


def test_several_matching_sheets_require_a_selection():
    path = write_workbook(A=[["input"], ["a"]], B=[["input"], ["b"]])
    assert load_cases(path, sheet="B")[0].input == "b"
    with pytest.raises(ValueError, match="several sheets hold cases: A, B"):
        load_cases(path)
    with pytest.raises(ValueError, match="no sheet 'C'"):
        load_cases(path, sheet="C")


def test_files_above_the_size_limit_are_rejected(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 100_000)
    path = patch_workbook(write_workbook(S=[["input"], ["zzz"]]), b"zzz", b"z" * 10**6)
    with pytest.raises(ValueError, match="unpacked, the workbook is over the limit"):
        load_cases(path)
    with pytest.raises(ValueError, match="the file is over the limit"):
        load("c.csv", "input\n" + "z" * 10**6)


def test_missing_excel_dependency_error_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "agentlab.cases.readers.excel", raising=False)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ImportError, match=r"\[excel\]"):
        load_cases("c.xlsx")


async def test_cases_load_from_a_dataframe(stub):
    frame = pd.DataFrame(
        {
            "input": [np.int64(5), {"a": 1}, pd.Timestamp("2024-01-02")],
            "expected": [5.0, {"a": 1}, "2024-01-02"],
            "tags": ["a, b", np.array(["c"]), None],
        },
        index=pd.Index([7.0, 8.0, 9.0], name="id"),
    )
    loaded_cases = load_cases(frame)
    assert [(c.id, c.tags) for c in loaded_cases] == [("7", ["a", "b"]), ("8", ["c"]), ("9", [])]

    async def echo_input(run, value):
        return value

    assert (await compare([echo_input], frame, model=stub.model())).trials.passed.all()
    with pytest.raises(ValueError, match=r"The DataFrame, row 7.0: the id '7' is used by 2"):
        load_cases(frame.iloc[[0, 0]])


@pytest.mark.slow
def test_the_command_maps_columns(stub, capsys):
    source = f"""
    from agentlab import Case, Model, compare
    async def joins(run, given):
        return int(given["A"]) + int(given["B"])
    model = Model("scripted", base_url="{stub.url}")
    await compare([joins], [Case(id="x", input=0)], model=model)
    """
    Path("c.csv").write_text("A;B;Sum\n2;3;5\n2;2;5")
    command = ["run", write_notebook("n.ipynb", source), "--cases", "c.csv", "--out", "o"]
    assert main(command) == 1 and "--column input=NAME" in capsys.readouterr().err
    assert main([*command, "--column=input=A", "--column=input=B", "--column=expected=Sum"]) == 0
    assert Results.load("o/results.json").trials.passed.tolist() == [True, False]


FUZZ_SETTINGS = settings(
    max_examples=200,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
PIECES = [*',;\t\n\r"{}[]:-&*!#? a1é\x01\x85', "- ", ": ", "<<", "---\n", "sep=", "1,5", "null"]
PIECES += ["id", "input", "expected", "tags", "paths", '"input"', "cases"]
STARTS = ["", "input,expected,tags\n", "- input: ", '{"input": ']


@FUZZ_SETTINGS
@pytest.mark.filterwarnings("ignore:Nothing is expected")
@given(st.sampled_from(STARTS), st.lists(st.sampled_from(PIECES), max_size=25))
def test_arbitrary_text_loads_or_raises_with_the_file_name(start, pieces):
    for name in ("c.csv", "c.tsv", "c.json", "c.yaml"):
        for columns in (None, {"input": ["input", "a"]}):
            try:
                json.dumps([c.model_dump() for c in load(name, start + "".join(pieces), columns)])
            except ValueError as error:
                assert str(error).startswith(name)


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\r")).map("q{}".format)


@FUZZ_SETTINGS
@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_arbitrary_cells_round_trip(rows, delimiter):
    with Path("c.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("input", "expected"), *rows])
    assert [(case.input, case.expected) for case in load_cases("c.csv")] == rows


PROMPTFOO = """
prompts: ["{{word}}"]
defaultTest: {vars: {language: de}}
tests:
  - description: A noun
    vars: {word: dog}
    assert: [{type: equals, value: Hund}]
"""


def test_promptfoo_equals_assertion_becomes_expected():
    (case,) = load("c.yaml", PROMPTFOO)
    assert (case.input, case.expected) == ({"language": "de", "word": "dog"}, "Hund")
    (case,) = load("c.yaml", PROMPTFOO, {"input": "word"})
    assert (case.input, case.expected) == ("dog", "Hund")


def test_other_promptfoo_assertions_are_never_dropped_silently():
    text = PROMPTFOO.replace("equals", "contains")
    with pytest.raises(ValueError, match=r"item 1: the assertion .*contains"):
        load("c.yaml", text)
    (case,) = load("c.yaml", text, {"expected": "assert"})
    assert case.expected == [{"type": "contains", "value": "Hund"}]


@pytest.mark.parametrize("key", ["examples", "problems"])
@pytest.mark.parametrize("separator", [" ", "\n"])
def test_wrapped_list_loads(key, separator):
    text = f'{{"canary": "x", "{key}": [{separator}{{"input": "a", "target": "b"}}]}}'
    assert load("c.json", text) == [Case(id="1", input="a", expected="b")]


@pytest.mark.parametrize("name", ["c.json", "c.jsonl", "c.yaml"])
@pytest.mark.parametrize("value", [None, "", " "])
def test_empty_input_is_rejected(name, value):
    with pytest.raises(ValueError, match="the input is empty"):
        load(name, json.dumps({"input": value, "expected": 1}))


def test_excel_format_sections_and_durations_are_applied():
    texts = {
        (0.25, "0.0%_);[Red](0.0%)"): "25%",
        (-0.25, "0%;(0%)"): "-25%",
        (25, r"0\%"): "25",
        (-1.5, r"0.00_);\(0.00\)"): "-1.50",
        (timedelta(hours=49, seconds=5), "[h]:mm:ss"): "49:00:05",
    }
    path = write_workbook(cases=[["input", "expected"], *(["a", cell] for cell in texts)])
    assert [case.expected for case in load_cases(path)] == list(texts.values())


@pytest.mark.parametrize("dtype", ["float32", "Float32", "float16"])
def test_narrow_floats_keep_their_decimal_value(dtype):
    frame = pd.DataFrame({"input": ["a"], "expected": pd.Series([0.3], dtype=dtype)})
    assert load_cases(frame)[0].expected == 0.3
