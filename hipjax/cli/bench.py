"""`hipjax bench`."""

import json
from typing import Annotated

from typer import Option

from hipjax.cli import options as o
from hipjax.cli import say, tables


def bench(
    device: Annotated[
        str | None, Option(help="cpu, gpu or tpu, with an optional number: gpu:1.")
    ] = None,
    sizes: Annotated[
        int, Option(min=1, max=6, help="How many of the sweep's six sizes to run, smallest first.")
    ] = 4,
    repeats: Annotated[int, Option(min=3, help="Timed calls of each function.")] = 11,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> int:
    """Time a fixed workload, to compare devices. It fails if results disagree with float64."""
    import jax

    from hipjax.cli import workload

    jax.config.update("jax_enable_compilation_cache", False)  # Compile times are to be cold.
    report = workload.run(device, workload.SWEEP[:sizes], repeats, progress=not quiet)
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        print(f"workload {report['workload']} on {report['device']['kind']}, {report['precision']}")
        columns = ["function", "images", "side", "compile_s", "median_s", "spread_s", "mpx_per_s"]
        tables.Table().show(columns, [[x[name] for name in columns] for x in report["results"]])
        print(f"largest relative error against float64: {report['check']['relative_error']:.1e}")
    if not report["check"]["passed"]:
        say("error: this device's results disagree with float64")
    return int(not report["check"]["passed"])
