"""Writes a random program. Each statement is tried in eager, at the sizes of every call."""

import math
import random
import re
import types
from typing import NamedTuple

import numpy as np
import paddle

from fuzz.data import ZEROS, tensor_for
from fuzz.expressions import MAKERS, dense_3x3, fallible, masking, view, weighting
from fuzz.program import CALLS, EXPORTS, Given, Program, scope

MOST_ELEMENTS, LARGEST = 40_000, 1e4
_LARGEST_WITH = {"": LARGEST, "outlier": 2**30, "fill": 1e34}
_FOR_IMAGES = {dense_3x3: 5, weighting: 2, masking: 3}
_SMALL = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 16, 17)
_LARGE = (13, 15, 24, 31, 32, 33, 47, 64, 65, 97, 130)
_SHARES = {
    ("infer", "native"): 28,
    ("infer", "frozen"): 10,
    ("infer", "loaded"): 12,
    ("infer", "onnx"): 12,
    ("infer", "paddle"): 6,
    ("backward", "native"): 22,
    ("backward", "paddle"): 6,
    ("step", "native"): 4,
}
_NESTED = ["if", "if", "for", "while", "def"]
# Eager's lack a term, so other ops take their places.
_FAULTY_SECOND_DERIVATIVES = {".multiply_(": ".subtract_(", "maximum(": "add(", "minimum(": "add("}
_OPTIMIZERS = [
    "SGD(0.125",
    "Momentum(0.125, 0.5",
    "Momentum(0.125, 0.5, use_nesterov=True",
    "Adam(0.125, epsilon=0.5",
    "Adam(0.125, epsilon=0.5, use_multi_tensor=True",
    "AdamW(0.125, epsilon=0.5",
]


class Variable(NamedTuple):
    name: str
    dtype: str
    dims: tuple  # Each has a size for every call.

    @property
    def rank(self):
        return len(self.dims)

    @property
    def is_made(self):
        return self.name.startswith("v")

    def as_given(self, below=0):
        shapes = tuple(tuple(dim[call] for dim in self.dims) for call in range(CALLS))
        return Given(self.dtype, shapes, below)

    def __str__(self):
        return self.name


