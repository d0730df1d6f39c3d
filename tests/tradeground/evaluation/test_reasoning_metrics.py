import csv
import shutil

import pandas as pd
import pytest

import tradeground
from tests.support.loopback_llm import LoopbackLlmServer
from trajectories.ratings import compute_rater_agreement

THINKING_BY_MODEL = {
    "sound-model": "The position is 0%, so I want to stay in cash.",
    "unsound-model": "=1+1 The RSI is 250, so I want to be long.",
}


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")

    def generate_completion(request):
        return f"<thinking>{THINKING_BY_MODEL[request.body['model']]}</thinking><action>Hold</action>"

    with LoopbackLlmServer(generate_completion) as server:
        for model in THINKING_BY_MODEL:
            tradeground.run(
                "sim:easy,bars=60", f"openai:{model}", directory / model, base_url=server.url, start="2000-01-03"
            )
    tradeground.run("sim:easy,bars=60", "cash", directory / "cash", start="2000-01-03")
    return directory


@pytest.fixture
def reasoning_reader(cli, runs_directory, tmp_path):
    shutil.copytree(runs_directory, tmp_path / "runs")

    def read_reasoning_metrics():
        (board,) = tradeground.leaderboard().boards
        return {agent["name"]: agent["reasoning"] for agent in board.agents if "reasoning" in agent}

    return read_reasoning_metrics


def test_rules_score_consistency_and_grounding(reasoning_reader):
    metrics = reasoning_reader()
    sound = metrics["sound-model"]
    unsound = metrics["unsound-model"]
    assert (sound["consistent"], sound["contradictory"], sound["false_claims"]) == (1, 0, 0)
    assert (unsound["consistent"], unsound["contradictory"], unsound["false_claims"]) == (0, 1, 1)


def test_judge_caches_completions_and_labels_scores_by_model(cli, reasoning_reader, tmp_path):
    with LoopbackLlmServer(lambda request: f"Reasons.\nScore: {1 if '250' in request.prompt else 4}") as server:
        command = f"trajectories judge runs --judge openai:judge-model --base-url {server.url} --json --samples"
        cli(command, 3)
        rows = cli(command, 5).json["rows"]
    assert len(server.requests) == 10
    assert {row["name"]: row["model_labelled_score"] for row in rows} == {"sound-model": 4, "unsound-model": 1}
    assert reasoning_reader()["sound-model"]["model_labelled"] == {"judge-model": {"score": 4, "decisions": 5}}
    assert reasoning_reader()["sound-model"]["rated_by_people"]["raters"] == 0
    cli("leaderboard --out report.md")
    assert "Model-labelled by judge-model" in (tmp_path / "report.md").read_text()
    assert "must be an LLM" in cli("trajectories judge --judge macd").error


@pytest.fixture
def rating_sheet(cli, reasoning_reader):
    assert "Wrote 8 rows" in cli("trajectories sheet --out sheet.csv --samples 4").out
    return pd.read_csv("sheet.csv", dtype=str)


def test_sheet_is_blind_shuffled_and_escapes_formulas(cli, rating_sheet, tmp_path):
    assert "-model" not in (tmp_path / "sheet.csv").read_text()
    is_unsound = rating_sheet["thinking"].str.startswith("'=1+1").tolist()
    assert sum(is_unsound) == 4
    assert is_unsound not in (sorted(is_unsound), sorted(is_unsound, reverse=True))
    assert "never overwritten" in cli("trajectories sheet --out sheet.csv").error


@pytest.mark.parametrize(
    "csv_options",
    [{}, {"sep": ";", "encoding": "cp1252"}, {"sep": "\t", "encoding": "utf-16", "quoting": csv.QUOTE_ALL}],
)
def test_imported_ratings_are_stored_in_their_runs(cli, rating_sheet, reasoning_reader, csv_options):
    rating_sheet["coherence"] = rating_sheet["thinking"].str.contains("250").map({True: 1, False: 5})
    rating_sheet.assign(completeness=2.0, remark="déjà vu").to_csv("a.csv", index=False, **csv_options)
    rating_sheet.iloc[::-1, ::-1].to_csv("b.csv", index=False, **csv_options)
    option = f"--encoding {csv_options['encoding']}" if csv_options else ""
    cli(f"trajectories rate a.csv --rater first {option}")
    cli(f"trajectories rate a.csv --rater first {option}")
    imported = cli(f"trajectories rate b.csv --rater second --json {option}").json
    assert imported == {"imported": 8, "raters": 2, "agreement": {"coherence": 1, "completeness": None}}
    assert reasoning_reader()["unsound-model"]["rated_by_people"] == {
        "coherence": 1,
        "completeness": 2,
        "decisions": 4,
        "raters": 2,
    }


@pytest.mark.parametrize(
    ("modify_sheet", "expected_message"),
    [
        (lambda sheet: sheet.assign(coherence=[3] * 7 + [6]), "row 9: coherence is '6'"),
        (lambda sheet: sheet.assign(coherence=3, item=[*sheet["item"][:7], "item-0"]), "row 9: 'item-0' is in none"),
        (lambda sheet: pd.concat([sheet.assign(coherence=3), sheet.assign(coherence=4)]), "row 10: row 2 gives"),
        (lambda sheet: sheet.drop(columns="item"), "one column named 'item'"),
        (lambda sheet: sheet, "no scores yet"),
    ],
)
def test_invalid_sheet_stores_no_ratings(cli, rating_sheet, tmp_path, modify_sheet, expected_message):
    modify_sheet(rating_sheet).to_csv("filled.csv", index=False)
    assert expected_message in cli("trajectories rate filled.csv --rater first").error
    assert not list(tmp_path.rglob("ratings.json"))


def test_agreement_matches_krippendorff_example():
    raters = ["123321412...", "1233224125.3", ".3332342251.", "12332441251."]
    rows = [(item, "coherence", int(score)) for scores in raters for item, score in enumerate(scores) if score != "."]
    alphas = compute_rater_agreement(pd.DataFrame(rows, columns=["item", "criterion", "score"]))
    assert alphas["coherence"] == pytest.approx(0.815, abs=5e-4)
