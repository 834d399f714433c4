"""The next-item example, and its reader of ratings."""

import csv
import functools
import re
from collections import defaultdict

import pytest

from tests.support import ROOT, host_only, run_python

pytestmark = host_only
SCRIPT = ROOT / "examples" / "recommend.py"
MOVIELENS = ROOT / "build" / "movielens" / "ml-100k.inter"
CLEAN = """user_id,item_id,rating,date
ann,pear,4,2024-02-01
bob,fig,5,2024-01-02
ann,fig,3,2024-01-13
ann,plum,1,2024-01-02
ann,fig,2,2024-03-04
"""


def dated(pattern):
    return re.sub(r"(\d{4})-(\d\d)-(\d\d)", pattern, CLEAN)


def read(tmp_path, text, **options):
    from helpers.recommending.ratings import read_ratings

    (tmp_path / "ratings.csv").write_bytes(text.encode())
    users, items, histories = read_ratings(tmp_path / "ratings.csv", **options)
    return {user.lower(): [items[n].lower() for n in x] for user, x in zip(users, histories)}


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CLEAN, {}),
        (CLEAN.replace(",", ";").replace("\n", "\r\n"), {}),
        ("\ufeff" + CLEAN.replace(",", " \t"), {}),
        (CLEAN.upper().replace("_", " "), {}),
        ("Ratings, by date\n\n" + CLEAN.replace("\n", "\n,,,\n\n"), {}),
        (dated(r"\3.\2.\1"), {}),
        (dated(r"\2/\3/\1 9:30 PM"), {}),
        (dated(r"\1\2\3"), {}),
        (CLEAN.replace("2024-02-01", '"Feb 1, 2024"'), {}),
        (dated(r"\3/\2/\1").replace("13/", "12/"), {"dates": "day-first"}),
        (CLEAN.replace("bob,fig", "bob,FIG"), {"case": "ignore"}),
        (CLEAN.replace(",", "|").replace("_", " "), {}),
        (
            CLEAN.replace("user_id", "Who").replace("rating", "time"),
            {"columns": {"user": "who", "time": "Date"}},
        ),
    ],
)
def test_ratings_as_people_save_them(tmp_path, text, options):
    assert read(tmp_path, text, **options) == {"ann": ["plum", "fig", "pear"], "bob": ["fig"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header names"),
        (CLEAN.partition("\n")[2], "names the user; pass --user-column"),
        (CLEAN.partition("\n")[0], "no ratings"),
        (CLEAN.replace("rating", "time"), "'time' and 'date' could each be the time"),
        (CLEAN.replace("bob", ""), "line 3: the user is missing"),
        (CLEAN.replace("plum", "#N/A"), "line 5: the item is missing"),
        (CLEAN.replace("5,", "4,5,"), "4 fields in line 3, saw 5"),
        (CLEAN.replace("bob,fig", "bob,FIG"), "'FIG' and 'fig' differ only in case"),
        (dated(r"\3/\2/\1").replace("13/", "12/"), "line 2: '01/02/2024' has two readings"),
        (CLEAN.replace("2024-03-04", "March"), "line 6: cannot read the time 'March'"),
        (dated("8.81E+08"), "line 2: the time is missing"),
    ],
)
def test_a_doubtful_file_is_refused(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_a_whole_number_is_one_id_however_it_is_written(tmp_path):
    text = "user,item,time\n12,7.0,1\n12.0,7,2\n012,7.5,3\n12,9007199254740993.0,4\n"
    assert read(tmp_path, text) == {"12": ["7", "9007199254740993"], "012": ["7.5"]}


def served(folder):
    best = defaultdict(list)
    for row in csv.DictReader((folder / "recommendations.csv").read_text("utf-8").splitlines()):
        best[row["user"]].append(row["item"])
    return best


def test_a_few_ratings_serve_only_what_is_unseen(tmp_path):
    (tmp_path / "own.csv").write_text(CLEAN)
    run_python(SCRIPT, "own.csv", "--steps", 2, cwd=tmp_path)
    assert {user: set(items) for user, items in served(tmp_path).items()} == {
        "bob": {"pear", "plum"}
    }
    serve = functools.partial(run_python, SCRIPT.with_name("serve.py"), cwd=tmp_path)
    assert serve("--users", "Bob").stdout == (tmp_path / "recommendations.csv").read_text()
    assert serve("--history", "plum", "fig").stdout == "user,rank,item\nnew,1,pear\n"
    assert "not know these items: kiwi" in serve("--history", "kiwi", check=False).stderr
    refused = run_python(SCRIPT, "own.csv", "--output", "own.csv", cwd=tmp_path, check=False)
    assert "a file of its own" in refused.stderr and (tmp_path / "own.csv").read_text() == CLEAN


@pytest.mark.skipif(not MOVIELENS.exists(), reason="needs MovieLens: run `make ratings`")
def test_the_model_beats_popularity_on_movielens(tmp_path):
    printed = run_python(SCRIPT, "--steps", 200, cwd=tmp_path).stdout
    popular, model, quantised = map(float, re.findall(r"hit rate ([\d.]+)", printed))
    assert model > 1.2 * popular and abs(quantised - model) < 0.01
    best = served(tmp_path)
    assert len(best) == 943 and {len(set(items)) for items in best.values()} == {10}
    assert not any(row[1] in best[row[0]] for row in map(str.split, MOVIELENS.open()))
