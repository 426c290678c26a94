"""Ordinary Python is captured whole, and means what it means in eager."""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import io
import itertools
import math
import operator
import types
import typing
import warnings

import numpy as np
import paddle
import pytest
from harness.twins import agrees, ramp
from paddle import nn

import oarlock

TABLE = np.arange(6.0).reshape(2, 3)
THINNED = set(range(100))
THINNED -= {*range(100)} - {3, 40, 64, 97}
WHOLE = []


def whole(function):
    WHOLE.append(function)
    return function


@whole
def closures(x):
    def counter():
        count = 0

        def step(by=1, *, twice=False):
            nonlocal count
            count += by * (1 + twice)
            return x * count

        return step

    step = counter()
    return step() + step(2, twice=True), [f() for f in [lambda i=i: x + i for i in range(2)]]


@whole
def unpacking(x):
    first, *middle, (a, b) = 1, x, 3, x
    del first
    return x + 1, [*middle, *x.shape], {**{"a": a}, "b": b}, {*"aab"} == {"a", "b"}


@whole
def generator_protocol(x):
    def running():
        total = 0
        try:
            while True:
                try:
                    total = total + (yield total)
                except KeyError:
                    total = -total
        finally:
            log.append("closed")

    def outer():
        return (yield from running())

    log, stream = [], outer()
    next(stream)
    results = [stream.send(x), stream.throw(KeyError), stream.send(x * 3)]
    stream.close()
    return results, log, isinstance(stream, types.GeneratorType)


@whole
def exceptions_chain(x):
    try:
        try:
            {}["missing"]
        except KeyError as error:
            raise ValueError(x.shape[0]) from error
    except ValueError as error:
        return x * error.args[0], type(error.__cause__), str(error), error.__traceback__.tb_lineno


class Vector:
    def __init__(self, data):
        self.data = data

    def __add__(self, other):
        return Vector(self.data + other.data) if isinstance(other, Vector) else NotImplemented

    def __radd__(self, other):
        return Vector(other + self.data)

    def __imul__(self, other):
        self.data = self.data * other
        return self

    def __getitem__(self, index):
        return self.data[index]

    def __len__(self):
        return len(self.data)

    def __lt__(self, other):
        return len(self) < len(other)

    def __call__(self, scale):
        return self.data * scale

    def __format__(self, spec):
        return f"<{len(self)}{spec}>"


@whole
def operators_of_a_class(x):
    total = sum([Vector(x), Vector(x * 2)])
    total *= 2
    shortest = min(total, Vector(x[:1]))
    return total[0], shortest(2), bool(total), f"{total:!}", total != shortest


class Doubling:
    def __set_name__(self, owner, name):
        self.name = f"_{name}"

    def __get__(self, instance, owner):
        return getattr(instance, self.name) * 2

    def __set__(self, instance, value):
        setattr(instance, self.name, value + 1)


class Lookups:
    field = Doubling()

    def __getattribute__(self, name):
        return 7 if name == "seven" else super().__getattribute__(name)

    def __getattr__(self, name):
        if name.startswith("made_"):
            return len(name)
        raise AttributeError(name)

    @functools.cached_property
    def cached(self):
        return self.field + 1


@whole
def descriptors_and_probes(x):
    thing = Lookups()
    thing.field = x
    found = thing.field + thing.seven + thing.made_up
    return thing.cached + found, hasattr(thing, "other"), getattr(thing, "other", 3), vars(thing)


class Colour(enum.IntEnum):
    RED = 1
    BLUE = 2


class Mode(enum.Enum):
    FAST = "fast"


Pair = collections.namedtuple("Pair", "left right")


@whole
def enums_and_named_tuples(x):
    pair = Pair(x, right=Colour(2))._replace(left=x + 1)
    scales = {Colour.RED: 1.0, Colour.BLUE: 3.0, Mode("fast"): 5.0}
    return pair.left * scales[pair.right] * scales[Mode.FAST], pair._asdict(), list(Colour)


