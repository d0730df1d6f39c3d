"""Scorers that need one forward pass of a text encoder: a pretrained classifier, and a distilled scorer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from finrl_baseline.news.config import SCORER_KIND
from finrl_baseline.news.scores import ASPECTS, SCORE_VALUES, SENTIMENT_LABEL_SCORES, ArticleScores, AspectScore
from tradeground_base.artifacts import read_finished_manifest
from tradeground_base.errors import UserError
from tradeground_base.files import hash_files, hash_json
from tradeground_base.hardware import select_device, select_dtype
from tradeground_llm.model_files import compute_model_hash, make_load_error, resolve_model_directory

HEADS_FILENAME = "heads.safetensors"
TRAINING_HASHES_KEY = "trained_on"
_MAX_TOKENS = 256
_BATCH_SIZE = 32


@dataclass(frozen=True)
class TextEncoder:
    name: str
    device: str = "auto"
    dtype: str = "auto"
    is_classifier: bool = False

    @cached_property
    def model(self) -> Any:
        from transformers import AutoModel, AutoModelForSequenceClassification
        from transformers.utils import logging

        logging.disable_progress_bar()
        directory = resolve_model_directory(self.name)
        device = select_device(self.device)
        model_class = AutoModelForSequenceClassification if self.is_classifier else AutoModel
        try:
            return model_class.from_pretrained(directory, dtype=select_dtype(device, self.dtype)).to(device).eval()
        except Exception as error:
            raise make_load_error(self.name, error) from None

    @cached_property
    def tokenizer(self) -> Any:
        from tradeground_llm.loading import load_tokenizer

        tokenizer = load_tokenizer(self.name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer

    def encode_articles(self, articles: Sequence[str]) -> Iterator[tuple[list[int], Tensor]]:
        """Yield batches of article indices and outputs: a classifier's logits, or normalized mean-pooled embeddings."""
        # Sorting by length minimizes padding.
        order = sorted(range(len(articles)), key=lambda index: len(articles[index]))
        for offset in range(0, len(order), _BATCH_SIZE):
            indices = order[offset : offset + _BATCH_SIZE]
            yield indices, self._encode_batch([articles[index] for index in indices])

    @torch.no_grad()
    def _encode_batch(self, texts: list[str]) -> Tensor:
        tokens = self.tokenizer(texts, padding=True, truncation=True, max_length=_MAX_TOKENS, return_tensors="pt")
        output = self.model(**tokens.to(self.model.device))
        if self.is_classifier:
            return output.logits.float().cpu()  # (batch, classes)
        pooled = (output.last_hidden_state.float() * tokens["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(pooled).cpu()  # (batch, embedding_size)


class ClassifierScorer:
    """A sentiment classifier such as FinBERT. It does not score risk."""

    aspects = ("sentiment",)

    def __init__(self, name: str, device: str = "auto", dtype: str = "auto") -> None:
        self.encoder = TextEncoder(name, device, dtype, is_classifier=True)
        self.identity = hash_json(["classifier", compute_model_hash(name), dtype])

    def score_articles(self, articles: Sequence[str]) -> Iterator[dict[int, ArticleScores | None]]:
        labels = [label.lower() for _, label in sorted(self.encoder.model.config.id2label.items())]
        if not set(labels) <= SENTIMENT_LABEL_SCORES.keys():
            raise UserError(
                f"{self.encoder.name} has the classes {', '.join(labels)[:100]}. "
                f"The classes of a sentiment classifier must be among {', '.join(SENTIMENT_LABEL_SCORES)}."
            )
        class_scores = [SENTIMENT_LABEL_SCORES[label] for label in labels]
        for indices, logits in self.encoder.encode_articles(articles):
            scores = _predict_scores(logits, class_scores, "The classifier")
            yield {index: {"sentiment": score} for index, score in zip(indices, scores, strict=True)}


class DistilledScorer:
    """A frozen encoder with one linear head per aspect, which classifies into the five scores."""

    def __init__(self, directory: Path, device: str = "auto", dtype: str = "auto") -> None:
        manifest = read_finished_manifest(directory)
        if manifest.kind != SCORER_KIND:
            raise UserError(f"{directory} contains a {manifest.kind}, not a scorer. Create one with `train scorer`.")
        self.encoder = TextEncoder(manifest.details["encoder"], device, dtype)
        if compute_model_hash(self.encoder.name) != manifest.hashes["encoder"]:
            raise UserError(f"The encoder {self.encoder.name} has changed since {directory} was trained. Train again.")
        heads_path = directory / HEADS_FILENAME
        try:
            self.heads = load_file(heads_path)
        except SafetensorError:
            raise UserError(f"{heads_path} is damaged. Train the scorer again.") from None
        self.max_characters = manifest.config["characters"]
        self.aspects = [aspect for aspect in ASPECTS if aspect in self.heads]
        self.identity = hash_json([hash_files([heads_path]), manifest.hashes["encoder"], self.max_characters, dtype])

    def score_articles(self, articles: Sequence[str]) -> Iterator[dict[int, ArticleScores | None]]:
        """Truncate each article's text to the length used in training, and score it."""
        partitions = (article.partition("\n") for article in articles)
        truncated_articles = [f"{title}\n{text[: self.max_characters]}".strip() for title, _, text in partitions]
        for indices, embeddings in self.encoder.encode_articles(truncated_articles):
            scores = {}
            for aspect in self.aspects:
                logits = apply_head(self.heads[aspect], embeddings)
                scores[aspect] = _predict_scores(logits, SCORE_VALUES, "The distilled scorer")
            yield {index: {aspect: scores[aspect][row] for aspect in scores} for row, index in enumerate(indices)}

    def find_training_articles(self, articles: Sequence[str]) -> list[bool]:
        """Return whether each article's title was in the training split."""
        return torch.isin(hash_titles(articles), self.heads[TRAINING_HASHES_KEY]).tolist()


def hash_titles(articles: Sequence[str]) -> Tensor:
    """Return a 60-bit hash of each title, which does not depend on where the text is truncated."""
    return torch.tensor([int(hash_json(article.partition("\n")[0])[:15], 16) for article in articles])


def apply_head(head: Tensor, embeddings: Tensor) -> Tensor:
    """Return logits of shape (batch, scores). `head` has shape (embedding_size + 1, scores), with the bias last."""
    return embeddings @ head[:-1] + head[-1]


def _predict_scores(logits: Tensor, class_scores: Sequence[int], scorer_name: str) -> list[AspectScore]:
    probabilities, class_indices = logits.softmax(1).max(1)
    scores = []
    for probability, class_index in zip(probabilities.tolist(), class_indices.tolist(), strict=True):
        reason = f"{scorer_name} gives this score a probability of {probability:.0%}."
        scores.append(AspectScore(class_scores[class_index], round(probability, 3), reason))
    return scores
