"""Seeded miniature checkpoints, written by transformers so that it can serve as their oracle."""

import json

import tokenizers
import torch
import transformers

SMOLVLM_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}: "
    "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
_CORPUS = ["User: What is in this picture?\n\nAssistant: the answer is there. 你好"] * 4


def byte_level_tokenizer(special_tokens, **named_tokens):
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    inner.train_from_iterator(_CORPUS, trainer)
    inner.add_special_tokens(special_tokens)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **named_tokens)


def randomise(model, seed):
    """With weights this large, attention is sharp and a small mistake moves the logits."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() == 1:
            parameter.data = 0.2 * noise + name.endswith("weight")
        elif name.endswith(("embed_tokens.weight", "position_embedding.weight")):
            parameter.data = 0.5 * noise
        else:
            parameter.data = 1.5 * noise / parameter[0].numel() ** 0.5
    return model.to(torch.bfloat16)


def smolvlm(folder, *, tile=64, patch=8, merge=2, seed=0):
    """Two tiles to a side by default, each of (tile / patch / merge) ** 2 tokens."""
    rows = [f"<row_{r}_col_{c}>" for r in range(1, 7) for c in range(1, 7)]
    markers = ["<fake_token_around_image>", "<global-img>", "<image>", "<end_of_utterance>"]
    tokenizer = byte_level_tokenizer(
        ["<|im_start|>", *markers, *rows], eos_token="<end_of_utterance>"
    )
    ids = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.Idefics3Config(
        text_config={
            "model_type": "llama",
            "vocab_size": len(tokenizer) + 5,  # real vocabularies are padded too
            "hidden_size": 48,
            "intermediate_size": 100,
            "num_hidden_layers": 2,
            "num_attention_heads": 6,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "max_position_embeddings": 32768,
            "rope_theta": 1000.0,
            **ids,
        },
        vision_config={
            "hidden_size": 32,
            "intermediate_size": 52,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": tile,
            "patch_size": patch,
        },
        scale_factor=merge,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=None,
    )
    randomise(transformers.Idefics3ForConditionalGeneration(config), seed).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    files = {
        "chat_template.json": {"chat_template": SMOLVLM_TEMPLATE},
        "processor_config.json": {"image_seq_len": (tile // patch // merge) ** 2},
        "preprocessor_config.json": {
            "image_processor_type": "Idefics3ImageProcessor",
            "processor_class": "Idefics3Processor",
            "size": {"longest_edge": 2 * tile},
            "max_image_size": {"longest_edge": tile},
        },
    }
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values))
    return folder
