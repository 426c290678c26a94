"""Tells a wrong answer from one that is only rounded otherwise.

Eager runs the program again and again, with noise a little above rounding on each value that is
not exact. An element may be off by a few times what the noise did to it. So a comparison that
hangs on the last bit excuses only what follows from it, and exact programs must agree exactly.
It may also be off by a few times eager's own error, which a run in float64 shows.

Most noise is relative to the largest element of a tensor. On a line marked `terms` each element
of each operand is shaken relative to itself, so a result's room follows from its own terms alone:
an outlier excuses nothing beyond its reach, and a sum of zeros must be zero.
"""

import re

import numpy as np
import paddle

from fuzz.expressions import COARSE, ROUGH, ROUNDS, SUMS, TERMS
from fuzz.program import Subject

NOISE, MARGIN, RUNS = 4, 6, 96
"""The noise in ulp, how many of its effects an answer may be off by, and the most noisy runs."""
# No wider type shows eager's error in a long sum of float64, so that gets more noise.
_EPSILONS = {"float32": 2.0**-23, "float64": 2.0**-44, ROUGH: 2.0**-23, COARSE: 2.0**-19}
_TERMS_FACTOR = 16  # Winograd's form is so much coarser than a direct sum.


def _largest(array):
    return np.abs(array[np.isfinite(array)]).max(initial=0)


def _distance(have, want):
    """Between equal infinities, or two NaNs, there is none."""
    have, want = have.astype(float), want.astype(float)
    is_same = (have == want) | (np.isnan(have) & np.isnan(want))
    return np.where(is_same, 0, np.nan_to_num(np.abs(have - want), nan=np.inf, posinf=np.inf))


def _is_exact(array):
    """Whether the numbers are so short that a sum of them has hardly been rounded."""
    array = array[np.isfinite(array)]
    return not (np.ldexp(np.frexp(array)[0], 16) % 1).any() and not (array * 2.0**16 % 1).any()


class _Noise:
    def __init__(self, seed, has_outliers):
        self.has_outliers = has_outliers  # A sum of them may lose terms, and still look exact.
        self.random = np.random.default_rng(seed)
        self.snaps = seed % 24 == 0  # Noise parts what was equal. This joins what nearly is.
        self.epsilon = 0.0  # Of the coarsest value that was not exact.
        self.gradient = 0.0  # The largest that was seen.

    def __call__(self, tensor, mark):
        if not tensor.is_floating_point():
            return tensor
        if mark == TERMS:
            return self.operand(tensor, mark)
        tensor = self.shaken(tensor, mark)
        if not tensor.stop_gradient:
            tensor.register_hook(lambda gradient: self.backward(gradient, mark))
        return tensor

    def operand(self, tensor, mark):
        """With noise that is relative to each element, and so to each element of its gradient."""
        if not tensor.is_floating_point() or not (mark == TERMS or self.has_outliers):
            return tensor
        array = tensor.numpy()
        epsilon = _EPSILONS.get(mark, _EPSILONS[array.dtype.name])
        size = NOISE * epsilon * (_TERMS_FACTOR if mark == TERMS else 1)
        factors = np.asarray(self.random.normal(1, size, array.shape), array.dtype)
        return tensor * paddle.to_tensor(factors)

    def backward(self, gradient, mark):
        self.gradient = max(self.gradient, _largest(gradient.numpy()))
        return self.shaken(gradient, mark)

    def shake_weights(self, layer):
        for weight in layer.parameters():
            weight.set_value(self.shaken(weight.detach(), ROUNDS))

    def shaken(self, tensor, mark):
        array, always = tensor.numpy(), mark != SUMS or self.has_outliers
        if not always and _is_exact(array):
            return tensor
        epsilon = _EPSILONS.get(mark, _EPSILONS[array.dtype.name])
        self.epsilon = max(self.epsilon, epsilon)
        # Terms may have cancelled within the op, so its error is relative to its largest result.
        size = NOISE * epsilon * max(_largest(array), always)
        noise = self.random.normal(0, size, array.shape)
        if self.snaps:
            grid = 2 ** np.ceil(np.log2(4 * size))
            noise = np.nan_to_num(np.round(array / grid) * grid - array)
        return tensor + paddle.to_tensor(np.asarray(noise, array.dtype))