class Writer:
    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        ((self.mode, self.engine),) = self.random.choices([*_SHARES], [*_SHARES.values()])
        self.is_exported, is_ours = self.engine in EXPORTS, self.engine != "onnx"
        self.real = "float64" if is_ours and self.chance(0.3) else "float32"
        self.freedom = self.pick(0, 0, 0.3, 0.6)
        self.may_draw = not self.is_exported  # A file has no unused draws, and ONNX its own.
        # A program of images has only ops whose errors are relative to their own terms.
        self.is_of_images = self.mode != "step" and self.chance(0.08)
        wild_share = 0.25 if self.is_of_images else 0.08 * (self.mode == "infer")
        self.is_wild = is_ours and self.chance(wild_share)
        self.zeros_share = self.pick(0, 0.2, 0.6)
        if self.is_of_images:
            self.outliers = "fill" * (self.is_wild or self.flag())
        else:
            self.outliers = "outlier" * (self.mode != "step" and self.chance(0.12))
        # Paddle's own gradient kernels die of some empty tensors.
        is_replayed = (self.mode, self.engine) == ("backward", "paddle")
        self.has_empty_tensors = not is_replayed and self.chance(0.35 if self.is_exported else 0.15)
        self.freedom = max(self.freedom, 0.3 * self.has_empty_tensors)
        # A few makers are favoured, so that they meet each other.
        self.weights = [weight * self.pick(0.3, 1, 1, 6) for _, weight, *_ in MAKERS]
        if self.is_of_images:
            self.weights = [_FOR_IMAGES.get(make, 0) for make, *_ in MAKERS]
        self.given, self.lines, self.variables, self.made = {}, [], [], []
        self.independent = set()  # The free sizes that follow from no other.
        self.scopes = [scope() for _ in range(CALLS)]

    def pick(self, *options):
        return self.random.choice(options)

    def between(self, low, high):
        return self.random.randint(low, high)

    def chance(self, share):
        return self.random.random() < share

    def flag(self):
        return self.chance(0.5)

    def number(self):
        return self.pick(2, -1, 3, 0.5, 0, 1, -0.25)

    def axis(self, x):
        return self.random.randrange(x.rank)

    def layout(self, rank):
        places = {3: "L", 4: "HW"}.get(rank, "DHW")
        return self.pick(f"NC{places}", f"NC{places}", f"N{places}C")

    def window(self, x):
        """Its size, stride and padding."""
        size = max(min(self.between(2, 3), *map(min, x.dims[2:])), 1)
        return f"{size}, {self.between(1, 2)}, {self.between(0, size // 2)}"

    def subscript(self, x):
        forms = [":", ":", "1:", ":-1", "::2", "1::3", "::-1", "-2:", "0", "-1"]
        parts = [self.pick(*forms) for _ in range(self.between(1, x.rank))]
        return self.pick("", "..., ") + ", ".join(parts)

    def fixed(self, size):
        return (size,) * CALLS

    def dim(self, large=False):
        sizes = _LARGE + _SMALL[3:] if large or self.chance(0.1) else _SMALL
        if not self.chance(self.freedom):
            return self.fixed(self.pick(*sizes))
        empty = self.pick(0, 1, 2, 2) if self.has_empty_tensors and self.chance(0.4) else None
        dim = tuple(0 if call == empty else self.pick(*sizes) for call in range(CALLS))
        self.independent.add(dim)
        return dim

    def is_tame(self, tensor):
        fewest = 0 if self.has_empty_tensors else 1
        if not (fewest <= math.prod(tensor.shape) <= MOST_ELEMENTS and tensor.ndim <= 5):
            return False
        sizes = np.abs(tensor.numpy().astype(float))
        largest = _LARGEST_WITH[self.outliers] if tensor.is_floating_point() else LARGEST
        return ((sizes <= largest) | (self.is_wild & ~np.isfinite(sizes))).all()

    def can_be_given(self, given):
        """Saving makes up the free sizes, so it fails where one has to follow from another."""
        free = {dim for dim in zip(*given.shapes, strict=True) if len(set(dim)) > 1}
        is_small = max(map(math.prod, given.shapes)) <= MOST_ELEMENTS
        is_possible = given.below >= 0  # Nothing is an index into an empty axis.
        return is_small and is_possible and (not self.is_exported or free <= self.independent)

    def pattern(self, is_float_argument):
        if is_float_argument and self.outliers and (self.is_wild or self.flag()):
            return self.outliers
        return self.pick(*ZEROS, "hole") if self.chance(self.zeros_share) else ""

    def new(self, dims, dtype, below=0, weight_share=0.7, pattern=""):
        dims = tuple(dims)
        is_fixed = all(len(set(dim)) == 1 for dim in dims)
        is_weight = (
            is_fixed
            and all(map(min, dims))
            and dtype.startswith("float")
            and self.chance(weight_share)
        )
        name = f"{'w' if is_weight else 'x'}{len(self.given)}"
        variable = Variable(name, dtype, dims)
        is_argument = not is_weight and dtype.startswith("float")
        self.given[name] = variable.as_given(below)._replace(
            is_wild=is_argument and self.is_wild and not pattern,
            is_turned=is_argument and len(dims) > 1 and self.chance(0.04),
            pattern=pattern or self.pattern(is_argument),
        )
        return variable

    def operand(self, dims, dtype):
        known = [x for x in self.variables if (x.dtype, x.dims) == (dtype, tuple(dims))]
        return self.pick(*known) if known and self.chance(0.6) else self.new(dims, dtype)

    def like(self, x, dtype=None):
        """Something that broadcasts to `x`."""
        dims = x.dims
        if self.flag():
            dims = [self.pick(n, n, self.fixed(1)) for n in dims[self.between(0, x.rank) :]]
        return self.operand(dims, dtype or x.dtype)

    def mask(self, x):
        """Flags that broadcast to `x`, as do those for padding or for the holes of an image."""
        shared = self.pick(1, 1, self.between(0, x.rank))
        dims = [self.fixed(1) if axis == shared else n for axis, n in enumerate(x.dims)]
        return self.new(dims, "bool", pattern=self.pick("hole", *ZEROS))

    def indices(self, dims, limit, pattern=""):
        return self.new(dims, "int64", min(limit) or -1, pattern=pattern)

    def attempt(self, lines, name=None):
        """Runs the lines, and gives the variable that they define, if eager agrees to them."""
        text = "\n".join(lines)
        wanted = [
            source for source in set(re.findall(r"\b[xw]\d+", text)) if source not in self.scopes[0]
        ]
        if not all(self.can_be_given(self.given[source]) for source in wanted):
            return None
        for call, names in enumerate(self.scopes):
            names["self"] = types.SimpleNamespace(count=0)
            for source in wanted:
                is_taped = self.mode == "backward" or (self.mode == "step" and source[0] == "w")
                names[source] = tensor_for(source, self.given[source], call, self.seed, is_taped)
        try:
            code = compile(text, "<generated>", "exec")
            for names in self.scopes:
                exec(code, names)
                if not self.is_tame(names[name]):
                    return None
            return self.as_it_is(name)
        except Exception:
            return None

    def as_it_is(self, name):
        dims = tuple(zip(*(names[name].shape for names in self.scopes), strict=True))
        return Variable(name, str(self.scopes[0][name].dtype).removeprefix("paddle."), dims)

    def assignment(self, name, x):
        is_float = x.dtype.startswith("float")
        weights = [
            weight * (x.rank >= rank and (is_float or not needs_float))
            for weight, (*_, needs_float, rank) in zip(self.weights, MAKERS, strict=True)
        ]
        ((make, _, mark, *_),) = self.random.choices(MAKERS, weights)
        return f"{name} = {make(self, x)}" + f"  # {mark}" * bool(mark)

    def update(self, x):
        """A line that gives the variable a new value of the same type."""
        for _ in range(8):
            line = self.assignment("trial", x)
            if self.attempt([line], "trial") == x._replace(name="trial"):
                return line.replace("trial", x.name)
        return f"{x} = {x}.flip(-1)" if x.rank else f"{x} = -{x}"

    def write(self, x):
        """A line that changes a tensor in place."""
        part = f"{x}[{self.subscript(x)}]" if x.rank else f"{x}[...]"
        found = self.attempt([f"trial = {part}"], "trial")
        if found is None or not all(map(min, found.dims)):  # Eager is erratic about an empty part.
            return f"{x}.zero_()"
        # Eager's answer is an accident where the source overlaps the target.
        source = f"{self.like(found)}.clone()"
        return self.pick(
            f"{part} = {source}",
            f"{part} = {self.between(-2, 2)}",
            f"{part} += {source}",
            f"{x}.{self.pick('add_', 'subtract_', 'multiply_')}({self.like(x)}.clone())",
            f"{x}.{self.pick('scale_(0.5, 1)', 'clip_(-1, 1)', 'zero_()', 'abs_()')}",
            f"{x}[{self.new(x.dims, 'bool')}] = 1",
        )

    def test(self, x):
        if self.chance(0.1):
            return f"{self.test(x)} {self.pick('and', 'or', 'and not')} {self.test(x)}"
        other = self.pick(*self.variables)
        if x.rank and self.chance(0.3 if self.has_empty_tensors else 0.1):
            test = self.pick("> 4", "% 2 == 0", "== 1", "> 0", "== 0", "> 16")
            return f"{x}.shape[{self.axis(x)}] {test}"
        return self.pick(
            f"{x}.astype('float32').sum() > {self.between(-2, 2) + 0.13}",  # No sum ties.
            f"{other}.flatten()[0] <= {other}.flatten()[-1]",
            str(self.new((), "bool")),
            str(self.new((), "bool")),
        )

    def resize(self, x):
        axis = self.axis(x)
        part = f"{x}[{':, ' * axis}{self.pick(':1', '::2', '-2:')}]"
        return f"{x} = " + self.pick(part, f"paddle.concat([{x}, {part}], {axis})")

    def block(self, changed, depth):
        """Lines that change some of the variables, and mostly keep their types."""
        inner = lambda: [f"    {line}" for line in self.block(changed, depth - 1)]  # noqa: E731
        listed, lines = ", ".join(map(str, changed)), []
        for _ in range(self.between(1, 2)):
            x = self.pick(*changed)
            kind = self.pick("update", "update", "write", *_NESTED * (depth > 0))
            trips, count = self.new((), "int64", 4), f"n{len(self.given)}"
            if kind == "update" and x.rank and self.chance(0.1):
                lines += [self.resize(x)]
            elif kind == "update":
                lines += [self.update(x)]
            elif kind == "write":
                lines += [f"{x} = {x}.clone()", self.write(x)]
            elif kind == "if":
                lines += [f"if {self.test(x)}:", *inner(), *(["else:", *inner()] * self.flag())]
            elif kind == "for":
                lines += [f"for _ in range({self.pick(trips, trips, 2)}):"]
                lines += [f"    if {self.test(x)}:", "        continue"] * self.chance(0.1)
                lines += inner()
                lines += [f"    if {self.test(x)}:", "        break"] * self.chance(0.3)
            elif kind == "def":
                lines += [f"def inner({listed}):", f"    if {self.test(x)}:"]
                lines += [f"        return {listed}", *inner(), f"    return {listed}"]
                lines += [f"{listed} = inner({listed})"]
            else:
                lines += [f"{count} = 0", f"while {count} < 3 and {self.test(x)}:", *inner()]
                lines += [f"    {count} += 1"]
        return lines

    def leaf(self, variable, x):
        """Lines that make a new leaf of `x`."""
        lines = [f"{variable} = {x}.detach().clone()", f"{variable}.stop_gradient = False"]
        if self.chance(0.2) and self.attempt(lines[:1], variable.name):
            return [*lines, "with paddle.no_grad():", f"    {self.write(variable)}"]
        return [self.pick(lines[0], f"{variable} = {x}.detach()"), lines[1]]

    def slope(self, variable, x):
        """Lines that take a derivative during inference, as a model of forces does."""
        start = self.leaf(variable, x)
        if self.is_wild or not self.attempt(start, variable.name):
            return [self.assignment(variable.name, x)]
        ways = [[f"{variable} = paddle.grad(total([energy]), {variable})[0]  # rough"]]
        ways += [["total([energy]).backward()", f"{variable} = {variable}.grad  # rough"]]
        way = ways[0] if self.is_exported else self.pick(*ways)
        energy = self.assignment("energy", variable)
        # A gradient shows ONNX's order among equals, and eager's float32 scale in a wide pool.
        shows_order = self.engine == "onnx" and re.search("sort|topk|kth", energy)
        if shows_order or (x.dtype == "float64" and "avg_pool" in energy):
            return [self.assignment(variable.name, x)]
        lines = [*start, energy, *way]
        return ["with paddle.enable_grad():", *(f"    {line}" for line in lines)]

    def handled(self, name, x):
        """Lines that catch the error of an op, whose result may be unused."""
        op = fallible(self, x)
        used = [f"{name} = {name} + ({op}).sum().astype({x}.dtype)  # rounds"]
        body = self.pick(used, [op], [f"_ = {op}", f"{name} = {name} * 2"])
        # What comes before the error must happen once.
        before = [f"{name}.add_({x})", f"{name} = F.dropout({name})", "self.count += 1"]
        if not self.is_exported and self.flag():
            body = [self.pick(*before), *body]
        lines = [f"{name} = {x}.clone()", "try:", *(f"    {line}" for line in body)]
        return [*lines, "except Exception:", f"    {name} = {name} - 3"]

    def chosen_view(self, name, x):
        """Lines that write through a view that a branch has picked."""
        first = f"{x}[{self.subscript(x)}]"
        second = self.pick(f"{first}[::-1]", f"{first}.clone()", f"{x}[{self.subscript(x)}]")
        line = f"{name} = {first} if {self.test(x)} else {second}"
        return [line, f"{name}.{self.pick('scale_(2, 1)', 'zero_()')}"][: self.pick(1, 2, 2)]

    def statement(self, name, x):
        """Lines, and the name of what they define or change."""
        variable, share = x._replace(name=name), self.random.random()
        may_write = self.mode == "infer" and self.engine != "onnx"  # Its inputs are copies.
        if self.is_of_images:
            return [self.assignment(name, x)], name
        if x.rank and self.chance(0.04):
            return self.handled(name, x), name
        if x.rank and may_write and self.chance(0.03):
            return self.chosen_view(name, x), name
        if share < 0.08 and self.attempt([start := f"{name} = {x}.clone()"], name):
            others = [y for y in self.variables[-2:] if y.is_made and self.chance(0.3)]
            return [start, *self.block([variable, *others], self.pick(1, 1, 2))], name
        if share < 0.11 and self.attempt([start := f"{name} = {x}"], name):
            loop = f"for _ in range({self.new((), 'int64', 4)}):"
            body = [f"    {self.update(variable)}", f"    rows.append({name})"]
            join = f"{name} = paddle.{self.pick('stack', 'concat')}(rows)"
            return [start, f"rows = [{name}]", loop, *body, join], name
        if share < 0.27 and may_write:
            x = self.pick(x, *self.variables[:2])
            line = self.write(x)
            return [line] if self.chance(0.8) else [f"if {self.test(x)}:", f"    {line}"], x.name
        if share < 0.29 and may_write and x.is_made:
            # A copy of an argument goes through a block, and must not see a later write.
            source = self.variables[0]
            lines = [f"{name} = {source}.clone()", f"if {self.test(x)}:", f"    {name} = -{name}"]
            return [*lines, self.write(source)], name
        if share > 0.99 and self.mode != "infer":
            return ["with paddle.no_grad():", f"    {self.assignment(name, x)}"], name
        if share > 0.94 and self.mode == "backward" and x.dtype.startswith("float"):
            return self.leaf(variable, x), name
        if share > 0.97 and self.mode == "infer" and x.dtype.startswith("float"):
            return self.slope(variable, x), name
        if share < 0.15 and self.attempt([start := f"{name} = {x}.clone()"], name):
            return [start, self.write(variable)], name
        return [self.assignment(name, x)], name

    def effect(self, x):
        lines = self.pick([f"self.log.append({x})"], ["self.count += 1"])
        if self.mode != "step" and self.flag():
            lines = [f"{x}.numpy()"]  # A break.
        return self.pick(lines, [f"if {self.test(x)}:", f"    {lines[0]}"])

    def image_dims(self):
        batch = tuple(min(size, 2) for size in self.dim())
        sides = [tuple(size % 12 + 7 for size in self.dim()) for _ in range(2)]
        self.independent |= {batch, *sides}
        return [batch, self.fixed(self.pick(8, 12, 16, 32)), *sides]

    def first(self):
        rank = self.pick(1, 2, 2, 3, 3, 4, 4, 4)
        dims = [self.dim(large=rank <= 2 or (rank == 3 and axis == 1)) for axis in range(rank)]
        if rank >= 3:
            dims[0] = tuple(min(size, 3) for size in dims[0])
            self.independent.add(dims[0])
        if rank == 4 and self.flag():
            dims[1] = self.fixed(self.pick(4, 8, 16, 18, 24, 32))
        dtype = self.pick(*[self.real] * 9, "int64", "int32") if self.mode == "infer" else self.real
        if self.is_of_images:
            dims, dtype = self.image_dims(), self.real
        self.variables.append(self.new(dims, dtype, weight_share=0))
        if self.mode == "infer" and not self.is_exported and self.chance(0.3):
            self.add_alias()
        if self.mode == "step":
            weight = self.new([self.fixed(1)], dtype, weight_share=1)
            self.add([f"v0 = x0 * {weight}"], "v0")

    def add_alias(self):
        """A second argument, which is a view of the first."""
        text = self.pick("x0", *[view(self, self.variables[0])] * 4)
        if found := self.attempt([f"alias = {text}"], "alias"):
            for names in self.scopes:
                names["x1"] = names["alias"]
            self.given["x1"] = found.as_given()._replace(view=text)
            self.variables.append(found._replace(name="x1"))

    def add(self, lines, name):
        before = [dict(names) for names in self.scopes]
        if (found := self.attempt(lines, name)) is None:
            for names, old in zip(self.scopes, before, strict=True):
                names.update(old)
            return
        self.lines += lines
        self.variables = [self.as_it_is(x.name) if x.is_made else x for x in self.variables]
        if found not in self.variables:
            self.variables.append(found)
            self.made.append(found)

    def program(self):
        self.first()
        wanted = self.between(1, 3) if self.is_of_images else self.between(2, 9)
        for _ in range(6 * wanted):
            x = self.variables[-1] if self.chance(0.65) else self.pick(*self.variables)
            self.add(*self.statement(f"v{len(self.made)}", x))
            if not self.is_exported and self.chance(0.04):
                self.lines += self.effect(x)
            if len(self.made) >= wanted:
                break
        text = " ".join(line.partition("=")[2] for line in self.lines)
        if "create_graph=True" in text:
            for faulty, sound in _FAULTY_SECOND_DERIVATIVES.items():
                self.lines = [line.replace(faulty, sound) for line in self.lines]
        unused = [x for x in self.variables if not re.search(rf"\b{x}\b", text)]
        outputs = {*unused, self.variables[-1], self.pick(*self.variables[-3:])}
        outputs |= {x for x in self.made if f"{x}.stop_gradient = False" in self.lines}
        clip = self.pick(None, "paddle.nn.ClipGradByGlobalNorm(1)", "paddle.nn.ClipGradByValue(1)")
        optimizer = f"paddle.optimizer.{self.pick(*_OPTIMIZERS)}, parameters=weights"
        optimizer += f", weight_decay={self.pick(0.0, 0.25)}, grad_clip={clip})"
        given = self.given | {x.name: x.as_given() for x in self.made}
        outputs = tuple(sorted(x.name for x in outputs))
        leaves_out = self.mode == "backward" and len(outputs) > 1 and self.chance(0.3)
        return Program(
            self.seed,
            self.engine,
            self.mode,
            given,
            tuple(self.lines),
            outputs,
            optimizer * (self.mode == "step"),
            has_small_limits=self.chance(0.75),
            cpu=self.pick("", "", "", "avx2", "sse2"),
            is_optimised=self.chance(0.05),
            left_out=self.pick(*outputs) * leaves_out,
        )


def program_of(seed):
    paddle.seed(seed)
    with paddle.enable_grad():
        return Writer(seed).program()