def scaled_by(factor):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs) * factor

        return wrapper

    return decorate


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@whole
def functools_and_operator(x):
    @scaled_by(3)
    def shifted(y, by):
        return y + by

    add_one = functools.partial(shifted, by=1)
    total = functools.reduce(operator.mul, map(add_one, [x, x]))
    pick = operator.itemgetter(1, 0), operator.attrgetter("shape", "T.ndim")
    return total * fibonacci(10), pick[0](x), pick[1](x), operator.methodcaller("sum", 0)(x)


@whole
def itertools_functions(x):
    rows = list(x)
    return [
        list(itertools.chain(rows, itertools.chain.from_iterable([rows]))),
        list(itertools.islice(itertools.cycle(rows), 1, 6, 2)),
        list(itertools.accumulate(rows, initial=1)),
        list(itertools.product(rows, "ab")),
        list(itertools.permutations(rows)),
        list(itertools.zip_longest(rows, range(3), fillvalue=-1)),
        list(itertools.starmap(operator.sub, itertools.pairwise(rows))),
        [(key, list(group)) for key, group in itertools.groupby("aabca")],
        list(zip(itertools.count(5), itertools.repeat(x, 2))),
        list(itertools.takewhile(lambda n: n < 2, itertools.tee(range(4))[1])),
    ]


@whole
def collections_types(x):
    ordered = collections.OrderedDict(a=x, b=x + 1)
    ordered.move_to_end("a")
    groups = collections.defaultdict(list)
    groups["rows"].extend(x)
    window = collections.deque([x, x * 2], maxlen=2)
    window.append(x * 3)
    counts = collections.Counter("abca")
    chained = collections.ChainMap({"a": 1}, {"b": x})
    return ordered, groups, list(window), counts["a"], chained["b"], ordered.popitem(last=False)


@whole
def builtin_containers(x):
    items = [x * 3, x, x * 2]
    items.insert(1, items.pop())
    items[::2] = reversed(items[::2])
    order = sorted({"b": 2, "a": 3}.items(), key=lambda pair: -pair[1])
    table = dict(zip("ab", items, strict=False), c=None) | {"d": 1}
    table.setdefault("e", []).append(table.pop("d"))
    return items, order, table, table.keys() & {"a"}, max(order), any(k in table for k in "xa")


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    scale: float = 2.0
    shifts: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(order=True)
class Ranked:
    rank: int
    settings: Settings = dataclasses.field(compare=False, default_factory=Settings)


@whole
def dataclass_helpers(x):
    best = max(Ranked(1), Ranked(2, Settings(3.0, [x])))
    names = [field.name for field in dataclasses.fields(best)]
    changed = dataclasses.replace(best.settings, scale=4.0)
    return x * changed.scale + changed.shifts[0], names, repr(Ranked(3)), best == Ranked(2)


@whole
def numpy_constants(x):
    mask = np.zeros(3, "float32")
    mask[1:] = np.sqrt(TABLE[1, 1:])
    return x * paddle.to_tensor(mask) + paddle.to_tensor(TABLE, "float32") * math.pi, mask


@whole
def context_managers(x):
    @contextlib.contextmanager
    def noting(name):
        log.append(name)
        yield len(log)
        log.append(f"left {name}")

    log = []
    with contextlib.ExitStack() as stack, paddle.no_grad(), contextlib.nullcontext(2) as two:
        depth = [stack.enter_context(noting(name)) for name in "ab"][-1]
    return x * depth * two, log


@whole
def imports_and_annotations(x):
    import paddle.nn.functional as F
    from paddle import tanh

    def inner(y: "paddle.Tensor", scale: float | None = None) -> list[int]:
        return typing.cast(typing.Any, y)

    return inner(F.relu(tanh(x))), isinstance(x.shape, collections.abc.Sequence), locals()["x"]


@whole
def text(x):
    name = "%s-%02d" % ("row", len(x))  # noqa: UP031
    return x + 1, "{}:{!r}".format(name, x.shape).upper().split("-"), f"{x.dtype} {1 / 3:.{3}f}"  # noqa: UP032


