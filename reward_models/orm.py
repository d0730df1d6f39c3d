"""The outcome reward model (ORM), which scores a finished episode.

Its input shows what followed each action, so it cannot be used at decision time.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from playground.protocol.completion import escape_tags
from playground.protocol.number_formatting import format_values
from playground.protocol.observation_fields import parse_observation
from reward_models.base import TrainedRewardModel
from reward_models.config import ORM
from tradeground_base.array_types import Float64Array
from tradeground_base.errors import UserError
from tradeground_llm.loading import Model, Tokenizer, encode_texts, get_context_length

PEFT_TASK = "SEQ_CLS"
_EPISODE_BATCH_SIZE = 16


def format_episode(steps: pd.DataFrame, field_labels: Sequence[str], show_thinking: bool) -> str:
    """Return one line per step: the fields in `field_labels`, the action, the positions and the price changes."""
    rows = []
    price_changes = []
    columns = (steps[name].tolist() for name in ("observations", "thinking", "action", "next_observations"))
    for observations, thinking, action, next_observations in zip(*columns, strict=True):
        before = {field.label: field for field in parse_observation(observations).numeric_fields}
        after = {field.label: field for field in parse_observation(next_observations).numeric_fields}
        prefix = "".join(f"{label} {before[label].text}, " for label in field_labels if label in before)
        if show_thinking and isinstance(thinking, str):
            prefix += f"({escape_tags(' '.join(thinking.split()))}) "
        positions = [f"{label} {after[label].text}" for label in after if label.endswith("position")]
        price_labels = [
            label
            for label in after
            if label.split()[-1] == "price" and label.replace("price", "position") in after and label in before
        ]
        price_changes += [after[label].number / max(before[label].number, 1e-12) - 1 for label in price_labels]
        rows.append((f"{prefix}{action}: ", positions, price_labels))

    change_texts = iter(format_values(np.array(price_changes), "change").to_pylist())
    lines = []
    for prefix, positions, price_labels in rows:
        prices = [f"{label} {next(change_texts)}" for label in price_labels]
        lines.append(prefix + ", ".join(positions + prices))
    return "\n".join([*lines, "Outcome:"])


def encode_episodes(tokenizer: Tokenizer, model: Model, texts: Sequence[str]) -> list[list[int]]:
    rows = encode_texts(tokenizer, texts)
    max_tokens = get_context_length(model)
    if max_tokens and (token_count := max(map(len, rows))) > max_tokens:
        raise UserError(
            f"An episode has {token_count} tokens, and the ORM's context length is {max_tokens}. "
            "Lower episode_steps or facts."
        )
    return rows


@torch.inference_mode()
def score_texts(model: Model, tokenizer: Tokenizer, texts: Sequence[str]) -> Float64Array:
    rows = encode_episodes(tokenizer, model, texts)
    pad_token_id = tokenizer.eos_token_id
    model.config.get_text_config().pad_token_id = pad_token_id  # The classifier reads the last token before padding.
    scores = []
    for offset in range(0, len(rows), _EPISODE_BATCH_SIZE):
        batch = [torch.tensor(row) for row in rows[offset : offset + _EPISODE_BATCH_SIZE]]
        tokens = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=pad_token_id).to(model.device)
        output = model.eval()(input_ids=tokens, attention_mask=tokens != pad_token_id, use_cache=False)
        scores += output.logits[:, 0].tolist()  # logits: (episodes, 1)
    return np.array(scores)


class OutcomeRewardModel(TrainedRewardModel):
    kind = ORM
    task = PEFT_TASK

    def score(self, episodes: Sequence[pd.DataFrame]) -> Float64Array:
        """Each episode is consecutive rows of a run's steps. Scores are comparable only over the same bars."""
        field_labels = self.manifest.details["facts"]
        show_thinking = self.manifest.config["show_thinking"]
        texts = [format_episode(steps, field_labels, show_thinking) for steps in episodes]
        return score_texts(self.model, self.tokenizer, texts)
