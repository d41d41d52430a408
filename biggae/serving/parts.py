"""An output under torchrun: a folder with a part from each rank, which reads as one dataset."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from biggae.console import log
from biggae.errors import UserError
from biggae.files import PathLike, local_path, new_folder, refuse_strangers, restore_folder
from biggae.io.outputs import kind_of, protect_inputs
from biggae.training.ranks import Ranks, join_ranks


def write_parts(
    given: PathLike,
    kind: str,
    inputs: Iterable,
    write: Callable[[Path, Ranks], dict[str, Any]],
    what: str,
) -> dict[str, Any]:
    """As `write_output`. All ranks do this together."""
    output = local_path(given)

    def is_part(path: Path) -> bool:
        return path.name.startswith("part-") and kind_of(path) == kind

    with join_ranks("cpu") as ranks, ExitStack() as stack:
        folder = None
        if ranks.leads:
            protect_inputs(output, inputs)
            restore_folder(output)
            refuse_strangers(output, "it", is_part)
            folder = stack.enter_context(new_folder(output, is_part))
        path = Path(ranks.exchange(str(folder))[0]) / f"part-{ranks.rank:05}.parquet"
        if not path.parent.is_dir():
            raise UserError(f"rank {ranks.rank} cannot see {output}; write to shared storage")
        summary = write(path, ranks)
        ranks.meet()  # all parts are whole before the folder gets its name
    log.info(f"wrote {what.format(**summary)} to {output}")
    return {"output": str(output)} | summary
