"""`hipjax inspect`."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import hipjax as hj
from hipjax.cli import inputs, printable, runtime
from hipjax.cli import options as o


def inspect(
    model_file: o.ModelFile,
    figure: Annotated[
        Path | None,
        Option("--figure", "--output", "-o", help="Also draw what it learned: .png, .pdf or .svg."),
    ] = None,
    features: o.Features = None,
    as_json: o.Json = False,
    seed: o.Seed = 0,
    force: o.Force = False,
) -> None:
    """Summarise a model, and draw what it learned."""
    if figure is not None:
        runtime.check_output(figure, force)
    key = runtime.start(seed)
    fitted, preparation = inputs.load(model_file, features=features)
    summary, draw = _describe(fitted, key)
    steps = dataclasses.asdict(preparation).items()
    summary["preparation"] = {k: str(v) for k, v in steps if v is not None and v is not False}
    if figure is not None:
        runtime.save_figure(figure, draw())
    if as_json:
        print(json.dumps(summary, indent=1))
        return
    for name, value in summary.items():
        if isinstance(value, dict):
            value = ", ".join(f"{k}={v}" for k, v in value.items()) or "none"
        print(f"{name.replace('_', ' '):<20}{printable(str(value))}")


def _describe(fitted: Any, key: Any) -> tuple[dict[str, Any], Any]:
    """A summary, and a function that draws a figure."""
    import numpy as np

    from hipjax.anomaly.version1 import WindowDetector

    if isinstance(fitted, hj.Model):
        return _model(fitted), lambda: hj.plot.overview(key, fitted)
    if isinstance(fitted, hj.templates.Mixture):
        return _mixture(fitted), lambda: hj.plot.sheet(
            [fitted.templates, fitted.filters], "templates, and their filters"
        )
    if isinstance(fitted, hj.classify.Classifier):
        summary = {
            "kind": f"classifier of {fitted.kind}",
            "classes": len(fitted.priors),
            "names": list(fitted.names),
        }
        summary |= _features(fitted.pooled.extractor) if fitted.pooled else {}
        return summary, lambda: hj.plot.class_samples(key, fitted)
    if isinstance(fitted, hj.anomaly.Detector):
        summary = {"kind": "detector", "threshold": hj.anomaly.threshold(fitted)}
        title = "the usual surprise at each place, and its deviation"
        rows = [np.asarray(fitted.usual.mean), np.asarray(fitted.usual.std)]
        return summary | _features(fitted.extractor), lambda: hj.plot.sheet(rows, title)
    if isinstance(fitted, WindowDetector):
        summary = _model(fitted.model) | {
            "kind": "detector",
            "threshold": hj.anomaly.threshold(fitted),
        }
        return summary, lambda: hj.plot.overview(key, fitted.model)
    if isinstance(fitted, hj.restore.Denoiser):
        steps = 0 if fitted.cascade is None else len(fitted.cascade.rate)
        summary = _model(fitted.model) | {"kind": "denoiser", "cascade_steps": steps}
        return summary, lambda: hj.plot.overview(key, fitted.model)
    if isinstance(fitted, hj.compose.Hierarchy):
        own = fitted.structure
        summary = {"kind": "hierarchy", "objects": list(own.objects), "parts": list(own.parts)}
        largest = max(fitted.terminals.values(), key=lambda x: x.mixture.filters.size)
        return summary, lambda: hj.plot.sheet([largest.mixture.templates[:8]], "templates")
    raise ValueError(f"cannot inspect a {type(fitted).__name__}: expected one fitted model")


def _features(extractor: Any) -> dict[str, Any]:
    return {"features": f"{extractor.name} {extractor.identity}".strip()}


def _model(model: hj.Model) -> dict[str, Any]:
    import jax
    import numpy as np

    from hipjax.hip.model import check_model

    check_model(model)
    config, side = model.config, 2 * model.window.reach + 1
    is_gated = model.gates is not None and bool(np.any(model.gates.stds.weight))
    return {
        "kind": "HIP model",
        "channels": model.channels,
        "levels": config.depth,
        "labels": list(config.label_counts),
        "gaussians_in_use": np.asarray(model.active).sum(-1).astype(int).tolist(),
        "context": f"{side} x {side} coarser pixels, "
        f"{config.neighbours} neighbours{', position' * bool(config.position)}"
        f"{', blocks' * bool(config.blocks)}",
        "gates": "trained" if is_gated else "none" if model.gates is None else "untrained",
        "mean": [float(f"{x:.5g}") for x in model.offset.tolist()],
        "typical_deviation": [float(f"{x:.5g}") for x in model.scale.tolist()],
        "stored_numbers": sum(x.size for x in jax.tree.leaves(model)),
    }


def _mixture(mix: hj.templates.Mixture) -> dict[str, Any]:
    return {
        "kind": "template mixture",
        "templates": list(mix.templates.shape),
        "patch": list(mix.design.patch),
        "poses": len(mix.poses),
        "law": mix.design.law,
        "weights": [round(weight, 3) for weight in mix.weights.tolist()],
    }
