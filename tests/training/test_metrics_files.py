"""`metrics.csv` as spreadsheets save it."""

import csv
import io

import pytest

import symrl
from symrl.plots import curves
from symrl.training.logs import CsvLog, read_metrics
from symrl.training.run_directory import RunDirectory

TEXT = """steps,seconds,eval_return,policy_loss,info/Höhe,note
1000,1.234,-1234.5,1.5e-05,0.25,très bien
2000,2.5,,-0.125,3,
12000,15.002,-176.25,0.5,4,007
"""
NAMES = ["steps", "seconds", "eval_return", "policy_loss", "info/höhe", "note"]
ROWS = [
    {name: value for name, value in zip(NAMES, row, strict=True) if value is not None}
    for row in [
        (1000, 1.234, -1234.5, 1.5e-05, 0.25, "très bien"),
        (2000, 2.5, None, -0.125, 3, None),
        (12000, 15.002, -176.25, 0.5, 4, 7),
    ]
]
HEADER, *LINES = TEXT.splitlines(keepends=True)
GERMAN = TEXT.replace(",", ";").replace(".", ",")


def quoted(text):
    stream = io.StringIO()
    csv.writer(stream).writerows(csv.reader(text.splitlines(), delimiter=";"))
    return stream.getvalue()


FORMS = {
    "as written": TEXT.encode(),
    "newest first": "".join([HEADER, *LINES[::-1]]).encode(),
    "capitals": "".join([HEADER.title().replace("_", " "), *LINES]).encode(),
    "semicolons": TEXT.replace(",", ";").encode(),
    "decimal commas": GERMAN.encode("cp1252"),
    "decimal commas in quotes": quoted(GERMAN).encode(),
    "thousands": GERMAN.replace("000;", ".000;").replace("-1234", "-1.234").encode(),
    "swedish": GERMAN.replace("000;", "\xa0000;").replace("-", "\u2212").encode("utf-8-sig"),
    "unicode text": TEXT.replace(",", "\t").replace("000\t", ",000\t").encode("utf-16"),
    "a hint": f"sep=;\n;;\n{GERMAN}".encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_resaved_file_is_read_and_goes_on_in_the_same_columns(tmp_path, form):
    (file := tmp_path / "metrics.csv").write_bytes(FORMS[form])
    assert read_metrics(file) == ROWS
    CsvLog(file, 12000).write(dict.fromkeys(HEADER.split(",")[:5], 13000))
    expected = TEXT.replace("note", "Note") if form == "capitals" else TEXT  # the user's own
    assert file.read_text("utf-8") == expected + "13000," * 5 + "\n"


@pytest.mark.parametrize("name", ["info/²€", "info/θ", "info/温度", "info/à"])
def test_a_short_file_of_ours_is_never_taken_for_another_encoding(tmp_path, name):
    CsvLog(tmp_path / "metrics.csv", 0).write({"steps": 1, name: 0.5})
    assert read_metrics(tmp_path / "metrics.csv") == [{"steps": 1, name: 0.5}]


def test_a_title_stays_and_names_that_differ_only_in_case_stay_apart(tmp_path):
    (file := tmp_path / "metrics.csv").write_text("My best run,,\nsteps,info/x,\n1,5,\n")
    log = CsvLog(file, 1)
    log.write({"steps": 2, "info/x": 6, "info/X": 7})
    assert file.read_text() == "My best run\nsteps,info/x,info/X\n1,5,\n2,6,7\n"
    assert read_metrics(file)[1] == {"steps": 2, "info/x": 6, "info/X": 7}


def test_a_resaved_run_is_averaged_with_the_others(tmp_path):
    for seed, text in enumerate(["steps,KL\n1,1\n2,2.5\n", "Steps;Kl\n2;3,5\n1;3\n"]):
        run = RunDirectory(tmp_path / str(seed))
        run.create(launch={"algo": "PPO", "env": "Maze-v0", "env_kwargs": {}, "config": {}})
        run.metrics.write_text(text)
    runs = curves.find_runs(tmp_path)
    (curve,) = curves.make_curves(runs, curves.choose_metric(runs, "KL"))
    assert curve.mean.tolist() == [2, 3]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("steps\tloss\n1,000\t2\n", "whether 1,000 has decimals or thousands"),
        ("time,loss\n1,2\n", "column named steps"),
        ("steps;loss\n1;2\nMean;2\n", "steps of row 3 are 'Mean'"),
    ],
)
def test_what_is_in_doubt_is_refused_and_left_alone(tmp_path, text, cause):
    (file := tmp_path / "metrics.csv").write_text(text)
    with pytest.raises(symrl.StorageError, match=cause):
        CsvLog(file, 5000)
    assert file.read_text() == text
