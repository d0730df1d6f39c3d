"""Arguments of `save_tiny_model` for architectures that differ from Llama in ways that matter to this project."""

_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_IMAGE = {**_VISION, "image_size": 28, "patch_size": 14}
_SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA3 = {"kind": "gemma3_text", "head_dim": 16, **_SLIDING}
_PER_LAYER_INPUTS = {"vocab_size_per_layer_input": 480, "hidden_size_per_layer_input": 8}
_ROUTED_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}

ARCHITECTURES = {
    "llama": {"kind": "llama"},
    "gpt2": {"kind": "gpt2"},
    "mistral": {"kind": "mistral", "sliding_window": 6},
    "olmo3": {"kind": "olmo3", **_SLIDING},
    "lfm2": {"kind": "lfm2", "layer_types": ["conv", "full_attention"]},
    "gemma3_text": _GEMMA3,
    "gemma3": {**_GEMMA3, "multimodal": {"model_type": "gemma3", "vision_config": _IMAGE, "mm_tokens_per_image": 4}},
    "gemma3n": {
        "kind": "gemma3n_text",
        "head_dim": 16,
        "num_kv_shared_layers": 0,
        "laurel_rank": 4,
        "activation_sparsity_pattern": [0.0, 0.0],
        **_PER_LAYER_INPUTS,
        **_SLIDING,
    },
    "gemma4": {
        "kind": "gemma4_text",
        "head_dim": 16,
        "global_head_dim": 16,
        "multimodal": {
            "model_type": "gemma4",
            "vision_config": {**_VISION, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
        },
        "pad_token_id": 0,
        **_PER_LAYER_INPUTS,
        **_SLIDING,
    },
    "mistral3": {
        "kind": "mistral",
        "sliding_window": None,
        "multimodal": {"model_type": "mistral3", "vision_config": {"model_type": "pixtral", **_IMAGE}},
    },
    "deepseek_v3": {
        "kind": "deepseek_v3",
        "num_key_value_heads": 4,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
        **_ROUTED_EXPERTS,
    },
    "glm4_moe": {"kind": "glm4_moe", "head_dim": 16, **_ROUTED_EXPERTS},
    "phimoe": {"kind": "phimoe", "num_local_experts": 4, "sliding_window": 16},
    "phi3_longrope": {
        "kind": "phi3",
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 64,
        "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [8.0] * 8},
    },
}
