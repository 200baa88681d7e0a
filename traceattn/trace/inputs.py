"""An op's recorded arguments (`record_shapes=True`), parsed only when asked for."""

from functools import lru_cache
from typing import Any

import msgspec

SEPARATOR = b"\x00"  # between the JSON texts of dims, types, values and strides

_DTYPES = {
    "c10::Half": "fp16",
    "c10::BFloat16": "bf16",
    "float": "fp32",
    "double": "fp64",
    "signed char": "int8",
    "c10::Float8_e4m3fn": "fp8",
    "c10::Float8_e5m2": "fp8",
    "c10::Float8_e4m3fnuz": "fp8",
    "c10::Float8_e5m2fnuz": "fp8",
    "c10::Float8_e8m0fnu": "fp8",
    "c10::Float4_e2m1fn_x2": "fp4",
    "unsigned char": "uint8",
    "short": "int16",
    "short int": "int16",
    "int": "int32",
    "long": "int64",  # as Clang spells it; GCC and MSVC follow
    "long int": "int64",
    "long long": "int64",
    "__int64": "int64",
    "c10::complex<float>": "complex64",
    "c10::complex<double>": "complex128",
}
# An element of fp4 packs two values. A kernel that only moves data may name a width instead of a dtype.
ELEMENT_BYTES = {
    **dict.fromkeys(("bool", "uint8", "int8", "fp8", "fp4", "8-bit"), 1),
    **dict.fromkeys(("int16", "fp16", "bf16", "16-bit"), 2),
    **dict.fromkeys(("int32", "fp32", "32-bit"), 4),
    **dict.fromkeys(("int64", "fp64", "complex64", "64-bit"), 8),
    "complex128": 16,
}
_MAX_EXTENT = 1 << 40
_MAX_RANK = 12
_MAX_DESCRIBED = 4


class Inputs(msgspec.Struct, frozen=True):
    """One slot per schema argument. Every getter tolerates a slot that is absent or malformed."""

    dims: list[Any]
    types: list[Any]
    values: list[Any]
    strides: list[Any]

    def shape(self, position: int | None) -> tuple[int, ...]:
        return _extents(_slot(self.dims, position))

    def stride(self, position: int | None) -> tuple[int, ...]:
        return _extents(_slot(self.strides, position))

    def has_dims(self, position: int | None) -> bool:
        """Whether anything is recorded there, even if it is no valid shape."""
        return bool(_slot(self.dims, position))

    def shapes(self, position: int) -> list[tuple[int, ...]]:
        """Of a list of tensors. The profiler drops them all from a list of more than 30."""
        return _list_of_extents(_slot(self.dims, position))

    def list_strides(self, position: int) -> list[tuple[int, ...]]:
        return _list_of_extents(_slot(self.strides, position))

    def dtype(self, position: int | None) -> str | None:
        name = _slot(self.types, position)
        return _DTYPES.get(name, name) if name and isinstance(name, str) else None

    def flag(self, position: int | None) -> bool | None:
        return {"True": True, "False": False}.get(str(_slot(self.values, position)))

    def flags(self, position: int) -> tuple[bool, ...]:
        """A list argument such as "[True, False]"."""
        items = self._items(position)
        return tuple(item == "True" for item in items) if set(items) <= {"True", "False"} else ()

    def number(self, position: int | None) -> float | None:
        try:
            number = float(str(_slot(self.values, position)))
        except ValueError:
            return None
        return number if abs(number) < _MAX_EXTENT else None

    def numbers(self, position: int) -> tuple[int, ...]:
        """A list argument such as "[2, 2]"."""
        return _extents(self.signed_numbers(position))

    def signed_numbers(self, position: int) -> tuple[int, ...]:
        """One integer or a list of them, such as the axes "[0, -1]"."""
        try:
            return tuple(map(int, self._items(position)))
        except ValueError:
            return ()

    def _items(self, position: int) -> list[str]:
        return [item.strip() for item in str(_slot(self.values, position)).strip("[]").split(",")]

    def describe(self) -> str:
        """The first few tensor shapes, as in `8x128, 128x4`."""
        shapes = [self.shape(position) for position in range(min(len(self.dims), _MAX_DESCRIBED))]
        if not any(shapes):
            shapes = self.shapes(0)
        if len(shapes) > _MAX_DESCRIBED:
            return f"{len(shapes)} tensors"
        return ", ".join("x".join(map(str, shape)) for shape in shapes if shape)


def _slot(slots: list[Any], position: int | None) -> Any:
    return slots[position] if position is not None and position < len(slots) else None


def _extents(value: Any) -> tuple[int, ...]:
    try:
        extents = msgspec.convert(value or (), tuple[int, ...], strict=False)  # re-saving can turn 8 into 8.0 or "8"
    except (msgspec.ValidationError, UnicodeError):
        return ()
    return extents if len(extents) <= _MAX_RANK and all(0 <= item < _MAX_EXTENT for item in extents) else ()


def _list_of_extents(value: Any) -> list[tuple[int, ...]]:
    """Empty unless every entry is valid."""
    if not isinstance(value, list) or not all(isinstance(entry, list) for entry in value):
        return []
    extents = [_extents(entry) for entry in value]
    return extents if all(len(one) == len(entry) for one, entry in zip(extents, value, strict=True)) else []


def _parse_list(text: bytes) -> list[Any]:
    try:
        value = msgspec.json.decode(text) if text else []
    except (ValueError, msgspec.DecodeError, RecursionError):
        return []
    return value if isinstance(value, list) else []


@lru_cache(maxsize=4096)
def parse_inputs(text: bytes) -> Inputs:
    dims, types, values, strides, *_ = text.split(SEPARATOR)
    return Inputs(*map(_parse_list, (dims, types, values, strides)))
