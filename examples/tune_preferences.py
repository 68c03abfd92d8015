"""Teach a 4-bit language model to prefer short answers, by direct preference optimisation (DPO).

python examples/tune_preferences.py [--steps 20] [--out adapter]

The pairs come from the templates below. It takes a few minutes on a CPU, and needs the text extra.
"""

import argparse

import numpy as np
import optax

import jnd
import jnd.nn.functional as F
from jnd import models, nn, training

CAPITALS = {
    "France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima", "Norway": "Oslo",
    "Egypt": "Cairo", "Spain": "Madrid", "Cuba": "Havana", "Greece": "Athens", "Poland": "Warsaw",
    "Chile": "Santiago", "Ireland": "Dublin", "Austria": "Vienna", "Thailand": "Bangkok",
    "Hungary": "Budapest", "Portugal": "Lisbon",
}  # fmt: skip
QUESTION, HELD_OUT = "What is the capital of {}?", ("Italy", "Germany", "Russia")
# How far the model may stray from the reference: the lower, the further.
BETA = 0.1


def pairs(model):
    """Each array is (pairs, 2, length), with the preferred answer first."""
    chats = [
        [
            {"role": "user", "content": QUESTION.format(country)},
            {"role": "assistant", "content": answer},
        ]
        for country, city in CAPITALS.items()
        for answer in (f"{city}.", f"The capital of {country} is {city}.")
    ]
    return {k: x.reshape(len(CAPITALS), 2, -1) for k, x in model.tokenize_chat(chats).items()}


def log_likelihoods(model, batch, ctx=None):
    """Those of the answers' own tokens, summed: (pairs, 2)."""
    ids, labels = (
        batch[name].reshape(-1, batch[name].shape[2]) for name in ("input_ids", "labels")
    )
    hidden = model.features(ids[:, :-1], ctx=ctx).flatten(0, 1)
    losses = F.linear_cross_entropy(
        hidden, model.lm_head.weight, labels[:, 1:].reshape(-1), reduction="none"
    )
    return -losses.reshape(len(ids) // 2, 2, -1).sum(2)


def objective(model, batch, ctx):
    # With its adapters off the model is the reference, so there is no second copy of it.
    gains = log_likelihoods(model, batch, ctx) - log_likelihoods(
        nn.without_lora(model), batch, ctx.inference()
    )
    margins = BETA * (gains[:, 0] - gains[:, 1])
    # The second term keeps the preferred answers likely, and not only likelier than the others.
    return -F.logsigmoid(margins).mean() - BETA * gains[:, 0].mean(), {"margin": margins.mean()}


def replies(model):
    prompts = [model.chat_ids(QUESTION.format(country)) for country in HELD_OUT]
    ids = [np.asarray(models.generate(model, [prompt], 16))[0, len(prompt) :] for prompt in prompts]
    return model.detokenize(ids)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--out", help="a folder for the adapter, in peft's format")
    args = parser.parse_args()
    key = jnd.random.key(0)
    model = models.pretrained(args.model, dtype="float32", bits=4)
    print("before:", replies(model))
    tuned = nn.lora(model, "*.q_proj", "*.v_proj", rank=8, alpha=16, key=key)
    state = training.TrainState.create(tuned, optax.adam(1e-3), key=key)
    state, _ = training.fit(
        state, pairs(model), objective=objective, batch_size=4, steps=args.steps
    )
    print("after: ", replies(state.model))
    if args.out:
        models.save_adapter(state.model, args.out)


if __name__ == "__main__":
    main()
