"""The weights that something affects, in the form that a finding reports them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from gradaudit.numerics.regions import boxes, count, heat_map
from gradaudit.report.finding import Box, Finding, HeatMap, Location, Severity

_MOST_HEAT_MAPS = 4


@dataclass
class AffectedWeights:
    regions: dict[str, list[Box]] = field(default_factory=dict)
    heat: dict[str, HeatMap] = field(default_factory=dict)
    weights: int = 0
    error: float = 0.0
    noise: float = 0.0
    true: float = 0.0  # the norm of the true gradient of these tensors, where it is known

    def add(
        self,
        name: str,
        mask: Tensor,
        magnitude: Tensor | None = None,
        error: float = 0.0,
        noise: float = 0.0,
    ) -> None:
        self.regions[name] = boxes(mask)
        self.weights += int(mask.count_nonzero())
        self.error, self.noise = math.hypot(self.error, error), math.hypot(self.noise, noise)
        if len(self.heat) < _MOST_HEAT_MAPS and mask.numel():
            self.heat[name] = heat_map(mask if magnitude is None else magnitude.abs() * mask)

    def with_weights_for(
        self, stand_ins: Mapping[str, Mapping[str, torch.Size]]
    ) -> "AffectedWeights":
        """Return these with each stand-in replaced by all of the weights behind it."""
        if stand_ins.keys().isdisjoint(self.regions):
            return self
        regions = {name: own for name, own in self.regions.items() if name not in stand_ins}
        for name in filter(stand_ins.__contains__, self.regions):
            regions |= whole_shapes(stand_ins[name]).regions
        heat = {name: own for name, own in self.heat.items() if name not in stand_ins}
        return replace(self, regions=regions, heat=heat, weights=sum(map(count, regions.values())))

    def finding(
        self,
        rule: str,
        severity: Severity,
        summary: str,
        locations: Sequence[Location] = (),
        noun: str = "weight",
    ) -> Finding:
        """``{weights}`` in the summary becomes their number. ``locations`` begin with the line."""
        weights = f"{self.weights:,} {noun}{'' if self.weights == 1 else 's'}"
        return Finding(
            rule,
            severity,
            summary.replace("{weights}", weights),
            parameters=list(self.regions),
            regions=self.regions,
            location=locations[0] if locations else None,
            callers=list(locations[1:]),
            error=self.error or None,
            noise=self.noise if self.error else None,
            heat=self.heat,
        )


def whole_tensors(tensors: Mapping[str, Tensor]) -> AffectedWeights:
    return whole_shapes({name: tensor.shape for name, tensor in tensors.items()})


def whole_shapes(shapes: Mapping[str, torch.Size]) -> AffectedWeights:
    regions = {name: [tuple((0, size) for size in shape)] for name, shape in shapes.items()}
    return AffectedWeights(regions, weights=sum(shape.numel() for shape in shapes.values()))
