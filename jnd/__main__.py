"""Classify photos, look inside checkpoints and saved models, and convert between formats."""

import argparse
import math
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import jax

import jnd
from jnd import io, models, nn
from jnd.models._repository import Repository

# It comes with the names of ImageNet's classes, which timm's repositories lack.
_DEFAULT_MODEL = "microsoft/resnet-50"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {_printable(message)} (see {self.prog} --help)\n")


def _classify(args: argparse.Namespace) -> int:
    for photo in args.photos:  # Before a download, rather than after.
        open(photo, "rb").close()
    model = models.pretrained(args.model)
    labels = model.labels or _borrowed_labels(nn.get_at(model, "fc").out_features)
    predict = jax.jit(lambda model, x: model(x)[0].softmax().topk(min(args.top, len(labels))))
    failed = False
    for photo in args.photos:
        try:
            chances, classes = predict(model, model.preprocess(photo))
        except (OSError, ValueError) as error:
            _complain(error)
            failed = True
            continue
        print(_printable(photo))
        for chance, index in zip(chances.tolist(), classes.tolist(), strict=True):
            print(f"{chance:8.1%}  {_printable(labels[index])}")
    return failed


def _borrowed_labels(classes: int) -> Sequence[str]:
    if classes != 1000:
        return [f"class {i}" for i in range(classes)]
    names = Repository(_DEFAULT_MODEL).config()["id2label"]
    return [names[str(i)] for i in range(classes)]


def _inspect(args: argparse.Namespace) -> int:
    try:
        entries = io.inspect(args.file)
    except (io.LoadError, IsADirectoryError) as error:
        if not _is_model(error):
            raise
        try:
            state = nn.state_dict(io.load_model(args.file))
        except io.UnsupportedOps as refusal:
            print("unsupported ops:", *map(_printable, refusal.ops), sep="\n  ")
            return 1
        print("a saved model, all of whose ops are supported")
        entries = {name: io.ArrayInfo(x.shape, x.dtype) for name, x in state.items()}
    rows = [(_printable(k) or "(array)", str(v.dtype), str(v.shape)) for k, v in entries.items()]
    width = max((len(name) for name, _, _ in rows), default=0)
    for name, dtype, shape in rows:
        print(f"{name:{width}}  {dtype:9} {shape}")
    values = sum(math.prod(info.shape) for info in entries.values())
    print(f"arrays: {len(rows):,}, values: {values:,}")
    return 0


def _convert(args: argparse.Namespace) -> int:
    with jax.enable_x64(True):  # So that 64-bit values stay as they are.
        try:
            contents = io.load(args.input, key=args.key)
        except (io.LoadError, IsADirectoryError) as error:
            if not _is_model(error) or args.key:
                raise
            contents = nn.state_dict(io.load_model(args.input))
        io.save(args.output, contents)
    return 0


def _is_model(refusal: Exception) -> bool:
    return isinstance(refusal, IsADirectoryError) or "load_model" in str(refusal)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a number from 1 up, got {text!r}")
    return int(text)


def _printable(text: object) -> str:
    """Text from a file, with whatever could steer a terminal spelt out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def _complain(problem: object) -> None:
    print("jnd:", _printable(" ".join(str(problem).split())), file=sys.stderr)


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

    inspect = commands.add_parser("inspect", help="list a file's arrays, or its unsupported ops")
    inspect.add_argument("file", metavar="FILE")
    inspect.set_defaults(run=_inspect)

    convert = commands.add_parser("convert", help="write a file's arrays in another format")
    convert.add_argument("input", metavar="IN")
    convert.add_argument("output", metavar="OUT", help="its extension picks the format")
    convert.add_argument("--key", help="convert only this entry, such as state_dict")
    convert.set_defaults(run=_convert)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    args = _parser().parse_args(argv)
    jnd.tune_cpu()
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
