"""Train a small GPT-2, character by character, on the language reference that Python ships.

It saves as it goes. Run it again to resume after Ctrl-C, or to sample from the finished model.
"""

import argparse
import functools
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from matplotlib.figure import Figure
from rich.progress import track

import dpkernels as dk
from helpers.networks import gpt2

CONTEXT, WIDTH, HEADS, LAYERS, BATCH = 64, 128, 4, 3, 32
SAVE_EVERY = 100


def corpus():
    """The alphabet, and the tokens for training and held out. Topics repeat paragraphs."""
    paragraphs = list(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    paragraphs = [" ".join(each.split()) + "\n" for each in paragraphs]
    held_out = "".join(paragraphs[::10])
    del paragraphs[::10]
    alphabet, tokens = np.unique(list(held_out + "".join(paragraphs)), return_inverse=True)
    return "".join(alphabet), tokens[len(held_out) :], tokens[: len(held_out)]


def bigram_loss(size, training, held_out):
    counts = np.full((size, size), 0.1)
    np.add.at(counts, (training[:-1], training[1:]), 1)
    return -np.log(counts / counts.sum(1, keepdims=True))[held_out[:-1], held_out[1:]].mean()


def optimizer_for(steps):
    rate = dk.optim.warmup_cosine_decay_schedule(0, 4e-3, steps // 20, steps, 2e-4)
    return dk.optim.chain(dk.optim.clip_by_global_norm(1.0), dk.optim.adamw(rate, b2=0.99))


def training_step(optimizer, params, state, windows):
    loss, gradients = dk.value_and_grad(gpt2.loss)(params, HEADS, windows)
    updates, state = optimizer.update(gradients, state, params)
    return dk.optim.apply_updates(params, updates), state, loss


def step_on_text(optimizer, text, params, state, key):
    key, now = dk.random.split(key)
    starts = dk.random.randint(now, (BATCH, 1), 0, len(text) - CONTEXT)
    windows = dk.take(text, starts + dk.arange(CONTEXT + 1))
    return *training_step(optimizer, params, state, windows), key


def new_run(alphabet, steps):
    first, key = dk.random.split(dk.random.key(0))
    params = gpt2.initial_params(first, len(alphabet), CONTEXT, WIDTH, LAYERS)
    model = {"params": params, "state": optimizer_for(steps).init(params), "key": key}
    return {"alphabet": alphabet, "steps": steps, "losses": [], "held_out": {}, **model}


def train(run, path, training, held_out, until):
    step = dk.jit(functools.partial(step_on_text, optimizer_for(run["steps"])))
    text, evaluate = dk.asarray(training), dk.jit(gpt2.loss, static_argnums=1)
    windows = np.lib.stride_tricks.sliding_window_view(held_out, CONTEXT + 1)[::CONTEXT].copy()
    for done in track(range(len(run["losses"]) + 1, until + 1), "Training"):
        run["params"], run["state"], loss, run["key"] = step(
            text, run["params"], run["state"], run["key"]
        )
        run["losses"].append(float(loss))
        if done % SAVE_EVERY == 0 or done == until:
            run["held_out"][done] = float(evaluate(run["params"], HEADS, windows))
            dk.save(path, run)


def plot(run, baseline, path):
    figure = Figure(layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="nats per character")
    axes.plot(range(1, len(run["losses"]) + 1), run["losses"], linewidth=0.5, label="training")
    axes.plot(*zip(*run["held_out"].items()), "o-", label="held out")
    axes.axhline(baseline, color="grey", linestyle="--", label="bigrams, held out")
    axes.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1200, help="of the whole run")
    parser.add_argument("--until", type=int, help="pause after this step")
    parser.add_argument("--checkpoint", type=Path, default=Path("transformer.safetensors"))
    parser.add_argument("--plot", type=Path, default=Path("transformer_loss.png"))
    options = parser.parse_args()
    steps, path = options.steps, options.checkpoint
    if not 0 < (until := steps if options.until is None else options.until) <= steps:
        parser.error("--steps must be positive, and --until from 1 to that")
    alphabet, training, held_out = corpus()
    run = dk.load(path) if path.exists() else new_run(alphabet, steps)
    if (run.get("alphabet"), run.get("steps")) != (alphabet, steps):
        parser.error(f"{path} holds a run with other text or --steps; name another --checkpoint")
    if run["losses"]:
        print(f"resuming {path} after step {len(run['losses'])}")
    train(run, path, training, held_out, until)

    baseline = bigram_loss(len(alphabet), training, held_out)
    print(
        f"held-out loss {run['held_out'][len(run['losses'])]:.3f}; bigram baseline {baseline:.3f}"
    )
    prompt = [alphabet.index(each) for each in "The class "]
    sample = gpt2.continued(run["params"], HEADS, prompt, 200, temperature=0.7)
    print("".join(alphabet[token] for token in [*prompt, *sample]))
    plot(run, baseline, options.plot)
    print(f"wrote {path} and {options.plot}")


if __name__ == "__main__":
    main()
