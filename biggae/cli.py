"""The command line: each command is a call of the function of that name in `biggae.api`."""

import atexit
import errno
import gc
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import Field, fields
from typing import Any, NoReturn

import click

import biggae
from biggae import api, config
from biggae.console import is_speaker, listed, on_stderr, printable
from biggae.errors import BiggaeError, UserError
from biggae.evaluation.text import render
from biggae.process import tune_process

_METAVARS = {int: "N", float: "X"}


def _only_value(_: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str | None:
    if len(set(values)) > 1:
        raise UserError(
            f"{option.opts[0]} takes one value, and has {listed(values)}; give one. For a table "
            "in several files, that may be their folder or a quoted glob"
        )
    return values[0] if values else None


_ONCE: dict[str, Any] = {"multiple": True, "callback": _only_value}


def _option(declared: Field) -> click.Option:
    """A setting's flag. Left out, it is None, so that a config file or a preset can fill it."""
    details, flag = declared.metadata, config.flag(declared.name)
    usual = "" if declared.default in (None, False) else f" [default: {declared.default}]"
    common: dict[str, Any] = {"help": details["help"] + usual, "default": None}
    if details["value_type"] is bool:
        both_ways = f"{flag}/--no-{flag[2:]}" if declared.default is None else flag
        return click.Option([both_ways], is_flag=True, **common)
    if details["choices"]:
        return click.Option([flag], type=click.Choice(details["choices"]), **common)
    parsed = details["value_type"] if details["value_type"] in _METAVARS else str
    common |= _ONCE if details["twice"] == "refused" else {"multiple": details["twice"] == "adds"}
    metavar = details["metavar"] or _METAVARS[parsed]
    return click.Option([flag], type=parsed, metavar=metavar, **common)


def _options(settings: type[config.Settings]) -> Iterator[click.Option]:
    return map(_option, fields(settings))


def _output(metavar: str) -> list[click.Option]:
    return [
        click.Option(["-o", "--output"], required=True, metavar=metavar, help="Where to write."),
        click.Option(["--overwrite"], is_flag=True, help="Replace what biggae wrote there before."),
    ]


def _command(
    function: Callable[..., api.Summary], arguments: str, *options: click.Option
) -> click.Command:
    names = {f"{name}_argument": name.upper() for name in arguments.split()}

    def call(as_json: bool, **given: Any) -> None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            if function in (api.evaluate, api.recommend, api.similar):
                given["all_ranks"] = True
            elif function not in (api.train, api.embed):
                raise UserError(
                    "only train, embed, evaluate, recommend and similar run under torchrun; run "
                    f"{function.__name__} alone"
                )
        positional = [given.pop(name) for name in names]
        result = function(*positional, **{k: v for k, v in given.items() if v not in (None, ())})
        if as_json and is_speaker():
            click.echo(json.dumps(result))
        elif "baselines" in result and is_speaker():
            click.echo(render(result))

    parameters: list = [click.Argument([name], metavar=metavar) for name, metavar in names.items()]
    as_json = click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON.")
    parameters += [*options, as_json]
    purpose = str(function.__doc__).splitlines()[0]
    return click.Command(function.__name__, callback=call, params=parameters, help=purpose)


_CONFIG = click.Option(
    ["--config"], metavar="FILE.toml", help="Settings; flags take precedence.", **_ONCE
)
_RUN = click.Option(["--run"], metavar="RUN", help="Where to keep the run. [default: OUTPUT.run]")
_FIT = map(_option, config.fit_fields().values())

commands = click.Group(
    "biggae",
    [
        _command(api.fit, "edges", *_output("FILE"), _RUN, _CONFIG, *_FIT),
        _command(api.prepare, "edges", *_output("GRAPH"), *_options(config.PrepareSettings)),
        _command(api.train, "graph", *_output("RUN"), _CONFIG, *_options(config.TrainSettings)),
        _command(api.embed, "run", *_output("FILE"), *_options(config.EmbedSettings)),
        _command(api.evaluate, "run", *_options(config.EvaluateSettings)),
        _command(api.score, "run pairs", *_output("FILE"), *_options(config.ScoreSettings)),
        _command(api.recommend, "run", *_output("FILE"), *_options(config.RecommendSettings)),
        _command(api.similar, "run", *_output("FILE"), *_options(config.SearchSettings)),
        _command(api.match, "run", *_output("FILE"), *_options(config.MatchSettings)),
        _command(api.outliers, "run", *_output("FILE"), *_options(config.OutlierSettings)),
        _command(api.report, "run", *_output("FILE"), *_options(config.EncoderSettings)),
        _command(api.export, "run", *_output("MODEL"), *_options(config.ExportSettings)),
        _command(api.dataset, "name", _output("DIR")[0], *_options(config.SyntheticSettings)),
    ],
    help="Embeddings and predicted links for large graphs, from graph auto-encoders.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
click.version_option(biggae.__version__, prog_name="biggae")(commands)


def main(arguments: Sequence[str] | None = None) -> None:
    """The command line. Unlike the functions, it may change the settings of its process."""
    tune_process()
    if arguments is None:
        gc.set_threshold(100_000)  # imports make a million objects, and hardly any garbage
        atexit.register(gc.freeze)
    try:
        with _unwinding_on_sigterm(), on_stderr():
            commands.main(arguments, "biggae", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.ClickException as error:
        _fail(error.format_message(), 2)
    except click.Abort as error:
        if isinstance(error.__cause__, EOFError):  # which click takes for Ctrl-D at a prompt
            raise error.__cause__ from None
        _fail("interrupted", 130)
    except BiggaeError as error:
        _fail(str(error), error.exit_status)
    except MemoryError:
        _fail("out of memory; see docs/performance.md for what each stage needs", 1)
    except OSError as error:
        no_room = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        _fail(f"{error}{'; free some space and run it again' * no_room}", 1 if no_room else 2)


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """By default SIGTERM ends Python at once, and would leave half-written files behind."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _fail(message: str, status: int) -> NoReturn:
    if os.environ.get("LOCAL_RANK", "0") != "0":
        # If the first rank has the same error, it prints it and torchrun ends this one meanwhile.
        time.sleep(3)
    click.echo(f"error: {printable(message)}", err=True)
    sys.exit(status)
