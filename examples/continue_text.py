"""Continue a prompt with GPT-2's published weights, from Hugging Face's hub or from a folder."""

import argparse

from tokenizers import Tokenizer

import dpkernels as dk
from helpers.networks import gpt2, hub

ARCHITECTURE = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


def pretrained(model):
    """Its parameters and its configuration."""
    config = hub.configuration(model, ARCHITECTURE)
    tensors = dk.load(hub.file_of(model, "model.safetensors"))
    masks = (".attn.bias", ".attn.masked_bias")
    return {
        name.removeprefix("transformer."): dk.astype(tensor, dk.float32)
        for name, tensor in tensors.items()
        if not name.endswith(masks)
    }, config


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tokens", type=int, default=60)
    parser.add_argument("--temperature", type=float, default=0.7, help="0 takes the likeliest")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.tokens < 0 or not options.temperature >= 0:
        parser.error("--tokens and --temperature must be at least 0")
    params, config = pretrained(options.model)
    tokenizer = Tokenizer.from_file(str(hub.file_of(options.model, "tokenizer.json")))
    prompt, end = tokenizer.encode(options.prompt).ids, config["eos_token_id"]
    if len(prompt) > config["n_positions"]:
        parser.error(f"the prompt has {len(prompt)} tokens, past {config['n_positions']}")
    tokens = []
    for token in gpt2.continued(
        params, config["n_head"], prompt or [end], options.tokens, options.temperature, options.seed
    ):
        if token == end:
            break
        tokens.append(token)
    print(tokenizer.decode(prompt + tokens))


if __name__ == "__main__":
    main()