@whole
def tensor_metadata(x):
    y = x.T.astype("float64")
    facts = y.size, y.size(0), y.ndim, y.dim(), y.is_contiguous(), y.place.is_cpu_place()
    return y, [int(fact) for fact in facts], y.shape[::-1] + [1], isinstance(y, paddle.Tensor)


@whole
def writes_in_place(x):
    y = x.clone()
    column = y.T[1]
    column += 1
    column.scale_(2.0)
    y[0] = y[1] * 3
    y.unsqueeze_(0).reshape_([-1])
    return y, column


@whole
def helpers_of_paddle(x):
    product = paddle.einsum("ij,kj->ik", x, x.to("float32"))
    return product, paddle.assign(x), dataclasses.asdict(Settings(1.0, [x]))


@whole
def copies(x):
    original = Vector([x, {"scale": 2}])
    shallow, deep = copy.copy(original), copy.deepcopy(original)
    original.data[1]["scale"] = 3
    return deep.data[0] * deep.data[1]["scale"], shallow.data is original.data, deep


@whole
def extends_item_by_item(x):
    features = [x]
    features.extend(features[-1] * scale for scale in (2, 3))
    unique, sizes, queue, before_error = [], set(), collections.deque([1]), []
    unique += (k for k in (1, 2, 1) if k not in unique)
    sizes.update(len(sizes) for _ in range(3))
    queue.extend(queue[-1] + 1 for _ in range(2))
    with contextlib.suppress(ZeroDivisionError):
        before_error.extend(1 // k for k in (1, 0))
    return features, unique, sizes, queue, before_error


@whole
def arithmetic_comes_before_joining(x):
    items = same_items = [1]
    items += x.shape
    shape = same_shape = x.shape
    shape += [1]
    added = [1]
    added += np.array([1, 2])
    repeated = [x] * np.int64(2), [x] * paddle.to_tensor(2), [1, 2] * np.array(2)
    return x + 1, items, same_items, shape, same_shape, added, repeated


class Sevens(list):
    def __getitem__(self, index):
        return 7


@whole
def reversed_reads_the_storage(x):
    return x + 1, list(reversed(Sevens([1, 2]))), list(reversed(x)), list(reversed("ab"))


@whole
def sets_keep_their_order(x):
    grown = {8 * k for k in range(7)}
    return x + 1, list(THINNED), list(grown), list(THINNED | {9}), list(set(dict.fromkeys(grown)))


@whole
def aggregates_hand_back_their_defaults(x):
    items = []
    max([], default=items).append(1)
    sum([], items).append(2)
    return x + 1, items


@whole
def warns(x):
    warnings.warn(f"{len(x)} rows", DeprecationWarning, stacklevel=1)
    return x * 2


@pytest.mark.filterwarnings("ignore:2 rows")
@pytest.mark.parametrize("function", WHOLE, ids=lambda function: function.__name__)
def test_captured_as_one_graph(function):
    function(ramp(2, 3))  # A library may fill a cache at its first call, which guards would see.
    agrees(function, (ramp(2, 3),), (ramp(2, 3) * 2,), full_graph=True)


def test_a_warning_is_given_once_a_call_at_the_users_line():
    compiled = oarlock.to_static(warns, full_graph=True)
    for _ in range(2):
        with pytest.warns(DeprecationWarning, match="2 rows") as caught:
            compiled(ramp(2, 3))
        assert [(w.filename, w.lineno) for w in caught] == [
            (__file__, warns.__code__.co_firstlineno + 2)
        ]


def test_effects_on_arguments_keep_their_order_and_identities():
    def f(x, table, items, seen, thing):
        table["new"] = items
        table["old"] = table.pop("old") + 1
        items.append(x * 2)
        items.reverse()
        seen.add(len(items))
        thing.me = thing.total = x + thing.total
        del thing.me
        print("items", len(items), items[0], sep="|")
        return table["new"] is items

    thing = types.SimpleNamespace(total=1.0)
    call = ramp(2), {"old": 1, "other": 2}, [ramp(2)], {7}, thing
    agrees(f, call, call, full_graph=True)


def test_print_before_a_redirection_goes_to_the_old_stream():
    def f(x):
        captured = io.StringIO()
        print("outside")
        with contextlib.redirect_stdout(captured):
            print("inside")
        return x + 1, captured.getvalue()

    agrees(f, (ramp(2),), breaks=["unknown-function", "outside-state"])


def test_two_arguments_that_are_one_list_in_a_later_call():
    def f(x, source, target):
        target.append(1.0)
        return x * len(source)

    shared = [0.0]
    agrees(f, (ramp(2), [0.0], [0.0]), (ramp(2), shared, shared), graphs=2)


def test_an_exception_leaves_exactly_the_effects_before_it():
    def f(x, index, log):
        log.append("before")
        x.add_(paddle.ones_like(x))
        print("picking")
        picked = paddle.gather(x, index)
        log.append("after")
        return picked

    calls = [(ramp(3), paddle.to_tensor([i]), []) for i in (1, 7, 2)]
    agrees(f, *calls, fallbacks=["graph-failed"])


def test_an_index_that_would_kill_eager_raises_into_the_handler():
    def f(x, index, log):
        log.append("before")
        try:
            return x[index]
        except IndexError:
            return x * 0

    compiled, x, log = oarlock.to_static(f), ramp(3) + 5, []
    assert compiled(x, paddle.to_tensor([1]), log).shape == [1]
    assert compiled(x, paddle.to_tensor([10**9]), log).tolist() == [0, 0, 0]
    assert log == ["before", "before"]


def test_results_that_are_views_stay_views():
    def f(x):
        y = x * 2
        return x.reshape([-1]), y, y.T

    x = ramp(2, 3)
    flat, y, transposed = oarlock.to_static(f, full_graph=True)(x)
    flat[1], transposed[0, 1] = 9.0, 7.0
    assert (float(x[0, 1]), float(y[1, 0])) == (9.0, 7.0)


def test_a_closure_that_outlives_the_call_keeps_its_cells():
    def f(x):
        total = x * 2

        def add(y):
            nonlocal total
            total = total + y
            return total

        return add

    compiled = oarlock.to_static(f, full_graph=True)
    first, second = compiled(ramp(2)), compiled(ramp(2) * 0)
    first(1.0)
    np.testing.assert_allclose(first(1.0).numpy(), ramp(2).numpy() * 2 + 2)
    assert second(1.0).tolist() == [1, 1]


def test_text_of_the_user_stays_text_in_the_guards():
    key = "'] or print('ran') or ['\n"

    def f(x, table, thing):
        return x * table[key] * getattr(thing, key)

    agrees(f, (ramp(2), {key: 2.0}, types.SimpleNamespace(**{key: 3.0})), full_graph=True)


@pytest.mark.parametrize("make", [nn.LSTM, nn.GRU, nn.SimpleRNN])
def test_recurrent_layers_are_one_graph(make):
    layer = make(3, 4)
    layer.eval()
    agrees(lambda x: layer(x)[0], (ramp(2, 5, 3),), full_graph=True)


def test_containers_of_layers_hold_user_layers():
    class Shift(nn.Layer):
        def forward(self, x, by=1.0):
            return x + by

    table = nn.LayerDict({"a": Shift(), "b": nn.Sequential(Shift(), nn.Linear(3, 3))})
    listed = nn.LayerList([Shift(), Shift()])
    listed[0].register_forward_pre_hook(lambda _, a, k: (a, {"by": 5.0}), with_kwargs=True)

    def f(x):
        for name in table:
            x = table[name](x)
        norm = sum(p.sum() for p in table.parameters())
        return listed[-2](x) + norm * len(listed)

    agrees(f, (ramp(2, 3),), full_graph=True)
