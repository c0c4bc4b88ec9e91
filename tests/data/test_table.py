import gzip
import json
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fedctl
from fedctl_plugins.data.table import table
from support import job

CLEAN = """\
id,site,age,dose,smoker,outcome
a1,north,30,1.5,true,well
a2,south,50,-3.25,false,très mal
a3,north,40,1000,false,well
a4,south,20,0.5,true,très mal
"""
FEATURES = ["age", "dose", "smoker"]
INPUTS, TARGETS = [[30, 1.5, 1], [50, -3.25, 0], [40, 1000, 0], [20, 0.5, 1]], [1, 0, 1, 0]
HEADER, *ROWS = CLEAN.splitlines()


def write(content, name="t.csv"):
    path = Path(name).absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def load(content=CLEAN, name="t.csv", **options):
    return table(write(content, name), **{"label": "outcome", "features": FEATURES, "scaling": "none", **options})


def rows(dataset):
    return tuple(tensor.tolist() for tensor in dataset.tensors)


def labelled(*labels):
    return "x,outcome\n" + "".join(f"{i},{label}\n" for i, label in enumerate(labels))


def as_parquet(select, name="t.parquet"):
    with duckdb.connect() as connection:
        connection.sql(select).write_parquet("plain.parquet")
    return write(Path("plain.parquet").read_bytes(), name)


