"""Columns of times: numbers, timestamps, and dates as people write them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from biggae.console import log
from biggae.errors import UserError
from biggae.io.source import LOCAL_NUMBER, Batch, Source, is_text

_YEAR_LAST = r"^(?P<first>\d\d?)[-/.](?P<second>\d\d?)[-/.](?P<year>\d{4})\b"
DATE = r"^(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}\b)"


def has_day_first(source: Source, name: str, usual: bool | None = None) -> bool | None:
    """For dates with the year last, a number past 12 settles the order, or else the `usual` one of
    the graph's own file does. None for other columns.
    """
    head = source.head.column(name)
    if not (is_text(head.type) and pc.any(pc.match_substring_regex(head, _YEAR_LAST)).as_py()):
        return None
    for batch in source.read([name]):
        parts = pc.extract_regex(batch.column(name), _YEAR_LAST).drop_null()
        first, second = (parts.field(at).cast(pa.int8()).to_numpy() > 12 for at in (0, 1))
        if (telling := first | second).any():
            day_first = bool(first[telling.argmax()])
            first_field = "day" if day_first else "month"
            log.info(f"the dates in column {name!r} have the {first_field} first")
            return day_first
    if usual is not None:
        return usual
    raise UserError(
        f"{source.name}: no date in column {name!r} tells whether the day or the month comes "
        f"first; write the year first, as in 2024-01-31. It begins:\n{source.preview()}"
    )


def read_times(batch: Batch, name: str, day_first: bool | None) -> np.ndarray:
    """As float64. Dates become seconds."""
    values = batch.column(name)
    if is_text(values.type) and not pc.any(pc.match_substring_regex(values, LOCAL_NUMBER)).as_py():
        times = _parsed(batch, name, day_first)
    elif pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        times = _seconds(values)
    else:
        times = batch.numbers(name)
    batch.refuse(~np.isfinite(times), name, "is no time; fill it in or drop the row")
    return times


def _parsed(batch: Batch, name: str, day_first: bool | None) -> np.ndarray:
    """By way of ISO 8601, since Arrow's `strptime` lets a 31st of February pass."""
    text, afternoon = batch.column(name), np.zeros(len(batch))
    problem = "is not a time; write numbers, or the year first, as in 2024-01-31 09:30"
    if day_first is not None:
        text = pc.replace_substring_regex(
            text, _YEAR_LAST, r"\3/\2/\1" if day_first else r"\3/\1/\2"
        )
        problem = f"is not a date with the {'day' if day_first else 'month'} first, as others are"
    if pc.any(pc.match_substring(text, "/")).as_py():  # 2024/1/31 9:30 PM
        clock = r"(?i) (?:12|(0?\d|1[01]))(:[\d:]+) ?"
        afternoon = np.array(pc.match_substring_regex(text, f"{clock}pm$").fill_null(False))
        text = pc.replace_substring_regex(text, f"{clock}[ap]m$", r" \1\2")
        text = pc.replace_substring_regex(
            pc.replace_substring(text, " :", " 0:"), r"^(\d{4})/(\d+)/", r"\1-\2-"
        )
        for _ in range(2):  # neighbouring fields share a separator
            text = pc.replace_substring_regex(text, r"([- ])(\d)([- :T]|$)", r"\10\2\3")
    zoned = pc.all(pc.match_substring_regex(text, r":.*(Z|[+-]\d\d(:?\d\d)?)$")).as_py()
    kind = pa.timestamp("ns", "UTC" if zoned else None)
    try:
        return _seconds(text.cast(kind)) + 12 * 3600 * afternoon
    except pa.ArrowInvalid:
        batch.fail(_first_uncastable(text, kind), name, problem)


def _seconds(moments: pa.Array) -> np.ndarray:
    micros = moments.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
    return micros.to_numpy(zero_copy_only=False) / 1e6


def _first_uncastable(values: pa.Array, kind: pa.DataType) -> int:
    low, high = 0, len(values)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            values[low:middle].cast(kind)
            low = middle
        except pa.ArrowInvalid:
            high = middle
    return low
