"""What the benchmarks share: data, separate processes, stored results and tables."""

import hashlib
import importlib
import json
import os
import resource
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
RESULTS = Path(os.environ.get("BIGGAE_RESULTS", ROOT / "results"))
WORK = RESULTS / "work"
DEVICE = os.environ.get("BIGGAE_DEVICE", "cpu")  # of biggae and of plain torch, in gpu.py

Row = dict[str, Any]


def data_folder(name: str) -> Path:
    return Path(os.environ.get("BIGGAE_DATA", WORK)).resolve() / name


def data_files(name: str) -> tuple[Path, Path | None]:
    """A graph's edge list and node table, from BIGGAE_DATA or else through `biggae dataset`."""
    folder = data_folder(name)
    if not folder.exists():
        folder = WORK / name
    if not (folder / "edges.parquet").exists():
        if name not in ("cora", "citeseer", "pubmed"):
            sys.exit(f"set BIGGAE_DATA to a folder that holds {name}/edges.parquet")
        importlib.import_module("biggae").dataset(name, folder)
    nodes = folder / "nodes.parquet"
    return folder / "edges.parquet", nodes if nodes.exists() else None


def split_of(name: str, seed: int, **settings: Any) -> Path:
    """The GRAPH of an 85/5/10 split."""
    from biggae.config import PrepareSettings
    from biggae.graph.prepare import prepare_graph

    edges, nodes = data_files(name)
    path = WORK / f"{name}-split-{seed}"
    if not path.exists():
        chosen = PrepareSettings(nodes=nodes, val=0.05, test=0.10, split_seed=seed, **settings)
        prepare_graph(edges, path, chosen, overwrite=False)
    return path


def peak_mebibytes() -> float:
    """This process's peak resident memory. Unlike ru_maxrss, VmHWM leaves out the parent's."""
    status = Path("/proc/self/status")
    if status.exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def calling(target: str, python: str = sys.executable, **arguments: Any) -> list[str]:
    """A command that calls `module:function`, and prints its result last."""
    return [python, "-m", "benchmarks.harness", target, json.dumps(arguments, default=str)]


def in_process(
    target: str,
    *,
    python: str = sys.executable,
    env: dict[str, str] | None = None,
    **arguments: Any,
) -> Any:
    """Call `module:function` in a fresh interpreter, and return its result."""
    command = calling(target, python, **arguments)
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | (env or {}), capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{target} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def code_version() -> str:
    """A hash of the package and the benchmarks. Unlike a commit's, it sees uncommitted changes."""
    files = sorted(path for top in ("biggae", "benchmarks") for path in (ROOT / top).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]


class Results:
    """Rows on disk, so that a stopped benchmark goes on where it was, until the code changes."""

    def __init__(self, name: str) -> None:
        self.path = RESULTS / f"{name}.jsonl"
        self.code = code_version()
        WORK.mkdir(parents=True, exist_ok=True)

    def rows(self, **key: Any) -> list[Row]:
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        key |= {"code": self.code}
        return [
            row for row in map(json.loads, lines) if all(row.get(k) == v for k, v in key.items())
        ]

    def values(self, field: str, **key: Any) -> list[Any]:
        return [row[field] for row in self.rows(**key) if row.get(field) is not None]

    def once(self, measure: Callable[[], Row], **key: Any) -> Row:
        if found := self.rows(**key):
            return found[0]
        row = key | measure() | {"code": self.code}
        with self.path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        brief = {name: value for name, value in row.items() if not isinstance(value, list | dict)}
        print(brief, file=sys.stderr, flush=True)
        return row

    def publish(self, markdown: str) -> None:
        self.path.with_suffix(".json").write_text(json.dumps(self.rows(), indent=1))
        self.path.with_suffix(".md").write_text(markdown)
        print(markdown)


def percent(values: Sequence[float]) -> str:
    """A mean in points, with its standard error."""
    if not values:
        return "–"
    error = f" ± {100 * statistics.stdev(values) / len(values) ** 0.5:.1f}" if values[1:] else ""
    return f"{100 * statistics.mean(values):.1f}{error}"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)


def run_parts(purpose: str, results: Results, *parts: Callable[[], str]) -> None:
    """A command line that runs some or all of a benchmark's parts. Each returns its table."""
    import click

    named = {part.__name__: part for part in parts}

    @click.command(help=purpose)
    @click.argument("chosen", nargs=-1, type=click.Choice(list(named)))
    def main(chosen: tuple[str, ...]) -> None:
        results.publish("\n".join(f"{named[n].__doc__}\n\n{named[n]()}" for n in chosen or named))

    main()


if __name__ == "__main__":
    module, function = sys.argv[1].split(":")
    print(json.dumps(getattr(importlib.import_module(module), function)(**json.loads(sys.argv[2]))))
