"""`gradhooks bench`: our step beside DDP's, and a floor that reduces nothing."""

import contextlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from gradhooks.errors import ConfigError, GradhooksError

if TYPE_CHECKING:
    from gradhooks.bench.driver import Benchmark

_WORKLOADS = "Any of transformer, resnet18, tensors (the default three), gpt2 and distilgpt2, with commas."
_CONTENDERS = (
    "Any of floor, ddp, ddp-N (bucket views, N MiB), fp16-N (and its fp16 hook), zero, fsdp2, gradhooks, "
    "shard and shard-overlap. With --cluster, also fsdp2-bf16 and shard-bf16, which have bfloat16 weights."
)
_OPTIMIZER = "sgd, or adamw, which brings in the contenders that shard its state."
_HOST_TIME = "Measure what a step costs the host on the CUDA path, on GPUs or on the simulator."
_CLUSTER = (
    "Train gpt2, llama-1b and vit-l on modelled GPUs, under the simulator: nvlink, infiniband, pcie, "
    "two-cards or ethernet. Or on this machine's real ones: here."
)
_LENGTHS = (
    "Train on sequences of unequal length, packed or padded, with balanced batches beside DDP's. "
    "It runs on CPU ranks, or with --cluster."
)
_VARIANT = "One more gradhooks contender, with these settings on top, such as 'overlap=false codec=bf16'."


def bench(
    workloads: Annotated[list[str] | None, Option("--workloads", "--workload", "-w", help=_WORKLOADS)] = None,
    contenders: Annotated[list[str] | None, Option("--contenders", "-c", help=_CONTENDERS)] = None,
    steps: Annotated[int | None, Option(min=1, help="Timed steps for each contender.")] = None,
    ranks: Annotated[
        int | None, Option("--ranks", "--nproc-per-node", min=1, help="How many ranks: 2, or the cluster's.")
    ] = None,
    link: Annotated[str | None, Option(help="A real link of this rate, such as 2gbit. Needs root.")] = None,
    device: Annotated[str, Option(help="cpu, cuda, or auto: cuda if each rank can have a GPU.")] = "auto",
    config: Annotated[Path | None, Option(help="The config of the gradhooks contender.")] = None,
    settings: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set one key.")] = None,
    variants: Annotated[list[str] | None, Option("--variant", metavar="SETTINGS", help=_VARIANT)] = None,
    compiled: Annotated[bool, Option("--compile", help="Run every contender under torch.compile.")] = False,
    hooks: Annotated[
        bool, Option("--hooks", help="Measure the cost at 1,000 and 10,000 parameters.")
    ] = False,
    memory: Annotated[bool, Option(help="Measure each contender's peak memory afterwards.")] = True,
    plans: Annotated[bool, Option("--plans", help="Print the plan that gradhooks ended with.")] = False,
    out: Annotated[Path | None, Option(help="Keep the gradhooks contender's telemetry here.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, and the tables on standard error.")] = False,
    batch: Annotated[
        int | None, Option(min=1, help="Samples on each rank, in place of the workload's.")
    ] = None,
    host_time: Annotated[bool, Option("--host-time", help=_HOST_TIME)] = False,
    optimizer: Annotated[str, Option(help=_OPTIMIZER)] = "sgd",
    autocast: Annotated[str | None, Option(help="Run forward in bfloat16 or float16.")] = None,
    cluster: Annotated[str | None, Option(help=_CLUSTER)] = None,
    lengths: Annotated[str | None, Option(help=_LENGTHS)] = None,
) -> None:
    """Time gradhooks beside DDP and a floor that reduces nothing, interleaved in one run."""
    from gradhooks.bench import spec
    from gradhooks.bench.clusters import CLUSTERS, HERE
    from gradhooks.bench.driver import Benchmark
    from gradhooks.bench.link import parse_rate
    from gradhooks.config import combine
    from gradhooks.plan import COMPACT_DTYPES

    device = spec.one_of("--device", device, ("auto", "cpu", "cuda"))
    optimizer = spec.one_of("--optimizer", optimizer.lower(), spec.OPTIMIZERS)
    autocast = spec.one_of("--autocast", autocast.lower(), COMPACT_DTYPES) if autocast else None
    names = _names(contenders) or (["floor", "ddp", "gradhooks"] if hooks else [])
    if lengths is not None:
        lengths, optimizer = spec.one_of("--lengths", lengths, spec.LENGTHS), "adamw"
        names = names or list(spec.LENGTHS_CONTENDERS)
        refused: dict[str, object] = {
            "--batch": batch,
            "--compile": compiled,
            "--hooks": hooks,
            "--host-time": host_time,
            "--autocast": autocast,
            "--plans": plans,
            "--device cuda, unless --cluster is given": device == "cuda" and cluster is None,
        }
        _refuse_with("--lengths", refused)
    if cluster is not None:
        given: dict[str, object] = {
            "--link": link,
            "--compile": compiled,
            "--hooks": hooks,
            "--host-time": host_time,
            "--autocast": autocast,
        }
        _refuse_with("--cluster", given)
        cluster, optimizer, autocast = (
            spec.one_of("--cluster", cluster, [*CLUSTERS, HERE]),
            "adamw",
            "bfloat16",
        )
        names, ranks = (
            names or list(spec.CLUSTER_CONTENDERS),
            ranks or (CLUSTERS[cluster].ranks if cluster in CLUSTERS else None),
        )
    if host_time:
        names = names or list(spec.HOST_TIME_CONTENDERS)
        workloads = workloads or list(spec.HOST_TIME_WORKLOADS)
    if optimizer == "adamw":
        names = names or list(spec.ADAMW_CONTENDERS)
    chosen = spec.choose_contenders(names, combine(config, settings or []))
    if cluster is None and (narrow := [each.name for each in chosen if each.in_bfloat16]):
        raise ConfigError(f"--contenders: {narrow[0]} runs only with --cluster.")
    chosen += [spec.ours(v, combine(config, [*(settings or []), *v.split()])) for v in variants or ()]
    if lengths is None and any(each.groups_by_length for each in chosen):
        raise ConfigError("--contenders: ddp-grouped runs only with --lengths.")
    if lengths is not None:
        spec.check_lengths(chosen, ranks or 2)
    choose = spec.choose_workloads if lengths is None else spec.choose_sequence_models
    benchmark = Benchmark(
        workloads=choose(_names(workloads) + list(spec.HOOK_WORKLOADS if hooks else ()), cluster is not None),
        contenders=chosen,
        ranks=ranks or 2,
        steps=steps,
        rate=None if link is None else parse_rate(link),
        device=device,
        compile=compiled,
        memory=memory and not hooks,
        out=out,
        batch=batch,
        optimizer=optimizer,
        autocast=autocast,
        cluster=cluster,
        lengths=lengths,
    )
    _run_and_print(benchmark, host_time, plans, as_json)


