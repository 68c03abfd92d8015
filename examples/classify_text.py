"""Fine-tune MiniLM on raw strings, to tell the docstrings of NumPy, JAX and optax apart."""

import jax
import numpy as np
import optax
from sklearn.metrics import f1_score
from sklearn.model_selection import train_test_split

from jnd import models, training

key, libraries = jax.random.key(0), {"numpy": np, "jax": jax.lax, "optax": optax}
docs = [
    {f.__doc__ for f in vars(m).values() if callable(f) and f.__doc__} for m in libraries.values()
]
pairs = sorted(
    {(text.strip().split("\n\n")[0], y) for y, texts in enumerate(docs) for text in texts}
)

model = models.pretrained("sentence-transformers/all-MiniLM-L6-v2", labels=[*libraries], key=key)
rows = [model.tokenize(text, max_length=48) | {"labels": y} for text, y in pairs]
train, held_out = map(training.Samples, train_test_split(rows, random_state=0))

f1 = training.over_all(lambda logits, y: f1_score(y, logits.argmax(1), average="macro"))
state = training.TrainState.create(model, optax.adamw(1e-4), key=key)
state, history = training.fit(
    state, train, epochs=3, batch_size=16, validation=held_out, metrics={"f1": f1}
)
print(f"F1 on {len(held_out)} held-out texts: {history['val_f1'][-1]:.3f}")
print(model.labels[state.model(**model.tokenize(["A schedule for the learning rate."])).argmax()])
