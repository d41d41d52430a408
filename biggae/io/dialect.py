"""The separator, comments and header of a text table, judged from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from biggae.errors import UserError
from biggae.io.columns import numbered_ends
from biggae.io.source import LOCAL_NUMBER
from biggae.io.times import DATE

SEPARATOR_NAMES = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", " ": "spaces"}
COLONS = "\x01"  # stands for "::", since parsers take one character
MARKERS = ("#", "%")
DECLARATION = re.compile(r"%\s*(bip|sym|asym)\b|#\s*(Undirected) graph\b")  # KONECT's, SNAP's
SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")

Recogniser = Callable[[Sequence[str]], bool]  # whether these fields are known column names


@dataclass(frozen=True)
class Dialect:
    separator: str  # " " stands for any run of spaces and tabs
    names: list[str]
    header: list[str] | None  # the header's fields as written
    first_line: int  # how many lines come before the rows
    marked_ids: bool  # ids may start with a comment marker, as hashtags do
    integer_ids: bool
    preamble: list[str]
    declared: str | None  # the first comment's word for the kind of graph
    escaped: bool = False  # biggae wrote it, with an apostrophe before each formula

    def describe(self) -> str:
        separator = SEPARATOR_NAMES.get(self.separator, repr(self.separator.replace(COLONS, "::")))
        return f"text split by {separator}, {'with a' if self.header else 'no'} header"

    def is_comment(self, line: str) -> bool | None:
        """Judge a line that starts with a marker. None means it could be either."""
        if not _could_be_row(line, self.separator, len(self.names)):
            return True
        if self.marked_ids:
            return False
        return True if self.integer_ids and not SPREADSHEET_ERROR.match(line) else None


def next_row(reader: Iterator[list[str]]) -> list[str] | None:
    """Of a `csv.reader`, whose limit on a field's size is a setting of the whole process."""
    before = csv.field_size_limit(2**31 - 1)
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(before)