def _refuse_with(mode: str, given: dict[str, object]) -> None:
    if others := [option for option, value in given.items() if value]:
        raise ConfigError(f"{mode} has a training step of its own, and cannot be used with {others[0]}.")


def _names(options: list[str] | None) -> list[str]:
    return " ".join(options or ()).lower().replace(",", " ").split()


def _run_and_print(benchmark: "Benchmark", host_time: bool, plans: bool, as_json: bool) -> None:
    from rich.console import Console
    from rich.text import Text

    from gradhooks.bench import driver, results, tables

    console = Console(stderr=as_json, markup=False, highlight=False, emoji=False)
    entries: list[dict[str, Any]] = []
    run = driver.run_host_time if host_time else driver.run_cluster if benchmark.cluster else driver.run
    run = driver.run_lengths if benchmark.lengths else run
    # A spinner at the usual rate would take CPU time from the ranks.
    with (
        console.status("starting ranks", refresh_per_second=0.5) as status,
        contextlib.closing(run(benchmark, lambda text: status.update(Text(text)))) as finished,
    ):
        for setting, entry in finished:
            if not entries:
                tables.print_setting(console, setting)
            entries.append(entry)
            if host_time:
                tables.print_host_time(console, entry)
                continue
            if benchmark.lengths:
                tables.print_lengths(console, entry)
            else:
                (tables.print_cluster if benchmark.cluster else tables.print_workload)(console, entry, plans)
            if entry["telemetry"]:
                console.print(f"telemetry: {entry['telemetry']}", soft_wrap=True)
    if host_time or benchmark.cluster or benchmark.lengths:
        if as_json:
            key = "host_time" if host_time else "workloads"
            typer.echo(json.dumps({"setting": setting, key: entries}, indent=2))
        return
    if costs := results.hook_costs(entries):
        tables.print_hook_costs(console, costs)
    if as_json:
        typer.echo(json.dumps({"setting": setting, "workloads": entries, "hook_costs": costs}, indent=2))
    if wrong := results.wrong_weights(entries):
        raise GradhooksError(f"The weights differ from DDP's: {', '.join(wrong)}.")
