"""Changes to the structure of a JSON program. Each edits it in place, and says what it did."""

import copy
import itertools
import math

from oarlock.graph import DType

SIZES = (0, 1, -1, 2, -2, 3, 5, -7, 9, 64, 1000, 2**16, 2**31 - 1, -(2**31), 2**32, 2**62, -(2**63))
_FLOATS = (0.0, -1.0, 0.5, 1e-30, 3.0, 1e9, -1e9, 1e300, math.inf, math.nan)
_TEXTS = (
    *("", "x", "forward", "training", "_saved", "__class__", "a.b", "../model", "\0", "\ud800"),
    *("é" * 5000, "NHWC", "NCDHW", "SAME", "VALID", "max", "avg", "nearest", "LSTM", "GRU"),
)
_ANYTHING = (None, True, [], {}, [[]], [None], {"#": "p"}, 10**400, *SIZES, *_FLOATS, *_TEXTS[:11])
_ELEMENT_TYPES = ("bool", "ui8", "i32", "i64", "f16", "bf16", "f32", "f64", "c64", "index")
_DEPTHS = (3, 17, 63, 65, 150)


def _places(tree):
    """The container and key of each value within."""
    keys = range(len(tree)) if isinstance(tree, list) else tree if isinstance(tree, dict) else ()
    for key in keys:
        yield tree, key
        yield from _places(tree[key])


def _blocks(owner):
    for block in (block for region in owner.get("regions", ()) for block in region["blocks"]):
        yield block
        for op in block["ops"]:
            yield from _blocks(op)


def _ops(document):
    return [op for block in _blocks(document["program"]) for op in block["ops"]]


def _some_op(document, random, having):
    """Every kind of op is as likely as another, however many there are of it."""
    ops = [op for op in _ops(document) if op.get(having) and op["#"] != "p"]
    kind = random.choice(sorted({op["#"] for op in ops}))
    return random.choice([op for op in ops if op["#"] == kind])


def _alike(value, random):
    """Another value of the same type, which is what gets furthest."""
    if isinstance(value, dict):
        return value | {"D": _alike(value["D"], random)}
    if isinstance(value, list):
        if not value:
            return random.choice([[0], [{"#": "0.a_i32", "D": random.choice(SIZES)}]])
        at = random.randrange(len(value))
        changed = [*value[:at], _alike(value[at], random), *value[at + 1 :]]
        everywhere = [changed[at]] * len(value)
        return random.choice([*[changed] * 4, everywhere, [], value[1:], value * 2, value[::-1]])
    if isinstance(value, str):
        return random.choice(list(DType) if value in list(DType) else _TEXTS)
    if isinstance(value, bool):
        return not value
    return random.choice([value + 1, value - 1, *(SIZES if isinstance(value, int) else _FLOATS)])


def _change_within(tree, random):
    places = list(_places(tree))
    (holder, key), (other, other_key) = random.choice(places), random.choice(places)
    match random.choice(["replace", "replace", "vary", "remove", "graft", "nest", "repeat"]):
        case "replace":
            holder[key] = copy.deepcopy(random.choice(_ANYTHING))
        case "vary":
            holder[key] = _alike(holder[key], random)
        case "remove":
            del holder[key]
            return f"{key!r} removed"
        case "graft":
            holder[key] = copy.deepcopy(other[other_key])
        case "nest":
            tag = random.choice([None, "0.t_vec", "0.a_array"])
            for _ in range(random.choice(_DEPTHS)):
                holder[key] = {"#": tag, "D": [holder[key]]} if tag else [holder[key]]
        case "repeat":
            holder[key] = [holder[key]] * random.choice([2, 100])
    return f"{key!r} = {holder[key]!r:.60}"


def any_value(document, random):
    return _change_within(document, random)


def header(document, random):
    name = random.choice([key for key in ("oarlock", "oarlock", "base_code") if key in document])
    if name == "oarlock" and random.random() < 0.3:
        text, record = random.choice(_TEXTS), document[name]
        record["properties"][text] = copy.deepcopy(random.choice(_ANYTHING))
        record["methods"] += [text] * random.randrange(2)
        return f"a property or method {text!r:.60}"
    return f"{name}: {_change_within(document[name], random)}"


def within_an_op(document, random):
    op = random.choice(_ops(document))
    return f"{op['#']}: {_change_within(op, random)}"


def attribute(document, random):
    op = _some_op(document, random, "A")
    named = random.choice(op["A"])
    if random.random() < 0.15:
        named["AT"] = copy.deepcopy(random.choice(_some_op(document, random, "A")["A"])["AT"])
    else:
        named["AT"] = _alike(named["AT"], random)
    return f"{op['#']}: {named['N']} = {named['AT']['D']!r:.150}"


