"""The peak memory of two LoRA steps on SmolLM2 with 2 × 512 tokens, in a process for each side."""

import numpy as np

from benchmarks.measure import MB, in_new_process, memory, timed

NAME, LAYERS, RANK = "HuggingFaceTB/SmolLM2-135M-Instruct", ["q_proj", "v_proj"], 8
IDS = np.random.default_rng(0).integers(49_000, size=(2, 512))


def with_jnd(bits):
    import optax

    import jnd
    from jnd import models, nn, training

    key = jnd.random.key(0)
    globs = [f"*.{name}" for name in LAYERS]
    model = nn.lora(models.pretrained(NAME, bits=bits), *globs, rank=RANK, key=key)
    state = training.TrainState.create(model, optax.adamw(1e-4), key=key)
    batch = {"input_ids": IDS, "labels": IDS}
    seconds, (_, history) = timed(lambda: training.fit(state, [batch], steps=2, progress=False))
    return memory("VmHWM"), history["loss"][0], seconds


def with_peft():
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)
    model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules=LAYERS)).train()
    adamw, ids = torch.optim.AdamW(model.parameters(), 1e-4), torch.tensor(IDS)

    def step():
        adamw.zero_grad()
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        adamw.step()
        return loss.item()

    seconds, losses = timed(lambda: [step(), step()])
    return memory("VmHWM"), np.mean(losses), seconds


def main():
    print("| Library | Peak, MiB | Loss | Seconds, compiling included |\n|---|--:|--:|--:|")
    for title, *job in [
        ("jnd, 4 bits", with_jnd, 4),
        ("jnd, bfloat16", with_jnd, None),
        ("torch and peft, bfloat16", with_peft),
    ]:
        peak, loss, seconds = in_new_process(*job)
        print(f"| {title} | {peak / MB:,.0f} | {loss:.2f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
