"""Classify photos, generate text, transcribe speech, handle files, and check this installation."""

import argparse
import gc
import itertools
import math
import os
import re
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import NoReturn

import jax

import jnd
from jnd import io, models, nn
from jnd._core.dtypes import enable_x64
from jnd._core.errors import printable
from jnd._kernels.program_cache import keep_programs
from jnd.io._audio import decode
from jnd.models._generation.settings import merged
from jnd.models._hub.repository import Repository
from jnd.models._inputs.pieces import pieces
from jnd.models._transcribe import stretches

# It comes with the names of ImageNet's classes, which timm's repositories lack.
_DEFAULT_MODEL = "microsoft/resnet-50"
_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SPEECH_MODEL = "openai/whisper-tiny"
# Control characters but for tabs and line feeds, those that turn text around, and stray bytes.
_STEERING = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)} (see {self.prog} --help)\n")


def _classify(args: argparse.Namespace) -> int:
    for photo in args.photos:  # Before a download, rather than after.
        open(photo, "rb").close()
    keep_programs()
    model = models.pretrained(args.model)
    head = "fc" if isinstance(model, models.Classifier) else "classifier"
    if not hasattr(model, head) or not hasattr(model, "preprocess"):
        raise ValueError(f"{args.model} is a {type(model).__name__} that does not classify images")
    labels = model.labels or _borrowed_labels(nn.get_at(model, head).out_features)
    predict = jax.jit(lambda model, x: model(x)[0].softmax().topk(min(args.top, len(labels))))
    failed = False
    for photo in args.photos:
        try:
            chances, classes = predict(model, model.preprocess(photo))
        except (OSError, ValueError) as error:
            _complain(error)
            failed = True
            continue
        print(printable(photo))
        for chance, index in zip(chances.tolist(), classes.tolist(), strict=True):
            print(f"{chance:8.1%}  {printable(labels[index])}")
    return failed


def _borrowed_labels(classes: int) -> Sequence[str]:
    if classes != 1000:
        return [f"class {i}" for i in range(classes)]
    names = Repository(_DEFAULT_MODEL).config()["id2label"]
    return [names[str(i)] for i in range(classes)]


def _generate(args: argparse.Namespace) -> int:
    prompt = _as_text(sys.stdin.buffer.read() if args.prompt == "-" else os.fsencode(args.prompt))
    keep_programs()
    model = models.pretrained(args.model, dtype=args.dtype, bits=args.bits)
    if not hasattr(model, "decode") or isinstance(model, models.Whisper):
        raise ValueError(f"{args.model} is a {type(model).__name__}, which does not answer text")
    before = []
    if args.raw or not model._files.chat_templates():
        if args.system is not None:
            raise ValueError("--system needs a model with a chat template, and no --raw")
        ids = model.tokenizer.encode(prompt).ids
        if not isinstance(model, models.T5):
            before = ids
            _write(prompt)
    else:
        system = [] if args.system is None else [("system", _as_text(os.fsencode(args.system)))]
        turns = [{"role": role, "content": text} for role, text in [*system, ("user", prompt)]]
        ids = model.tokenize_chat(turns, max_length=getattr(model, "max_length", None) or 2**31)[
            "input_ids"
        ]
    settings = {name: vars(args)[name] for name in ("temperature", "top_k", "top_p", "min_p")}
    if args.seed is not None or any(settings.values()):
        settings |= {"key": jnd.random.key(args.seed or 0), "num_beams": args.num_beams or 1}
    elif args.num_beams:
        settings["num_beams"] = args.num_beams
    most = args.max_new_tokens
    tokens: Iterable[int]
    if merged(model, settings).get("num_beams", 1) > 1:
        made = models.generate(model, ids, most, details=True, **settings)
        tokens = made.ids.tolist()[-len(made.log_probs) :]
    else:
        tokens = (int(step[0]) for step in models.stream(model, ids, most, **settings))
    for text in pieces(model.tokenizer, tokens, before):
        _write(text)
    print()
    return 0


def _transcribe(args: argparse.Namespace) -> int:
    sound = decode(args.file, 16_000, mono=True)  # Before a download, rather than after.
    keep_programs()
    model = models.pretrained(args.model)
    if not isinstance(model, models.Whisper):
        raise ValueError(f"{args.model} is a {type(model).__name__}, which does not take speech")
    given = {"language": args.language, "num_beams": args.num_beams, "task": args.task}
    parts = stretches(model, sound, {name: x for name, x in given.items() if x is not None})
    for i, text in enumerate(pieces(model.tokenizer, itertools.chain.from_iterable(parts))):
        _write(text if i else text.lstrip())
    print()
    return 0


def _as_text(given: bytes) -> str:
    return given.decode(sys.getfilesystemencoding(), "replace")


def _write(text: str) -> None:
    """Show text at once and as it is, but for what could steer a terminal or not be encoded."""
    text, encoding = _STEERING.sub(lambda found: printable(found[0]), text), sys.stdout.encoding
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def _inspect(args: argparse.Namespace) -> int:
    try:
        entries = io.inspect(args.file)
    except (io.LoadError, IsADirectoryError) as error:
        if not _is_model(error):
            raise
        try:
            state = nn.state_dict(io.load_model(args.file, guess=True))
        except io.UnsupportedOps as refusal:
            print("unsupported ops:", *map(printable, refusal.ops), sep="\n  ")
            return 1
        print("a saved model, all of whose ops outside branches are supported")
        entries = {name: io.ArrayInfo(x.shape, x.dtype) for name, x in state.items()}
    rows = [(printable(k) or "(array)", str(v.dtype), str(v.shape)) for k, v in entries.items()]
    width = max((len(name) for name, _, _ in rows), default=0)
    for name, dtype, shape in rows:
        print(f"{name:{width}}  {dtype:9} {shape}")
    values = sum(math.prod(info.shape) for info in entries.values())
    print(f"arrays: {len(rows):,}, values: {values:,}")
    return 0


