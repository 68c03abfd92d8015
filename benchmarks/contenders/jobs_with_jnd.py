"""The jobs of `benchmarks.jobs`, as a user of jnd would write them."""

import json
import sys
from pathlib import Path

import numpy as np

import jnd
from jnd import models, nn


def load(name, _):
    return models.pretrained(name)(jnd.array([[1, 2]])).shape


def embed(name, pairs):
    vectors = models.embed(models.pretrained(name), [text for text, _ in pairs])
    return np.asarray(vectors)[:, 0].tolist()


def embed_each(name, pairs):
    model = models.pretrained(name)
    return [float(np.asarray(models.embed(model, [text]))[0, 0]) for text, _ in pairs]


def fine_tune(name, pairs):
    import optax

    from jnd import training

    key = jnd.random.key(0)
    model = models.pretrained(name, num_classes=2, key=key)
    rows = [model.tokenize(text) | {"labels": label} for text, label in pairs]
    state = training.TrainState.create(model, optax.adamw(2e-5, weight_decay=0.01), key=key)
    _, history = training.fit(state, training.Samples(rows), batch_size=16)
    return {"loss": history["loss"][0]}


def lora(name, chats, dtype=None):
    import optax

    from jnd import training

    key, base = jnd.random.key(0), models.pretrained(name, dtype=dtype)
    model = nn.lora(base, "*.q_proj", "*.v_proj", rank=8, alpha=8, key=key)
    rows = [base.tokenize_chat(chat) for chat in chats]
    state = training.TrainState.create(model, optax.adamw(2e-4, weight_decay=0.01), key=key)
    state, history = training.fit(state, training.Samples(rows), batch_size=4)
    ids = models.generate(state.model, [base.chat_ids(chats[0][:1])], 32, stop_tokens=())
    return {"loss": history["loss"][0], "reply": base.detokenize(ids[0])}


if __name__ == "__main__":
    job, name, data, *more = sys.argv[1:]
    print(json.dumps(globals()[job](name, json.loads(Path(data).read_text()), *more)))
