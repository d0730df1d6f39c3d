import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import cohen_kappa_score
from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification

from finrl_baseline.news.agreement import compute_agreement
from finrl_baseline.news.config import LabelsConfig
from finrl_baseline.news.distillation import fit_head
from finrl_baseline.news.encoders import apply_head
from finrl_baseline.news.labels import compute_holdout_mask, read_labels
from tradeground_base.artifacts import read_manifest
from tradeground_base.errors import UserError

SENTIMENT_SCORES = {"crash": 1, "flat": 3, "boom": 5}
RISK_SCORES = {"hack": 4, "audit": 2}


@pytest.fixture(scope="module")
def encoder(tiny_model, tmp_path_factory):
    """A random BERT whose head always predicts the class Negative."""
    directory = tmp_path_factory.mktemp("bert")
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    classes = {0: "Positive", 1: "Negative", 2: "Neutral"}
    model = BertForSequenceClassification(BertConfig(vocab_size=len(tokenizer), id2label=classes, **sizes))
    model.classifier.weight.data[:] = 0
    model.classifier.bias.data[:] = torch.tensor([0.2, 0.7, 0.1]).log()
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def write_labels(count=120, path="labels.csv"):
    rng = np.random.default_rng(0)
    sentiment_words = rng.choice(list(SENTIMENT_SCORES), count)
    risk_words = rng.choice(list(RISK_SCORES), count)
    rows = {
        "date_time": pd.date_range("2024-01-01 00:30", periods=count, freq="h"),
        "title": [f"{sentiment_words[number]} {risk_words[number]} {number}" for number in range(count)],
        "sentiment_score": [SENTIMENT_SCORES[mood] for mood in sentiment_words],
        "risk_score": [RISK_SCORES[danger] for danger in risk_words],
    }
    pd.DataFrame(rows).to_csv(path, index=False)
    return pd.DataFrame(rows)


def test_distilled_scorer_beats_majority_baseline_and_scores_news(cli, encoder):
    labels = write_labels()
    command = f"train scorer --labels labels.csv --encoder {encoder} --out fast --json"
    trained = cli(command).json
    for aspect in ("sentiment", "risk"):
        exact = trained["held_out"]["labels.csv"][aspect]["exact"]
        assert exact["agreement"] > 0.9 > 0.7 > exact["majority"]
    (span,) = read_manifest(Path("fast")).trained_on
    assert f"{span.end:%d %H:%M}" == "04 17:30"  # the 90th article
    assert cli(command).json == trained
    assert "holds other work" in cli(command, "--held-out", 0.5).error

    checked = cli("data check-scorer --labels labels.csv --scorer fast --json").json
    assert (checked["articles"], checked["left_out_as_trained_on"]) == (30, 90)
    assert checked["agreement"] == trained["held_out"]

    assert cli("data score-news labels.csv --out scored.csv --scorer fast --rescore").code == 0
    assert np.mean(pd.read_csv("scored.csv")["risk_score"] == labels["risk_score"]) > 0.9
    assert "not a trained agent" in cli("run --market sim:easy --agent fast").error
    Path("fast/heads.safetensors").write_text("cut")
    assert "is damaged" in cli("data check-scorer --labels labels.csv --scorer fast").error


def test_too_few_labels_are_rejected(cli, encoder):
    write_labels(12)
    assert "(got 9)" in cli(f"train scorer --labels labels.csv --encoder {encoder}").error


def test_classifier_scores_sentiment_only(cli, encoder, tiny_model):
    write_labels(3)
    command = "data score-news labels.csv --rescore --dtype float32 --scorer"
    assert cli(command, f"classifier:{encoder}", "--out", "scored.csv").code == 0
    table = pd.read_csv("scored.csv")
    assert table[["sentiment_score", "confidence_score_sentiment"]].values.tolist() == [[2, 0.7]] * 3
    assert table["risk_score"].isna().all()
    assert "has the classes label_0" in cli(command, f"classifier:{tiny_model}", "--out", "other.csv").error


def test_head_matches_sklearn_logistic_regression():
    rng = np.random.default_rng(0)
    embeddings = rng.normal(1, 1, (200, 6))
    classes = (embeddings[:, :5] + rng.normal(size=(200, 5))).argmax(1)
    head = fit_head(torch.tensor(embeddings).float(), torch.tensor(classes), penalty=2.0)
    expected = LogisticRegression(alpha=2.0, tol=1e-8).fit(embeddings, classes).predict_proba(embeddings)
    assert np.allclose(apply_head(head, torch.tensor(embeddings).float()).softmax(1), expected, atol=2e-3)


def test_agreement_counts_missing_score_as_mismatch():
    labels = np.array([4.0, 4, 4, 3, 2])
    scores = np.array([4.0, 5, np.nan, 3, 3])
    report = compute_agreement(labels, scores)
    assert (report["exact"]["agreement"], report["side"]["agreement"], report["side"]["majority"]) == (0.4, 0.6, 0.6)
    assert report["exact"]["kappa"] == pytest.approx(cohen_kappa_score(labels, np.nan_to_num(scores)))


def test_sentence_file_is_decoded_and_deduplicated(tmp_path):
    lines = "Sales rose @ Köln .@positive\r\n\r\nSales fell .@negative\r\nSales fell .@negative\r\nIt is .@neutral\r\n"
    (tmp_path / "bank.txt.gz").write_bytes(gzip.compress(lines.encode("latin-1")))
    (tmp_path / "more.jsonl").write_text('{"sentence": "Fine", "label": "Bullish"}\n{"sentence": "?", "label": null}')
    with pytest.raises(UserError, match="--encoding latin-1"):
        read_labels(LabelsConfig(labels=f"{tmp_path}/bank.txt.gz"))
    rows = read_labels(LabelsConfig(labels=f"{tmp_path}/bank.txt.gz,{tmp_path}/more.jsonl", encoding="latin-1"))
    assert rows[["article", "sentiment"]].values.tolist() == [
        ["Sales rose @ Köln .", 4],
        ["Sales fell .", 2],
        ["It is .", 3],
        ["Fine", 4],
    ]
    assert compute_holdout_mask(rows[:3], 0.3, seed=0).sum() == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\nGood,4\nBad,0\n", "row 3: label '0' is not a label"),
        ("a.csv", "text,risk\nGood,positive\n", "row 2: risk 'positive' is not a label"),
        ("a.csv", "text,mood\nGood,4\n", "needs a sentiment_score, risk_score or label column"),
        ("a.csv", "text,label\nGood,\n", "has no article with a label"),
        ("a.txt", "Good@positive\nNo label here\n", "row 2: label 'No label here' is not a label"),
        ("a.txt", "", "has no article with a label"),
        ("a.txt.gz", "Not packed", "cannot be read"),
    ],
)
def test_invalid_labels_are_rejected(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        read_labels(LabelsConfig(labels=[tmp_path / name]))
