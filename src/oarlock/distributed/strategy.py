"""Reads a `paddle.distributed.Strategy`, and refuses by name what it cannot honour."""

from dataclasses import dataclass
from typing import Any

import paddle

from oarlock.host.parallel import strategy_options

_SUPPORTED = (
    *("gradient_merge.enable", "gradient_merge.k_steps", "gradient_merge.avg"),
    *("sharding.enable", "sharding.stage", "sharding.degree", "full_graph"),
)


@dataclass(frozen=True)
class ParallelPlan:
    calls_per_update: int = 1
    averages_calls: bool = True
    shards: bool = False
    full_graph: bool = False


def plan_of(strategy: Any, rank_count: int) -> ParallelPlan:
    defaults = strategy_options(paddle.distributed.Strategy())
    given = {} if strategy is None else _options_of(strategy)
    options = defaults | given
    for name, value in given.items():
        is_off = not options.get(f"{name.partition('.')[0]}.enable", True)
        if name not in _SUPPORTED and (
            name not in defaults or not (is_off or value == defaults[name])
        ):
            raise NotImplementedError(
                f"strategy.{name}={value!r} is not supported; these are: {', '.join(_SUPPORTED)}"
            )
    calls = options["gradient_merge.k_steps"] if options["gradient_merge.enable"] else 1
    if type(calls) is not int or calls < 1:
        raise ValueError(f"strategy.gradient_merge.k_steps must be an int above 0, not {calls!r}")
    shards, degree = bool(options["sharding.enable"]), options["sharding.degree"]
    if shards and (stage := options["sharding.stage"]) != 1:
        raise NotImplementedError(f"strategy.sharding.stage={stage!r} is not supported; 1 is")
    if shards and degree != defaults["sharding.degree"] and 0 < degree < rank_count:
        raise NotImplementedError(
            f"strategy.sharding.degree={degree} is not supported: all {rank_count} ranks take part"
        )
    averages, full_graph = bool(options["gradient_merge.avg"]), bool(options.get("full_graph"))
    return ParallelPlan(calls, averages, shards and rank_count > 1, full_graph)


def _options_of(strategy: Any) -> dict[str, Any]:
    if not isinstance(strategy, dict | paddle.distributed.Strategy):
        kind = type(strategy).__name__
        raise TypeError(f"strategy must be a paddle.distributed.Strategy or a dict, not {kind}")
    return strategy_options(strategy)
