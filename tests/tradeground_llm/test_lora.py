import pytest
import torch
from transformers import TrainingArguments

from tests.support.architectures import ARCHITECTURES
from tradeground_llm.architecture import find_text_decoder
from tradeground_llm.finetuning import load_trainable_model
from tradeground_llm.finetuning_config import FineTuningConfig
from tradeground_llm.loading import load_model

CPU = torch.device("cpu")
TOKENS = torch.arange(20, 32)[None]


@pytest.fixture
def trainable_model_loader(tmp_path):
    arguments = TrainingArguments(tmp_path, use_cpu=True, report_to="none")
    return lambda directory, **config: load_trainable_model(
        FineTuningConfig(model=directory, dtype="float32", **config), arguments
    )


def list_trainable_names(model):
    return [name for name, weight in model.named_parameters() if weight.requires_grad]


@pytest.mark.parametrize("full_weights", [False, True])
@pytest.mark.parametrize("architecture", ["gemma3", "gemma4", "mistral3"])
def test_every_trainable_weight_of_a_multimodal_model_gets_a_gradient(
    save_tiny_model, trainable_model_loader, architecture, full_weights
):
    model = trainable_model_loader(save_tiny_model(**ARCHITECTURES[architecture]), full_weights=full_weights)
    model(input_ids=TOKENS).logits.sum().backward()
    names_with_gradient = [name for name, weight in model.named_parameters() if weight.grad is not None]
    assert names_with_gradient == list_trainable_names(model)
    assert any("q_proj" in name for name in names_with_gradient)


@pytest.mark.parametrize("layer_count", [2, 24])
@pytest.mark.parametrize("architecture", ["deepseek_v3", "glm4_moe"])
def test_adapter_skips_routed_experts_also_after_reloading(
    save_tiny_model, trainable_model_loader, tmp_path, architecture, layer_count
):
    model = trainable_model_loader(save_tiny_model(**ARCHITECTURES[architecture], num_hidden_layers=layer_count))
    names = list_trainable_names(model)
    assert not [name for name in names if ".experts." in name or ".gate." in name]
    assert any("layers.0.mlp.up_proj" in name for name in names)
    assert any("layers.1.mlp.shared_experts.up_proj" in name for name in names)
    model.save_pretrained(tmp_path / "adapter")
    assert list_trainable_names(trainable_model_loader(str(tmp_path / "adapter"))) == names


def test_layers_and_modules_select_within_the_text_decoder(save_tiny_model, trainable_model_loader):
    model = trainable_model_loader(save_tiny_model(**ARCHITECTURES["gemma3"]), layers="0", modules="q_proj")
    adapted_names = [name for name, _ in model.named_modules() if name.endswith("lora_A")]
    assert adapted_names == ["base_model.model.model.language_model.layers.0.self_attn.q_proj.lora_A"]


@pytest.mark.parametrize("task", ["TOKEN_CLS", "SEQ_CLS"])
@pytest.mark.parametrize("architecture", ["gemma3_text", "gemma3", "gemma3n", "gemma4", "olmo3", "mistral3"])
def test_classifier_has_the_language_model_weights(save_tiny_model, architecture, task):
    directory = save_tiny_model(**ARCHITECTURES[architecture])
    classifier = load_model(directory, CPU, torch.float32, task=task, num_labels=1)
    _, expected_decoder = find_text_decoder(load_model(directory, CPU, torch.float32))
    torch.testing.assert_close(find_text_decoder(classifier)[1].state_dict(), expected_decoder.state_dict())
    assert classifier(input_ids=TOKENS).logits.shape == ((1, 12, 1) if task == "TOKEN_CLS" else (1, 1))
