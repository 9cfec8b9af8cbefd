"""Scoring speed beside other DIENs. All contenders take turns, and each figure is a median.

python benchmarks/speed.py [--beauty events.parquet] [--chart speed.svg]
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import click
import pyarrow.parquet as pq
from matplotlib import rc_context
from matplotlib.figure import Figure

from dien_batch.kernel import Target

import in_memory
from loads import Load, run_job
from peers import PEERS, export_rechub
from row_wise import row_wise_rate

# Each is large enough that the job's start-up is about a tenth of it, or less.
STANDARD = Load(users=200_000)
LOADS = {
    "standard": STANDARD,
    "1 candidate a user": Load(users=2_000_000, candidates=1),
    "1 candidate, and histories as lists": Load(users=2_000_000, candidates=1, in_lists=True),
}
_BATCH_SIZES = (50, 200, 800)
_JOB, _GRAPH = "dien-batch, the whole job", "dien-batch, the model alone"
_ROW_WISE, _LIMIT = "torch-rechub under row-wise Beam", "the limit: matrix products alone"
_DEFAULT, _UNFUSED = "the default preset's model alone", "the model alone, on ONNX Runtime"
_HELD = ", with AVX-512 off"
Measures = dict[tuple[str, str], Callable[[], float]]


@click.command(help=__doc__)
@click.option("--rounds", type=click.IntRange(min=1), default=3, show_default=True)
@click.option("--only-standard", is_flag=True, help="Skip the other loads.")
@click.option(
    "--beauty", type=click.Path(exists=True), help="An event log whose history lengths to use too."
)
@click.option("--chart", type=click.Path(path_type=Path), help="Draw the standard load as SVG.")
def main(rounds: int, only_standard: bool, beauty: str | None, chart: Path | None) -> None:
    loads = {"standard": STANDARD} if only_standard else dict(LOADS)
    if beauty:
        counts = pq.read_table(beauty)["user_id"].value_counts().field("counts").to_pylist()
        loads["Beauty's lengths"] = Load(users=len(counts), lengths=tuple(counts))
    with tempfile.TemporaryDirectory() as work:
        measures = _prepare(loads, Path(work))
        samples = defaultdict(list)
        for number in range(rounds):
            for (group, name), measure in measures.items():
                samples[group, name].append(rate := measure())
                click.echo(f"round {number + 1}, {group}: {name}: {rate:,.0f}", err=True)
    rates: dict[str, dict[str, float]] = defaultdict(dict)
    for (group, name), values in samples.items():
        rates[group][name] = median(values)
    _report(rates, loads)
    if chart:
        _draw(rates["standard"], chart)


def _prepare(loads: Mapping[str, Load], work: Path) -> Measures:
    cores, measures = in_memory.Cores(), Measures()
    for number, (group, load) in enumerate(loads.items()):
        bundle, tables = load.bundle(work), work / f"tables-{number}"
        load.write(tables)
        # A peer scores each row alone, so only the histories change its rate.
        if load is STANDARD or (load.steps, load.lengths) != (STANDARD.steps, ()):
            for name in PEERS:
                trial = partial(cores.rate, in_memory.peer, name, load)
                rows = max(_BATCH_SIZES, key=partial(trial, seconds=0.5))
                measures[group, name] = partial(trial, rows)
                if load is STANDARD:
                    measures["one thread", name] = partial(trial, rows, alone=True)
        graph = partial(cores.rate, in_memory.graph, bundle, load)
        if load is STANDARD:
            measures["one thread", _GRAPH] = partial(graph, alone=True)
            measures |= _standard_extras(cores, work)
        measures[group, _GRAPH] = graph
        measures[group, _JOB] = partial(_job_rate, bundle, tables, load)
    return measures


def _standard_extras(cores: in_memory.Cores, work: Path) -> Measures:
    Load(users=500).write(work / "few")  # at its rate, the whole load would take half an hour
    export_rechub(work / "peer.onnx", STANDARD.steps)
    default = replace(STANDARD, preset="default").bundle(work)
    paper = STANDARD.bundle(work)
    measures: Measures = {
        ("standard", _ROW_WISE): partial(row_wise_rate, work / "peer.onnx", work / "few", 200),
        ("standard", _UNFUSED): partial(
            cores.rate, in_memory.graph, paper, STANDARD, "onnxruntime"
        ),
        ("standard", _DEFAULT): partial(cores.rate, in_memory.graph, default, STANDARD),
    }
    if Target.of_this_machine().floats == 16:
        held = in_memory.Cores(avx2=True)
        measures["standard", _GRAPH + _HELD] = partial(held.rate, in_memory.graph, paper, STANDARD)
        measures["standard", _LIMIT + _HELD] = partial(in_memory.limit, held, STANDARD)
    return measures | {("standard", _LIMIT): partial(in_memory.limit, cores, STANDARD)}


def _job_rate(bundle: Path, tables: Path, load: Load) -> float:
    return load.rows / run_job(bundle, tables).seconds


def _fastest_peer(rates: Mapping[str, float]) -> float | None:
    return max((rates[name] for name in PEERS if name in rates), default=None)


def _report(rates: Mapping[str, Mapping[str, float]], loads: Mapping[str, Load]) -> None:
    standard, alone = _fastest_peer(rates["standard"]), _fastest_peer(rates["one thread"])
    assert standard
    assert alone
    click.echo(f"| on all cores | rows/s | ratio | on one thread | ratio |\n|{' --- |' * 5}")
    for name, rate in sorted(rates["standard"].items(), key=lambda pair: pair[1]):
        one = rates["one thread"].get(name)
        cells = f"{one:,.0f} | {one / alone:.1f}" if one else " | "
        click.echo(f"| {name} | {rate:,.0f} | {rate / standard:.1f} | {cells} |")

    click.echo(
        f"\n| load | rows | best peer | model | job | job/peer | job/model |\n|{' --- |' * 7}"
    )
    for group, load in loads.items():
        peer, graph, job = (
            _fastest_peer(rates[group]) or standard,
            rates[group][_GRAPH],
            rates[group][_JOB],
        )
        click.echo(
            f"| {group} | {load.rows:,} | {peer:,.0f} | {graph:,.0f} | {job:,.0f} "
            f"| {job / peer:.1f} | {job / graph:.0%} |"
        )


def _draw(rates: Mapping[str, float], file: Path) -> None:
    names = sorted([*PEERS, _ROW_WISE, _JOB, _GRAPH], key=rates.__getitem__)
    figure = Figure(figsize=(7.5, 2.6), layout="constrained")
    axes = figure.add_subplot()
    colors = ["#1f6fb2" if name in (_JOB, _GRAPH) else "#a5a5a5" for name in names]
    axes.bar_label(axes.barh(names, [rates[name] for name in names], color=colors), fmt=" {:,.0f}")
    axes.set_title(f"Rows scored per second on {in_memory.CORES} cores", loc="left")
    axes.margins(x=0.13)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(
            file,
            metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]),
        )


if __name__ == "__main__":
    main()