def _convert(args: argparse.Namespace) -> int:
    with enable_x64(True):  # So that 64-bit values stay as they are.
        try:
            contents = io.load(args.input, key=args.key)
        except (io.LoadError, IsADirectoryError) as error:
            if not _is_model(error) or args.key:
                raise
            contents = nn.state_dict(io.load_model(args.input, guess=True))
        io.save(args.output, contents)
    return 0


def _doctor(args: argparse.Namespace) -> int:
    from jnd._doctor import installation

    facts, problems = installation.describe()
    for title, fact in facts.items():
        print(f"{title:18} {printable(' '.join(fact.split()))}")
    for problem in problems:
        print("\nproblem:", printable(" ".join(problem.split())))
    agrees = _check_device() if args.check and facts["devices"] != "none" else True
    return bool(problems) or not agrees


def _check_device() -> bool:
    from jnd._doctor import comparison

    print(f"\nResults and gradients on {jax.devices()[0]}, against the CPU's in float64:")
    passed = []
    for name, ok, detail in comparison.compare():
        passed.append(ok)
        line = f"{'ok' if ok else 'FAILED':7}{name:40}{' '.join(detail.split())}"
        print(printable(line), flush=True)
    print(f"{sum(passed)} of {len(passed)} agree.")
    if jax.default_backend() == "gpu":
        form = "cuDNN's fused kernels" if comparison.fuses_attention() else "blocks, without cuDNN"
        print(f"Attention in bfloat16 runs in {form}.")
    return all(passed)


def _is_model(refusal: Exception) -> bool:
    return isinstance(refusal, IsADirectoryError) or "load_model" in str(refusal)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a number from 1 up, got {text!r}")
    return int(text)


def _complain(problem: object) -> None:
    print("jnd:", printable(" ".join(str(problem).split())), file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jnd", description=__doc__)
    parser.add_argument("--version", action="version", version=f"jnd {jnd.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    classify = commands.add_parser("classify", help="print the likeliest labels of photos")
    classify.add_argument("photos", nargs="+", metavar="PHOTO")
    classify.add_argument(
        "--model",
        default=_DEFAULT_MODEL,
        help="a Hugging Face repository or a folder (%(default)s)",
    )
    classify.add_argument("--top", type=_positive, default=5, help="how many labels (%(default)s)")
    classify.set_defaults(run=_classify)

    generate = commands.add_parser("generate", help="print a language model's reply as it comes")
    generate.add_argument("prompt", metavar="PROMPT", help='the text, or "-" for standard input')
    generate.add_argument(
        "--model", default=_CHAT_MODEL, help="a Hugging Face repository or a folder (%(default)s)"
    )
    generate.add_argument("--system", help="a system message")
    generate.add_argument(
        "--raw", action="store_true", help="continue the text, with no chat template"
    )
    generate.add_argument(
        "--max-new-tokens", type=_positive, default=200, help="at most (%(default)s)"
    )
    generate.add_argument("--temperature", type=float, help="sample, with this temperature")
    generate.add_argument("--top-k", type=_positive, help="sample among this many tokens")
    generate.add_argument("--top-p", type=float, help="sample within this much probability")
    generate.add_argument("--min-p", type=float, help="sample down to this share of the likeliest")
    generate.add_argument("--num-beams", type=_positive, help="search with this many beams")
    generate.add_argument("--seed", type=int, help="sample, from this seed (0)")
    generate.add_argument("--dtype", choices=["float32", "bfloat16"], help="by default the file's")
    generate.add_argument("--bits", type=int, choices=[4, 8], help="quantise the weights")
    generate.set_defaults(run=_generate)

    transcribe = commands.add_parser("transcribe", help="print the words of a recording")
    transcribe.add_argument("file", metavar="FILE", help="WAV, FLAC, OGG or MP3")
    transcribe.add_argument(
        "--model", default=_SPEECH_MODEL, help="a Hugging Face repository or a folder (%(default)s)"
    )
    transcribe.add_argument("--language", help="a code such as en; by default it is detected")
    transcribe.add_argument(
        "--task", choices=["transcribe", "translate"], help="translate gives English"
    )
    transcribe.add_argument("--num-beams", type=_positive, help="search with this many beams")
    transcribe.set_defaults(run=_transcribe)

    inspect = commands.add_parser("inspect", help="list a file's arrays, or its unsupported ops")
    inspect.add_argument("file", metavar="FILE")
    inspect.set_defaults(run=_inspect)

    convert = commands.add_parser("convert", help="write a file's arrays in another format")
    convert.add_argument("input", metavar="IN")
    convert.add_argument("output", metavar="OUT", help="its extension picks the format")
    convert.add_argument("--key", help="convert only this entry, such as state_dict")
    convert.set_defaults(run=_convert)

    doctor = commands.add_parser("doctor", help="print the versions, the devices and any problem")
    doctor.add_argument(
        "--check",
        action="store_true",
        help="also compare ops, gradients and a short fit on the default device with the CPU's",
    )
    doctor.set_defaults(run=_doctor)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    args = _parser().parse_args(argv)
    jnd.tune_cpu()
    if argv is None:  # The process is ours, and searching the imports for garbage takes 0.3 s.
        gc.freeze()
        gc.set_threshold(50_000)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain(message)
            status: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        _complain(str(error) or type(error).__name__)
        return 1
    return int(status)


if __name__ == "__main__":
    sys.exit(main())