SAME = {
    "clean": (CLEAN, {}),
    "byte-order mark": ("\ufeff" + CLEAN.replace("id,site,age", "age,site,id").replace("a1,north,30", "30,north,a1")
                        .replace("a2,south,50", "50,south,a2").replace("a3,north,40", "40,north,a3")
                        .replace("a4,south,20", "20,south,a4"), {}),
    "mixed line ends": (CLEAN.replace("\n", "\r\n", 2).replace("well\n", "well\r"), {}),
    "no last line end": (CLEAN.rstrip(), {}),
    "tabs": (CLEAN.replace(",", "\t"), {}),
    "sep line": ("sep=;\n" + CLEAN.replace(",", ";"), {}),
    "decimal commas": (CLEAN.replace(",", ";").replace(".", ","), {"decimal": ","}),
    "titles": ('"Study, ""phase 2""\nfinal",,,,,\n\nPredicts,outcome\n,,,,,\n' + CLEAN, {}),
    "blank rows": ("\n".join([HEADER, "", ROWS[0], "  ", ",,,,,", *ROWS[1:], ",,,,,", "", ""]), {}),
    "spaces": (CLEAN.replace(",", " , ").replace("well", "well\u00a0"), {}),
    "quotes": ("\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in CLEAN.splitlines()), {}),
    "line break in a cell": (CLEAN.replace("a2", '"a,\n""2"""'), {}),
    "hash at the start": (CLEAN.replace("a2", "#2"), {}),
    "empty last column": (CLEAN.replace("\n", ",\n"), {}),
    "capitals": (CLEAN.replace(HEADER, HEADER.upper()).replace("true", "TRUE"), {}),
    "exponent": (CLEAN.replace("1000", "1.00E+03"), {}),
    "decomposed accent": (CLEAN.replace("è", "e\u0300", 1), {}),
    "cp1252": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "utf-16": (CLEAN.replace(",", "\t").encode("utf-16"), {"encoding": "utf-16"}),
    "gzip": (gzip.compress(CLEAN.encode()), {"name": "T.CSV.GZ"}),
    "filled": (CLEAN.replace("-3.25", ""), {"fill": {"dose": -3.25}}),
}  # fmt: skip


@pytest.mark.parametrize(("content", "options"), SAME.values(), ids=SAME)
def test_a_saved_file_gives_the_clean_result(content, options):
    loaded = load(content, **options)
    assert rows(loaded["train"]) == (INPUTS, TARGETS)
    assert loaded["resolved"] == {"classes": ["très mal", "well"]}


@pytest.mark.parametrize("cell", ["", "n/a", "NaN", "inf", "1e39", "#DIV/0!", '"1,000"', "10%", "(3)", "1_000", "1/2"])
def test_a_bad_number_is_named_by_file_line_and_column(cell):
    content = "Title\n\n" + CLEAN.replace("a1", '"a\n1"').replace("a2,", "\n,,,,,\na2,").replace("1000", cell)
    with pytest.raises(
        fedctl.SpecError, match=r"t\.csv, line 9, column 'dose': .* not a plain, finite number"
    ) as error:
        load(content)
    assert cell.strip('"') in str(error.value)


REFUSED = {
    "line 4: 7 cells, but the header has 6": (CLEAN.replace("1000", "1,000"), {}),
    "line 4: 5 cells.*before column 'outcome'": (CLEAN.replace("a3,", ""), {}),
    "cannot read .*t.csv": (CLEAN.replace("1000", "1,000,000,000"), {}),
    "a quote below line 3 is never closed": (CLEAN.replace("a3", '"a3'), {}),
    "line 4, column 'id': a lone quote": (CLEAN.replace("a2", '"').replace("a3", '"'), {}),
    "line 6, column 'id': 'Total' looks like a row of totals": (CLEAN + "Total,,140,998.75,2,4\n", {}),
    "line 6, column 'site': 'Mean' looks like": (CLEAN + ",Mean,35,249.7,0.5,well\n", {}),
    "line 6, column 'id': 'a Total' looks like": (CLEAN + "a Total,,140,998.75,2,well\nTotal,,140,998.75,2,well", {}),
    "NUL characters.*utf-16": (CLEAN.replace("è", "e").encode("utf-16-le"), {}),
    "Maximum line size": (CLEAN.replace("a1", "a" * 3_000_000), {}),
    "line 6, column 'age': 'age'": (CLEAN + CLEAN, {}),
    "rows above its header": ("\n".join([ROWS[0], HEADER, *ROWS[1:]]), {}),
    "line 2, column 'dose': '1,5'.*decimal": (CLEAN.replace(",", ";").replace(".", ","), {}),
    "line 2, column 'dose': '1.5'": (CLEAN, {"decimal": ","}),
    "cannot be read as utf-8.*cp1252": (CLEAN.encode("cp1252"), {}),
    "cannot be read as klingon": (CLEAN, {"encoding": "klingon"}),
    "no column 'dose'; did you mean 'doses'": (CLEAN.replace("dose", "doses"), {}),
    "no column 'outcome'; did you mean 'outcomes'": (CLEAN.replace("outcome", "outcomes").replace(",", ";"), {}),
    "2 columns named 'age'": (CLEAN.replace("id,", "age,"), {}),
    "no rows": (HEADER, {}),
    "is empty": ("", {}),
    "is a workbook": ("PK", {"name": "t.xlsx"}),
    "cannot read .*t.parquet": (CLEAN, {"name": "t.parquet"}),
    "line 3, column 'outcome': 'très mal' is not in \"classes\"": (CLEAN, {"classes": ["well"]}),
    "line 2, column 'outcome': 'well' is not a plain": (CLEAN, {"classes": "none"}),
    "line 3, column 'site': an empty cell names no client": (CLEAN.replace("south", ""), {"split_by": "site"}),
    "other than the label": (CLEAN, {"features": ["age", "Outcome"]}),
    "listed twice": (CLEAN, {"classes": ["well", "well"]}),
    "data.scaling: the feature 'dose' is missing": (CLEAN, {"scaling": {"age": (0, 1)}}),
    "data.fill: 'id' is not one of the features": (CLEAN, {"fill": {"id": 0}}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    content, options = REFUSED[message]
    with pytest.raises(fedctl.SpecError, match=message):
        load(content, **options)


@pytest.mark.parametrize(
    ("labels", "classes", "targets"),
    [
        (["10", "2", "2.0"], [2, 10], [1, 0, 0]),
        (["TRUE", "false", "True"], [False, True], [1, 0, 1]),
        (["01", "1", "02"], ["01", "02", "1"], [0, 2, 1]),
        (["no", "None", "yes"], ["None", "no", "yes"], [1, 0, 2]),
        (["0.5", "2", "1.25"], "none", [0.5, 2, 1.25]),
    ],
)
def test_classes_are_found_and_then_repeat(labels, classes, targets):
    loaded = load(labelled(*labels), features=None)
    assert json.dumps(loaded["resolved"]) == json.dumps({"features": ["x"], "classes": classes})
    assert rows(loaded["train"])[1] == targets
    assert rows(load(labelled(*labels), **loaded["resolved"])["train"])[1] == targets


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["0", "1", "l"], "line 4.*'l' is text among labels that are numbers"),
        (["0", "1", "1.5"], "line 4.*'1.5' is a fraction"),
        (["a", "", "b"], "line 3.*missing label"),
        (["a", "#N/A", "b"], "line 3.*missing label"),
        (["cat", "dog", "Cat"], "line 4.*nearly the same as 'cat'"),
        (range(30, 90), "may be measurements"),
        (range(5000), "more than 1000 classes"),
    ],
)
def test_doubtful_labels_are_not_guessed(labels, message):
    with pytest.raises(fedctl.SpecError, match=message):
        load(labelled(*labels), features=None)


def test_total_can_be_a_value():
    assert rows(load(CLEAN.replace("a2", "total").replace("a4", "total"))["train"]) == (INPUTS, TARGETS)


@pytest.mark.parametrize("index", ["", "Unnamed: 0", "__index_level_0__"])
def test_a_frames_index_is_no_feature_and_a_label_can_hold_its_own_name(index):
    loaded = load(f"{index},x,spam\n0,1.5,spam\n1,2.5,ham\n", label="spam", features=None)
    assert rows(loaded["train"]) == ([[1.5], [2.5]], [1, 0])


def test_categories_become_one_input_each():
    loaded = load(features=["site", "age"], categories={"site": ["south", "east", "north"]})
    assert rows(loaded["train"])[0][:2] == [[0, 0, 1, 30], [1, 0, 0, 50]]


