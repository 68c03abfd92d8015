"""Files that turn up in place of the one that was wanted."""

import re
from collections.abc import Collection

from jnd.io._base.byte_reader import Source
from jnd.io._base.errors import LoadError

_NOT_READ = (
    ", which jnd does not read. It needs what the file was converted from: a PyTorch model, or "
    "its weights"
)
_CAUSES = {
    rb"\Z": "the file is empty. Download or save it again",
    rb"version https://(git-lfs|hawser)": (
        "it is a Git LFS pointer, not the file itself. Fetch the file with `git lfs pull`"
    ),
    rb"(\.\./)*[./\w]*annex/objects/": "it is a git-annex pointer. Fetch it with `git annex get`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|body|title|meta|script|h1|\?xml)": (
        "it is an HTML or XML page, which a failed download leaves in place of a file. Check the "
        "address and any login, and download it again"
    ),
    rb"\x80[\x02-\x05]": (
        "it is a cut-off checkpoint, or a plain pickle, which `torch.save` did not write"
    ),
    rb"(?s).{257}ustar": "it is a tar archive. Unpack it, and load a file from inside",
    rb"BZh[1-9]|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!": "it is compressed: unpack it first",
    rb"\x89HDF": "it is an HDF5 file, which jnd does not read",
    # The version of the format, and then a producer's name, a domain, a version or the graph.
    rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a]": f"it is an ONNX model{_NOT_READ}",
    rb"GGUF": f"it is a GGUF file{_NOT_READ}",
    rb"(?s).{4}TFL3": f"it is a TensorFlow Lite model{_NOT_READ}",
    rb"(?s).{4}ET\d\d": f"it is an ExecuTorch program{_NOT_READ}",
}


def refuse_impostor(source: Source) -> None:
    """Raise if the file is one of the usual wrong ones."""
    head = source.peek(0, 512)
    for pattern, cause in _CAUSES.items():
        if re.match(pattern, head):
            raise LoadError(cause)


def refuse_foreign_zip(names: Collection[str]) -> None:
    """Raise for an archive of another framework, which unpacking would not make readable."""
    if "model.weights.h5" in names:
        raise LoadError("it is a Keras model, which jnd does not read")
