"""Atomic instructions on the word at an address."""

from oarlock.llvm.builder import WORD, Flag, Function, Int


def read(place: Int) -> Int:
    text = f"load atomic i64, ptr {place.pointer()} acquire, align {WORD}"
    return place.renamed(place.function.value(text))


def write(place: Int, word: int) -> None:
    place.function.do(f"store atomic i64 {word}, ptr {place.pointer()} release, align {WORD}")


def _update(operation: str, place: Int, word: int, ordering: str) -> Int:
    text = f"atomicrmw {operation} ptr {place.pointer()}, i64 {word} {ordering}"
    return place.renamed(place.function.value(text))


def add(place: Int, change: int) -> Int:
    """Fetch-and-add: returns the old word."""
    return _update("add", place, change, "acq_rel")


def swap(place: Int, word: int, ordering: str = "acq_rel") -> Int:
    """Exchange: returns the old word."""
    return _update("xchg", place, word, ordering)


def compare_exchange(place: Int, old: int, new: int) -> Flag:
    """Compare-and-exchange: whether the word was `old`, in which case it is now `new`."""
    f = place.function
    pair = f.value(f"cmpxchg ptr {place.pointer()}, i64 {old}, i64 {new} acq_rel acquire")
    return Flag(f, f.value(f"extractvalue {{i64, i1}} {pair}, 1"))


def pause(f: Function) -> None:
    """Tells the CPU that this thread spins, where it has an instruction for that."""
    if f.module.target.triple.startswith("x86_64"):
        f.invoke("void", "llvm.x86.sse2.pause", [])
