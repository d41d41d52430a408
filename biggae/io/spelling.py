"""One id as different tools spell it: 3 as `3.0` or `3e+00`, and `+44` as `'+44`."""

from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from biggae.console import nearest

INTEGER = r"^(0|-?[1-9][0-9]{0,19})$"
# As pandas, R, NumPy, spreadsheets and Java write floats. `1e3` may be hexadecimal, and stays text.
_EXPONENT = r"^-?\d((\.\d+)?[eE]\+\d\d|\.\d+E\d\d?)$"
FLOAT = rf"^-?(0|[1-9]\d*)\.0+$|{_EXPONENT}"
_FORMULA = r"'*(\s*[=+\-@]|[\t\r])"


def escaped(text: pa.Array) -> pa.Array:
    """An apostrophe before what a spreadsheet would run, and before what looks escaped already."""
    return pc.replace_substring_regex(text, f"^{_FORMULA}", r"'\0", max_replacements=1)


def unescaped(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(text, f"^'({_FORMULA})", r"\1", max_replacements=1)


def as_whole_numbers(text: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The same text, but with floats that are whole written as integers."""
    text = text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text
    text = pc.replace_substring_regex(text, r"^(0|-?[1-9]\d*)\.0+$", r"\1")
    rows = pc.match_substring_regex(text, _EXPONENT).fill_null(False)
    written = text.filter(rows).dictionary_encode()
    plain = pa.array(map(_without_exponent, written.dictionary.to_pylist()), text.type)
    return pc.replace_with_mask(text, rows, plain.take(written.indices))


def _without_exponent(text: str) -> str:
    number = Decimal(text)
    return str(int(number)) if number == int(number) else text


def are_integers(text: pa.Array | pa.ChunkedArray) -> bool:
    """Whether each is written exactly as its number would be."""
    return bool(pc.all(pc.match_substring_regex(text, INTEGER)).as_py())


def may_be_rounded(floats: pa.Array) -> pa.Array:
    """A float is exact below 2⁵³, and a spreadsheet cuts 12 digits to `1.23457E+11`."""
    size = pc.abs(floats.cast(pa.float64()))
    from_sheet = pc.and_(pc.match_substring(floats, "E+"), pc.greater_equal(size, 1e11))
    return pc.or_(from_sheet, pc.greater_equal(size, 2.0**53))


def look_alikes(typed: str, known: list[pa.Array]) -> list[str]:
    """The nearest of up to millions of names. Only those that share most of its pieces are read."""
    typed, names = typed[:100].lower(), []
    pieces = {typed[at : at + 2] for at in range(len(typed) - 1)}
    for texts in (texts.drop_null() for texts in known if pieces):
        lower = pc.utf8_lower(texts)
        shared = sum(
            pc.match_substring(lower, piece).to_numpy(False) for piece in sorted(pieces)[:20]
        )
        closeness = shared / (len(pieces) + pc.utf8_length(texts).to_numpy())
        names += texts.take((-closeness).argsort(kind="stable")[:200]).to_pylist()
    return nearest(typed, names)
