"""The three 16-bit formats: rounding to them, and their bit codes.

cbfloat16 has 1 sign, 6 exponent and 9 mantissa bits, and a bias of 42. That it rounds to nearest even, and keeps its
lowest and highest exponents for subnormals and for inf and NaN as IEEE formats do, is assumed.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from modelzoo.errors import InputError, suggest

__all__ = ["FORMATS", "decode", "encode", "round_to"]

_CHUNK = 1 << 17  # elements that stay in cache between the passes of a rounding


class Format(NamedTuple):
    """A 16-bit floating-point format with one sign bit. The exponent has the bits that the mantissa leaves."""

    mantissa_bits: int
    bias: int

    @property
    def top_exponent(self) -> int:
        """The code of inf and NaN."""
        return (1 << 15 - self.mantissa_bits) - 1

    @property
    def largest(self) -> float:
        return (2 - 2.0**-self.mantissa_bits) * 2.0 ** (self.top_exponent - 1 - self.bias)

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)


FORMATS = {"float16": Format(10, 15), "cbfloat16": Format(9, 42), "bfloat16": Format(7, 127)}


def _format(name: str) -> Format:
    if name not in FORMATS:
        raise InputError(f"format: there is no {name!r}. {suggest(str(name), FORMATS)}")
    return FORMATS[name]


def round_to(tensor: Tensor, format: str) -> Tensor:
    """The nearest values of the format, ties to even, as a new float32 tensor. What is too large becomes inf."""
    form, exact = _format(format), torch.as_tensor(tensor).detach().double()
    spacing = torch.exp2(_exponent(exact, form) - form.mantissa_bits)
    rounded = (exact / spacing).round() * spacing
    return torch.where(rounded.abs() > form.largest, rounded * math.inf, rounded).float()


def _exponent(values: Tensor, form: Format) -> Tensor:
    return (values.abs().clamp(form.smallest_normal, 2 * form.largest).frexp().exponent - 1).double()


def encode(tensor: Tensor, format: str) -> Tensor:
    """The codes of the rounded values: int32, from 0 to 65,535."""
    form, rounded = _format(format), round_to(tensor, format).double()
    exponent, bits = _exponent(rounded, form), form.mantissa_bits
    # A normal number's leading 1 carries into the exponent field, so subnormals need no case of their own.
    code = (exponent + form.bias - 1) * 2**bits + rounded.abs() * torch.exp2(bits - exponent)
    infinity = form.top_exponent << bits
    return code.nan_to_num(infinity | 1 << bits - 1, infinity).int() | rounded.signbit().int() << 15


def decode(codes: Tensor, format: str) -> Tensor:
    """The float32 values of 16-bit codes, which may be of any integer type."""
    form, codes = _format(format), torch.as_tensor(codes)
    if codes.is_floating_point() or (
        codes.numel() and not -(1 << 15) <= codes.long().min() <= codes.long().max() < 1 << 16
    ):
        raise InputError("codes: expected integers of 16 bits.")
    codes, bits = codes.int() & 0xFFFF, form.mantissa_bits
    exponent, mantissa = codes >> bits & form.top_exponent, codes & (1 << bits) - 1
    value = (mantissa + (exponent > 0) * 2**bits) * torch.exp2((exponent.clamp(min=1) - form.bias - bits).double())
    value = torch.where(exponent == form.top_exponent, torch.where(mantissa == 0, math.inf, math.nan), value)
    return torch.where(codes >> 15 == 1, -value, value).float()


def chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Views that cover the tensor, in the order of memory."""
    ordered = (
        tensor
        if tensor.is_contiguous()
        else tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    )
    if tensor.numel() <= _CHUNK or not ordered.is_contiguous() or not tensor.is_cpu:
        yield tensor
    else:
        yield from ordered.view(-1).split(_CHUNK)


def round_in_place(values: Tensor, format: str) -> None:
    """The fast form of `round_to`, for float32 values that do not overflow. A zero may lose its sign."""
    if format != "cbfloat16":
        values.copy_(values.to(getattr(torch, format)))
        return
    # Adding 1.5 * 2^14 times a value's own power of two leaves room for only 9 of its bits, so the CPU rounds it.
    power = (values.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=FORMATS[format].smallest_normal)
    values.add_(power, alpha=1.5 * 2**14).sub_(power, alpha=1.5 * 2**14)
