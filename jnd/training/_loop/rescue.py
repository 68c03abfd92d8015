"""Handing the state reached to whoever catches the error that ended a run."""

from typing import Any

from jnd.training._history import History


class _Attributes(dict[str, Any]):
    """An error's attributes, which pickle without the state, since an optimiser does not pickle."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ({name: value for name, value in self.items() if name != "state"},)


def attach_result(error: BaseException, state: Any, history: History, step: int) -> None:
    """Give `error` the attributes `state` and `history`, unless it has such of its own."""
    if not hasattr(error, "state") and not hasattr(error, "history"):
        error.__dict__ = _Attributes(vars(error), state=state, history=history)
        error.add_note(
            f"This error's .state and .history are those after step {step}. At a prompt or in a "
            "notebook: state = sys.last_value.state"
        )
