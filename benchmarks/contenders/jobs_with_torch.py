"""The jobs of `benchmarks.jobs`, as a user of transformers would write them."""

import json
import sys
from pathlib import Path

import torch
import transformers as hf


def load(name, _):
    return [
        len(hf.AutoTokenizer.from_pretrained(name)),
        hf.AutoModel.from_pretrained(name).name_or_path,
    ]


@torch.inference_mode()
def embed(name, pairs, size=32):
    tokenizer, model = hf.AutoTokenizer.from_pretrained(name), hf.AutoModel.from_pretrained(name)
    order = sorted(range(len(pairs)), key=lambda i: len(pairs[i][0]))
    vectors = torch.empty(len(pairs), model.config.hidden_size)
    for first in range(0, len(order), size):
        texts = [pairs[i][0] for i in order[first : first + size]]
        batch = tokenizer(texts, padding=True, truncation=True, max_length=128, return_tensors="pt")
        sums = (model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1)
        vectors[order[first : first + size]] = torch.nn.functional.normalize(sums)
    return vectors[:, 0].tolist()


def embed_each(name, pairs):
    return embed(name, pairs, size=1)


def trained(model, rows, size, collator, rate):
    """The mean loss of one epoch."""
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], rate, fused=True
    )
    losses = []
    model.train()
    for batch in torch.utils.data.DataLoader(rows, size, shuffle=True, collate_fn=collator):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    model.eval()
    return sum(losses) / len(losses)


def fine_tune(name, pairs):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = hf.AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
    rows = [{**tokenizer(text, truncation=True), "labels": label} for text, label in pairs]
    return {"loss": trained(model, rows, 16, hf.DataCollatorWithPadding(tokenizer), 2e-5)}


def lora(name, chats, dtype="auto"):
    import peft

    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    config = peft.LoraConfig(r=8, lora_alpha=8, target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(name, dtype=dtype), config)

    def ids_of(messages, **options):
        return tokenizer.apply_chat_template(messages, **options)["input_ids"]

    def row(chat):
        ids = ids_of(chat)
        labels = [-100] * len(ids)
        for turn in range(1, len(chat), 2):
            first = len(ids_of(chat[:turn], add_generation_prompt=True))
            end = len(ids_of(chat[: turn + 1]))
            labels[first:end] = ids[first:end]
        return {"input_ids": ids, "labels": labels}

    loss = trained(model, list(map(row, chats)), 4, hf.DataCollatorForSeq2Seq(tokenizer), 2e-4)
    prompt = torch.tensor([ids_of(chats[0][:1], add_generation_prompt=True)])
    ids = model.generate(input_ids=prompt, min_new_tokens=32, max_new_tokens=32)
    return {"loss": loss, "reply": tokenizer.decode(ids[0], skip_special_tokens=True)}


def generate(name, prompt):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    messages = [{"role": "user", "content": prompt}]
    batch = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = hf.AutoModelForCausalLM.from_pretrained(name).generate(**batch, max_new_tokens=200)
    return tokenizer.decode(ids[0, batch["input_ids"].shape[1] :], skip_special_tokens=True)


@torch.inference_mode()
def classify(name, photo):
    from PIL import Image

    batch = hf.AutoImageProcessor.from_pretrained(name)(Image.open(photo), return_tensors="pt")
    model = hf.AutoModelForImageClassification.from_pretrained(name)
    return model.config.id2label[model(**batch).logits.argmax().item()]


def transcribe(name, speech):
    import soundfile
    from scipy.signal import resample_poly

    processor, (samples, rate) = hf.AutoProcessor.from_pretrained(name), soundfile.read(speech)
    samples = resample_poly(samples.reshape(len(samples), -1).mean(1), 16_000, rate)
    batch = processor(samples, sampling_rate=16_000, return_tensors="pt")
    ids = hf.AutoModelForSpeechSeq2Seq.from_pretrained(name).generate(**batch)
    return processor.batch_decode(ids, skip_special_tokens=True)[0]


if __name__ == "__main__":
    job, name, given, *more = sys.argv[1:]
    torch.manual_seed(0)
    if job in ("generate", "classify", "transcribe"):
        print(globals()[job](name, given))
    else:
        print(json.dumps(globals()[job](name, json.loads(Path(given).read_text()), *more)))