def split_line(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = line.replace("\t", " ").strip()
    fields = next_row(csv.reader([line], delimiter=separator, skipinitialspace=True)) or []
    return [field.strip() for field in fields]


def is_split_by_colons(lines: list[str]) -> bool:
    """As MovieLens is. Ids such as `Drug::7` also hold "::", and keep it."""
    rows = [line for line in lines[:200] if line.strip() and not _is_marked(line)]
    counts = {line.count("::") for line in rows}
    if len(counts) != 1 or counts == {0} or any("\t" in line for line in rows):
        return False
    split = (re.split(r"[,;| ]+", line.strip()) for line in rows)
    if all(len(fields) > 1 and all("::" in field for field in fields[:2]) for fields in split):
        return False
    numbered = all(re.match(r"\d+::", line) for line in rows[1:])
    return numbered or not re.search(r"[,;| ]", "".join(rows))


def sniff(
    name: str,
    lines: list[str],
    separator: str | None,
    header: bool | None,
    known: Recogniser,
    header_mend: str,
) -> Dialect:
    filled = {number: line for number, line in enumerate(lines) if line.strip(" \t,;")}
    if excel_hint := re.fullmatch(r'"?sep=(.)"?', lines[0] if lines else ""):
        separator = separator or excel_hint[1]
        del filled[0]
    plain = {number: line for number, line in filled.items() if not _is_marked(line)}
    tagged = {number: line for number, line in filled.items() if re.match(r"[#%][^\s#%]", line)}
    hashtags_first = len(tagged) > max(len(plain), 10) or (len(plain) <= 1 and len(tagged) > 1)
    sample = tagged if hashtags_first else plain
    if not sample:
        raise UserError(f"{name} has no rows")
    separator = separator or _guess_separator(list(sample.values()))
    fields = {number: split_line(line, separator) for number, line in filled.items()}
    width = _usual_width([fields[number] for number in sample])[0]
    marked_ids = hashtags_first or any(
        re.match(r"[#%]\w", field) for number in plain for field in fields[number][1:2]
    )
    rows = [
        number
        for number, line in filled.items()
        if number in plain or (marked_ids and _could_be_row(line, separator, width))
    ]
    # Spreadsheets put titles above the header.
    rows = rows[next((at for at, number in enumerate(rows[:10]) if known(fields[number])), 0) :]
    first, rest = fields[rows[0]], [fields[number] for number in rows[1:]]
    comments = [line for number, line in filled.items() if number < rows[0] and _is_marked(line)]
    commented = split_line(comments[-1].strip().lstrip("#% \t"), separator) if comments else []

    names: list[str] | None = None
    start = rows[0]
    if header is not False and (
        whole := _completed(first, rest, lines[start : start + 2], separator)
    ):
        first, header = whole, True
    forced = header and any(map(_is_number, first))
    if header is not False and not known(first) and len(commented) == len(first):
        names = commented if known(commented) or forced or _names_ends(commented) else None
    if names is None and header is None:
        header = _is_header(first, rest, known)
        if header is None:
            shown = "\n".join(f"  {lines[number][:200]}" for number in rows[:4])
            raise UserError(
                f"{name}: cannot tell whether line {start + 1} names the columns; "
                f"{header_mend}. It begins:\n{shown}"
            )
    if names is None and header:
        names, start = first, start + 1
    declared = DECLARATION.match(comments[0]) if comments else None
    return Dialect(
        separator=separator,
        names=_distinct(names or [str(index + 1) for index in range(len(first))]),
        header=names,
        first_line=start,
        marked_ids=marked_ids,
        integer_ids=all(_is_number(row[0]) for row in rest or [first]),
        preamble=[] if names else comments[-1:],
        declared=declared and (declared[1] or declared[2]),
    )


def _completed(
    header: list[str], rows: list[list[str]], lines: list[str], separator: str
) -> list[str] | None:
    """A name for each field, where a tool writes fewer. `lines` are the header and the next."""
    widths = set(map(len, rows))
    if len(widths) != 1 or (lacking := widths.pop() - len(header)) < 1 or _is_number(header[0]):
        return None
    if not any(field for row in rows for field in row[len(header) :]):  # trailing separators
        return header + [""] * lacking if separator != " " else None
    if re.search("(?i)feat|embed|vector", header[-1]):  # JODIE's last name covers all the rest
        return header + [f"{header[-1]}_{number}" for number in range(2, lacking + 2)]
    labels = [row[0] for row in rows]  # R's write.table names the rows, but not their column
    quoted = all(line.startswith('"') for line in lines)
    as_r_does = quoted and (separator == " " or all(map(str.isdecimal, labels)))
    return ["", *header] if lacking == 1 and as_r_does and len(set(labels)) == len(rows) else None


def _names_ends(fields: list[str]) -> bool:
    """Whether a comment puts the ids elsewhere than first, as `# time node1 node2` does."""
    return numbered_ends(fields) not in (None, tuple(fields[:2]))


def _is_marked(line: str) -> bool:
    return line.lstrip().startswith(MARKERS)


def _could_be_row(line: str, separator: str, width: int) -> bool:
    fields = split_line(line, separator)
    return len(fields) == width and re.match(r"[#%]+[^\s#%]", fields[0]) is not None


def _is_number(field: str) -> bool:
    return re.match(LOCAL_NUMBER, field) is not None


def _usual_width(rows: list[list[str]]) -> tuple[int, float]:
    """The commonest number of fields, and the share of rows that have it."""
    widths = Counter(map(len, rows))
    width = max(widths, key=lambda width: (widths[width], width))
    return width, widths[width] / len(rows)


def _guess_separator(lines: list[str]) -> str:
    lines = lines[:200]
    spaced = [line.split() for line in lines[-50:]]
    # Numbers split by a mix of spaces and tabs, as in KONECT.
    numeric = all(len(row) > 1 and all(map(_is_number, row)) for row in spaced)
    if numeric and _usual_width(spaced)[1] == 1 and any(" " in line for line in lines[-50:]):
        return " "
    shares = {}
    for separator in SEPARATOR_NAMES:
        width, share = _usual_width([split_line(line, separator) for line in lines])
        shares[separator] = share if width > 1 else 0
    spaces = shares.pop(" ")
    best = max(shares, key=lambda separator: shares[separator])
    if shares[best] > 0.5 or shares[best] >= spaces:
        return best if shares[best] else ","
    return " "


def _is_header(first: list[str], rest: list[list[str]], known: Recogniser) -> bool | None:
    """Whether the first row names the columns. None means there is no telling."""
    if known(first):
        return True
    columns = list(zip(*(row for row in rest if len(row) == len(first)), strict=True))
    if any(_is_number(field) or re.match(DATE, field) for field in first):
        if first[0]:
            return False
        # pandas leaves its index unnamed, and numbers unnamed columns from 0.
        numbers = list(filter(_is_number, first))
        labels = [row[0] for row in rest[:3]]  # a matrix's rows are named like its columns
        named = numbers == list(map(str, range(len(numbers)))) or first[1:4] == labels[:3] != []
        return True if named else None
    if any(all(map(_is_number, column)) for column in columns):
        return True
    seen = {field for column in columns[:3] for field in column}
    if seen & set(first[:3]):
        return False
    if any(re.search(r"\d", field) and _shape(field) in map(_shape, seen) for field in first[:3]):
        return False
    return True if rest and numbered_ends(first) else None


def _shape(field: str) -> str:
    """What generated ids have in common: `u17` and `u204` are both `u0`."""
    return re.sub(r"[0-9a-f]{8,}(-[0-9a-f]{4,})*|\d+", "0", field)


def _distinct(names: list[str]) -> list[str]:
    counts = Counter(names)
    return [
        name if name and counts[name] == 1 else f"{name or 'Unnamed'}: {position}"
        for position, name in enumerate(names, 1)
    ]