def _widened(tensor, _):
    """Integers and a Python float give float32, even in a program that never names it."""
    return tensor.astype("float64") if tensor.dtype == paddle.float32 else tensor


def _with_noise(line):
    if not (parts := re.fullmatch(r"(\s*\w+) = (.*)  # (\w+)", line)):
        return line
    target, value, mark = parts.groups()
    if "grad" not in value:  # A derivative is by the very tensor.
        value = re.sub(r"\b(xv|[xwv])\d+\b", rf"operand(\g<0>, {mark!r})", value)
    return f"{target} = noise({value}, {mark!r})"


class Judge:
    """Noisy runs are made only while some difference is not yet accounted for."""

    def __init__(self, program, expected):
        self.program, self.expected, self.runs = program, expected, 0
        self.allowed = [dict.fromkeys(seen, 0.0) for seen in expected]
        self.is_relative = set(re.findall(r"  # (\w+)", program.source())) == {TERMS}

    def fault(self, position, seen):
        """What is wrong with that which was seen at one of the calls, or None."""
        while (found := self._difference(position, seen)) and self.runs < RUNS:
            self._widen()
        return found

    def _difference(self, position, seen):
        expected, allowed = self.expected[position], self.allowed[position]
        if allowed is None:
            return None
        if seen.keys() != expected.keys():
            return f"there are {sorted(seen)}, in place of {sorted(expected)}"
        for name, want in expected.items():
            have = seen[name]
            if (have.dtype, have.shape) != (want.dtype, want.shape):
                return f"{name} is {have.dtype}{have.shape}, not {want.dtype}{want.shape}"
            is_wrong = _distance(have, want) > allowed[name]
            if is_wrong.any():
                at = tuple(np.argwhere(is_wrong)[0].tolist())
                share = f"{is_wrong.sum()} of {want.size} differ"
                return f"{name}{list(at)} is {have[at]}, not {want[at]}; {share}"
        return None

    def _widen(self):
        self.runs += 1
        program, noise = self.program, _Noise(self.runs, self.program.has_outliers)
        is_wide = self.runs == 2
        run, change = (program.widened(), _widened) if is_wide else (program, noise)
        operand = (lambda tensor, _: tensor) if is_wide else noise.operand
        subject = Subject(run, lines=[*map(_with_noise, run.lines)], noise=change, operand=operand)
        for position, call in enumerate(program.calls):
            expected, allowed = self.expected[position], self.allowed[position]
            try:
                seen = subject.observe(subject.layer, call)
            except Exception:
                if is_wide:  # A kernel may be missing in float64.
                    return
                seen = {}
            if program.mode == "step":
                noise.shake_weights(subject.layer)
            shapes = [{name: x.shape for name, x in run.items()} for run in (seen, expected)]
            if allowed is None or shapes[0] != shapes[1]:  # Even the sizes hang on rounding.
                self.allowed[position] = None
                continue
            for name, want in expected.items():
                room = _distance(seen[name], want)
                if want.dtype.kind == "f":
                    room = room + self._last_bits(name, want, noise)
                allowed[name] = np.fmax(allowed[name], MARGIN * room)

    def _last_bits(self, name, want, noise):
        """For what rounds after the last noise: a backward pass, an update or a write in place."""
        is_late = name.startswith("gradient") and not self.is_relative
        is_late |= self.program.mode == "step"
        epsilon = _EPSILONS[want.dtype.name] * (self.program.mode == "step" or not _is_exact(want))
        sizes = np.abs(np.nan_to_num(want, posinf=0, neginf=0))
        scale = NOISE * max(_largest(want), noise.gradient, 1) if is_late else sizes
        return max(epsilon, noise.epsilon * is_late) * scale
