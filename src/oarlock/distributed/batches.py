"""Tells the inputs of a call from its labels."""

from typing import Any, TypeAlias

import numpy as np
import paddle
from paddle import Tensor
from paddle.io.dataloader.collate import default_collate_fn
from paddle.static import InputSpec

from oarlock.api import hints
from oarlock.api.specs import as_specs
from oarlock.distributed.steps import as_list
from oarlock.ops.calls import leaves

Batch: TypeAlias = tuple[list[Any], ...]
"""The inputs, and the labels unless it is for predicting."""


class Splitter:
    def __init__(self, loader: Any, input_spec: Any) -> None:
        self.loader = loader
        self.declared: Batch | None = None
        self.seen: Batch | None = None  # The specs of a call.
        if input_spec is not None:
            parts = [as_list(part) for part in as_list(input_spec)]
            if len(parts) > 2 or not all(isinstance(x, InputSpec) for x in leaves(parts)):
                raise TypeError("input_spec must be [inputs, labels], each a list of InputSpec")
            self.declared = (*parts, [])[:2]

    def specs(self, mode: str) -> Batch | None:
        return self.declared and _for(mode, self.declared)

    def split(self, mode: str, args: tuple[Any, ...]) -> Batch:
        tensors = [_tensor(leaf) for leaf in _flat(args)]
        if self.declared:
            count, wanted = len(self.declared[0]), len(leaves(self.specs(mode)))
            if len(tensors) != wanted:
                raise ValueError(f"input_spec has {wanted} tensors for {mode}, not {len(tensors)}")
        elif mode == "predict":
            count = len(tensors)
        elif len(args) == 2:
            count = len(_flat(args[0]))
        else:
            count = max(len(tensors) - 1, 1)
        if not tensors[:count]:
            raise ValueError("a step needs at least one input")
        batch = tensors[:count], tensors[count:]
        if self.seen is None or len(batch[1]) > len(self.seen[1]):
            self.seen = as_specs(batch)
        return _for(mode, batch)

    def example(self, mode: str) -> Batch:
        if not (self.declared or self.seen):
            self.split("train", tuple(as_list(self._batch_of_loader())))
        specs = self.declared or self.seen
        return _for(mode, hints.made_up_arguments(specs, next(hints.for_specs(specs))))

    def _batch_of_loader(self) -> Any:
        """An example batch. Iterating the loader would move its sampler, on this rank alone."""
        loader = self.loader
        if not isinstance(loader, paddle.io.DataLoader):
            raise ValueError("the graph needs a DataLoader, an input_spec, or a call first")
        is_stream = isinstance(loader.dataset, paddle.io.IterableDataset)
        sample = next(iter(loader.dataset)) if is_stream else loader.dataset[0]
        if loader.batch_sampler is None:
            return sample
        size = getattr(loader.batch_sampler, "batch_size", 1)
        return (loader.collate_fn or default_collate_fn)([sample] * size)


def _for(mode: str, batch: Batch) -> Batch:
    return batch[:1] if mode == "predict" else batch


def _flat(nest: Any) -> list[Any]:
    if isinstance(nest, dict):
        nest = list(nest.values())
    return [x for item in nest for x in _flat(item)] if isinstance(nest, list | tuple) else [nest]


def _tensor(leaf: Any) -> Tensor:
    if not isinstance(leaf, Tensor | np.ndarray):
        raise TypeError(f"a step takes tensors or arrays, not {type(leaf).__name__}")
    return leaf if isinstance(leaf, Tensor) else paddle.to_tensor(leaf)
