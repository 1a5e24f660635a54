"""Tiny models of families unlike GPT-2 and Llama, each unusual in its own way."""

import transformers

from tests import tiny

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": tiny.CONTEXT,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
HALF_WINDOWED = {
    "sliding_window": tiny.WINDOW,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
# The name of the config's class, and what differs from SIZES.
FAMILIES = {
    "cohere": ("CohereConfig", {"logit_scale": 0.0625}),
    "granite": ("GraniteConfig", {"logits_scaling": 4.0, "residual_multiplier": 0.5}),
    "mixtral": ("MixtralConfig", EXPERTS),
    # As in the published model, an expert is as wide as the residual stream.
    "gpt_oss": ("GptOssConfig", EXPERTS | HALF_WINDOWED | {"intermediate_size": 32}),
    "qwen3_moe": (
        "Qwen3MoeConfig",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    ),
    "qwen3_5": (
        "Qwen3_5TextConfig",
        {
            "layer_types": ["linear_attention", "full_attention"] * 2,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
    ),
    "windowed_mistral": ("MistralConfig", HALF_WINDOWED),
    "olmo2": ("Olmo2Config", {}),
    "olmo3": ("Olmo3Config", HALF_WINDOWED),
    "smollm3": ("SmolLM3Config", {"no_rope_layer_interval": 2}),
    "glm4": ("Glm4Config", {}),
    "phi3": ("Phi3Config", {}),
    "gemma3": ("Gemma3TextConfig", HALF_WINDOWED),
    "gemma4": (
        "Gemma4TextConfig",
        HALF_WINDOWED
        | {
            "global_head_dim": 16,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": 512,
        },
    ),
    "opt350": (
        "OPTConfig",
        {"ffn_dim": 48, "word_embed_proj_dim": 16, "do_layer_norm_before": False},
    ),
}


def save(family, folder, context=tiny.CONTEXT):
    tokenizer, (name, options) = tiny.make_tokenizer(), FAMILIES[family]
    sizes = SIZES | options | {"vocab_size": len(tokenizer), "max_position_embeddings": context}
    if family == "opt350":
        sizes = {
            k: v
            for k, v in sizes.items()
            if k not in ("num_key_value_heads", "head_dim", "intermediate_size")
        }
    config = getattr(transformers, name)(**sizes)
    tiny.randomise(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_multimodal(folder):
    """A Gemma-3 with a vision tower, and no processor."""
    tokenizer = tiny.make_tokenizer()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
    config = transformers.Gemma3Config(
        text_config=SIZES | {"vocab_size": len(tokenizer)},
        vision_config=vision,
        mm_tokens_per_image=4,
    )
    tiny.randomise(transformers.Gemma3ForConditionalGeneration(config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
