"""Naming `.data` in the errors of JAX's functions that take only bare arrays."""

from types import CodeType

NOT_BARE = (
    "this function of JAX takes bare arrays, and was given a jnd.NDArray: pass `x.data`. For a "
    "gradient, a loop or a branch, jnd.grad, scan, while_loop, fori_loop and cond take either kind"
)
_TYPERS = frozenset({"typeof", "get_aval", "shaped_abstractify", "canonicalize_value"})


def is_about_to_refuse(code: CodeType) -> bool:
    """Whether this is a function of JAX that looks at an `NDArray` only in order to raise."""
    if code.co_name not in _TYPERS:
        return code.co_qualname == "Primitive.bind"  # Its check is compiled, and has no frame.
    texts = (each for each in code.co_consts if isinstance(each, str))
    return any("abstractification is no longer" in text for text in texts)
