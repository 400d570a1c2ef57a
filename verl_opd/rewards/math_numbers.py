"""Numbers as they are written, and when a decimal stands for a value that has more digits."""

import re
from dataclasses import dataclass

import sympy

DIGITS = 150  # to which values are computed
_ROUNDED_PLACE, _ROUNDED_RATIO = sympy.Rational(1, 10**6), sympy.Rational(1, 10_000)
_FLOAT_DIGITS = 15
_DECIMAL = re.compile(
    r"([+-]?) *(\d+|[1-9]\d{0,2}(?:,\d{3})+)(?:\.(\d*))?(?: *\\times *10 *\^ *\{ *([+-]?) *(\d{1,4}) *\})?"
)
_FRACTION = re.compile(r"([+-]?) *\\frac\{(-?\d+)\}\{(0*[1-9]\d*)\}")


@dataclass(frozen=True)
class Decimal:
    value: sympy.Rational
    place: sympy.Rational | None  # the worth of its last digit; None without a point, since such a number is exact

    @classmethod
    def read(cls, text: str) -> "Decimal | None":
        if not (written := _DECIMAL.fullmatch(text)):
            return None
        sign, whole, decimals, exponent_sign, exponent = written.groups("")
        place = sympy.Rational(10) ** (int(exponent_sign + exponent or 0) - len(decimals))
        return cls(int(sign + whole.replace(",", "") + decimals) * place, place if decimals else None)

    def is_rounding_of(self, value: sympy.Expr) -> bool:
        """Each digit is right, and there are enough of them."""
        if self.place is None or not (value := value.evalf(DIGITS)).is_Float:
            return False
        error, size = abs(self.value - value), abs(self.value)
        if size >= self.place * 10**_FLOAT_DIGITS:  # a printed float, whose last digits are noise
            return bool(error <= size / 10**_FLOAT_DIGITS)
        is_fine = self.place <= _ROUNDED_PLACE or size >= 10**_FLOAT_DIGITS
        return bool(is_fine and error <= min(self.place / 2, size * _ROUNDED_RATIO) * (1 + _ROUNDED_PLACE))


def rational(text: str) -> sympy.Rational | None:
    """Most answers are such a number, and need no parser."""
    if fraction := _FRACTION.fullmatch(text):
        return sympy.Rational(int(fraction[2]), int(fraction[1] + fraction[3]))
    decimal = Decimal.read(text)
    return decimal.value if decimal else None


def differ_in_a_digit(first: str, second: str) -> bool:
    """Of two decimals of one length, neither is a rounding of the other."""
    one, other = Decimal.read(first), Decimal.read(second)
    return bool(one and other and one.place == other.place and one.value != other.value)