def constant_operand(document, random):
    """Shapes, axes and windows are operands, which ops of their own give."""
    op = _some_op(document, random, "I")
    read = [operand["%"] for operand in op["I"]]
    constants = [
        constant for constant in _ops(document) if constant["#"] in ("1.full", "1.full_int_array")
    ]
    giver = random.choice([constant for constant in constants if constant["O"][0]["%"] in read])
    named = next(attribute for attribute in giver["A"] if attribute["N"] == "value")
    named["AT"] = _alike(named["AT"], random)
    return f"{op['#']}: operand {read.index(giver['O'][0]['%'])} = {named['AT']['D']!r:.150}"


def operand(document, random):
    """Any id: none, one that is unknown, a later one, or the op's own result."""
    op = _some_op(document, random, "I")
    at, ids = random.randrange(len(op["I"])), [output["%"] for output in op["O"]]
    latest = max(1, ids[0] if ids else op["I"][0]["%"])
    earlier = random.randint(1, latest)
    op["I"][at]["%"] = random.choice([*[earlier] * 8, 0, 0, -1, latest + 1, 10**6, *ids[:1]])
    return f"{op['#']}: operand {at} is value {op['I'][at]['%']}"


def result_type(document, random):
    op = random.choice([op for op in _ops(document) if op["O"]])
    described = (op["O"] if op["#"] == "p" else random.choice(op["O"]))["TT"]["D"]
    if random.random() < 0.4:
        described[0] = {"#": f"0.t_{random.choice(_ELEMENT_TYPES)}"}
    else:
        described[1] = _alike(described[1], random)
    return f"{op['#']}: gives {described[:2]!r:.100}"


def op_name(document, random):
    op, other = (_some_op(document, random, "O") for _ in range(2))
    old = op["#"]
    op["#"] = random.choice([other["#"], other["#"], old + "_", old.rstrip("_"), "2" + old[1:]])
    if random.random() < 0.5:
        op["A"] = copy.deepcopy(other["A"])
    return f"{old}: becomes {op['#']}"


def order(document, random):
    """An op is lost, or moves, perhaps to another block."""
    source, target = (random.choice(list(_blocks(document["program"])))["ops"] for _ in range(2))
    op = source.pop(random.randrange(len(source)))
    count = random.choice([0, 1, 1, 2])
    for _ in range(count):
        target.insert(random.randint(0, len(target)), copy.deepcopy(op))
    return f"{op['#']}: stands in {count} other places"


def nesting(document, random):
    ops, depth = next(_blocks(document["program"]))["ops"], random.choice(_DEPTHS)
    kind, flag, inner = random.choice(["1.if", "1.while", "1.pylayer"]), {"%": 1}, []
    for _ in range(depth):
        body = [*inner, {"#": "2.yield", "A": [], "I": [flag] * (kind == "1.while"), "O": []}]
        arms = [body, []] if kind == "1.if" else [body]
        regions = [{"blocks": [{"args": [], "ops": arm}]} for arm in arms]
        inner = [{"#": kind, "A": [], "I": [flag], "O": [], "regions": regions}]
    ops += inner
    return f"{kind}: {depth} deep"


def doubling(document, random):
    """Each op reads the one before twice, so that a reader which follows them all is stuck."""
    op, ops = _some_op(document, random, "I"), next(_blocks(document["program"]))["ops"]
    at, length = random.randrange(len(op["I"])), random.choice([2, 40, 400])
    ids, chain, last, joins = itertools.count(10**6), [], op["I"][at], random.random() < 0.7

    def added(name, operands, described):
        result = {"%": next(ids)}
        chain.append({"#": name, "A": [], "I": operands, "O": [result | {"TT": described}]})
        return result

    for _ in range(length):
        last = added("0.combine", [last, last], {"#": "0.t_vec", "D": []})
        if joins:
            last = added("1.concat", [last], {"#": "0.t_dtensor", "D": [{"#": "0.t_i64"}, [2]]})
    position = ops.index(op)
    ops[position:position], op["I"][at] = chain, last
    return f"{op['#']}: operand {at} is doubled {length} times"


def weight_name(document, random):
    op = random.choice([op for op in _ops(document) if op["#"] == "p"])
    op["A"][3] += random.choice(_TEXTS)
    return f"a weight is named {op['A'][3]!r:.60}"


CHANGES = {
    any_value: 10,
    header: 6,
    within_an_op: 10,
    attribute: 30,
    constant_operand: 12,
    operand: 14,
    result_type: 6,
    op_name: 6,
    order: 4,
    nesting: 1,
    weight_name: 1,
    doubling: 1,
}
"""With how often each is chosen. One that does not suit a document raises, and is tried again."""
