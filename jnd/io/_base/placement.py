"""The argument `device=`: where each array of a file goes."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
from jax.sharding import PartitionSpec, Sharding

from jnd._ops.creation import Device
from jnd.io._base.lazy_array import Host

# A platform's name, such as "cpu", stands for its first device in this process.
Place: TypeAlias = "Device | str | None"
Placement: TypeAlias = "Place | Callable[[str, tuple[int, ...]], Place]"


def place_for(device: Placement, name: str, shape: tuple[int, ...]) -> Any:
    """The device or the sharding of one array, or None for JAX's default."""
    place = device(name, shape) if callable(device) else device
    if isinstance(place, str):
        return _first_device(place)
    if isinstance(place, Sharding):
        _check_splits(place, name, shape)
    elif place is not None and not isinstance(place, jax.Device):
        hint = ". Wrap it in a NamedSharding" if isinstance(place, PartitionSpec) else ""
        raise TypeError(
            'device must be a JAX device, a sharding, "cpu" for host memory, or a function of an '
            f"array's name and shape that returns one of these, got {place!r}{hint}"
        )
    return place


def put(arrays: list[Host], places: list[Any]) -> list[jax.Array]:
    """Each array in its place. A device is sent only its own shard."""
    pairs = list(zip(arrays, places, strict=True))
    local = [pair for pair in pairs if not _spans_processes(pair[1])]
    # One call for all of them, which is far quicker for many small arrays.
    sent = iter(jax.device_put([x for x, _ in local], [to for _, to in local], may_alias=True))
    # `device_put` would send each whole array to every other process, to compare them.
    return [
        jax.make_array_from_callback(x.shape, to, x.__getitem__)
        if _spans_processes(to)
        else next(sent)
        for x, to in pairs
    ]


def _spans_processes(place: Any) -> bool:
    return isinstance(place, Sharding) and not place.is_fully_addressable


def _first_device(platform: str) -> Any:
    try:
        return jax.local_devices(backend=platform)[0]
    except RuntimeError:
        raise ValueError(
            f"device={platform!r} is no platform that JAX has here. Pass 'cpu' for host memory, "
            f"or one of jax.devices(), such as {jax.devices()[0]!r}"
        ) from None


def _check_splits(sharding: Sharding, name: str, shape: tuple[int, ...]) -> None:
    try:
        sharding.shard_shape(shape)
        fits = len(getattr(sharding, "spec", ())) <= len(shape)
    except (ValueError, IndexError):
        fits = False
    if not fits:
        subject = repr(name) if name else "the array"
        raise ValueError(
            f"{subject} has shape {shape}, which cannot be split evenly as {sharding}. To give "
            "each array a sharding of its own, pass a function: device=lambda name, shape: ..."
        )