def test_scaling_comes_from_the_training_file_alone():
    test_path = write(f"{HEADER}\nb1,north,135,0,true,new\n", "test.csv")
    loaded = load(CLEAN.replace("false", "true"), features=["age", "smoker"], scaling=None, test_path=test_path)
    assert loaded["resolved"]["scaling"] == {"age": [35, pytest.approx(125**0.5)], "smoker": [1, 1]}
    assert rows(loaded["test"]) == ([[pytest.approx(100 / 125**0.5), 0]], [0])


def test_parquet_gives_what_csv_gives():
    write(CLEAN)
    path = as_parquet("SELECT * REPLACE (dose::DECIMAL(9, 2) AS dose, age::VARCHAR AS age) FROM 't.csv'")
    assert rows(table(path, "outcome", FEATURES, scaling="none")["train"]) == (INPUTS, TARGETS)


@pytest.mark.parametrize("value", ["NULL::INT", "'nan'::DOUBLE", "DATE '2024-01-02'", "[1, 2]"])
def test_a_bad_parquet_cell_is_named(value):
    with pytest.raises(fedctl.SpecError, match=r"t\.parquet, row 1, column 'x'"):
        table(as_parquet(f"SELECT {value} AS x, 1 AS y"), "y")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_paths_and_columns_are_only_text(suffix):
    column = "*\"; SELECT ? $file #1 '--"
    quoted = '"' + column.replace('"', '""') + '"'

    def make(name, value):
        name = f"y=9/{name}.{suffix}"  # a folder that looks like a Hive partition
        select = f"SELECT {value} AS {quoted}, 1 AS y"
        return write(f"{quoted},y\n{value},1\n", name) if suffix == "csv" else as_parquet(select, name)

    make("it's ab", 1)
    loaded = table(make("it's [a]*", 2), "y", [column], scaling="none")
    assert (rows(loaded["train"]), loaded["resolved"]) == (([[2]], [0]), {"classes": [1]})


@settings(max_examples=60, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(len(HEADER) + 1, len(CLEAN)), st.text(',;\n\r\t" \\#\0x', min_size=1, max_size=3))
def test_damage_never_drops_a_row_in_silence(at, junk):
    try:
        loaded = load(CLEAN[:at] + junk + CLEAN[at:])
    except fedctl.SpecError as error:
        assert "t.csv" in str(error)
    else:
        assert rows(loaded["train"])[0] == INPUTS


def test_reading_leaves_no_thread_or_file_open():
    write(CLEAN)
    script = """
import os, pathlib
from fedctl_plugins.data.table import table
count = lambda: [len(os.listdir(f"/proc/self/{what}")) for what in ("task", "fd")]
before = count()
table(pathlib.Path("t.csv"), "outcome", ["age"])
assert count() == before
"""
    if sys.platform != "linux":
        pytest.skip("needs /proc")
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    with pytest.raises(fedctl.SpecError, match=r"\[table\]"):
        load()


def table_job(config=None, **data):
    return job(
        workflow={"type": "fedavg", "num_rounds": 2},
        clients={"names": ["north", "south"], "config": config or {}},
        model={"type": "mlp", "sizes": [3, 2]},
        trainer="supervised",
        data={"type": "table", "label": "outcome", "features": FEATURES, **data},
    )


@pytest.mark.parametrize("way", ["path", "config"])
def test_a_file_for_each_site_equals_one_split_file(way):
    """Each site has only one of the two classes, so on its own it would number that class 0."""
    write(CLEAN)
    split = fedctl.run(table_job(path="t.csv", split_by="site"))
    paths = {"north": "north.csv", "south": "south.csv"}
    for site, name in paths.items():
        write("\n".join([HEADER, *(row for row in ROWS if site in row)]), name)
    config = {site: {"data": {"path": name}} for site, name in paths.items()}
    apart = fedctl.run(table_job(path=paths) if way == "path" else table_job(config))
    data = json.loads((apart.path / "job.json").read_text())["data"]
    assert (data["classes"], data["scaling"]["age"]) == (["très mal", "well"], [35, pytest.approx(125**0.5)])
    for result in (apart, fedctl.run(apart.path / "job.json")):
        assert all(torch.equal(result.model.params[key], value) for key, value in split.model.params.items())


def test_a_client_without_rows_is_refused():
    write(CLEAN.replace("south", "north"))
    with pytest.raises(fedctl.SpecError, match="no data for the client 'south'"):
        fedctl.run(table_job(path="t.csv", split_by="site"))
    assert fedctl.run(table_job({"south": {"data": {"split_by": None}}}, path="t.csv", split_by="site")).history


def test_rows_of_an_unknown_client_are_refused():
    write(CLEAN.replace("a3,north", "a3,North"))
    with pytest.raises(fedctl.SpecError, match="'North', which is not a client"):
        fedctl.run(table_job(path="t.csv", split_by="site"))
