"""Plants one fault at a time in the readers, and prints the first finding for each."""

import contextlib
from unittest import mock

import paddle

from fuzz.readers import trial
from fuzz.readers.models import Model, saved
from fuzz.readers.search import search, warm_up
from oarlock.formats.files import pir_json
from oarlock.formats.to_python import calls

_decoded_type = pir_json._decoded_type


def _allocating(described):
    var = _decoded_type(described)
    if max(var.shape, default=0) > 100:
        b"x" * (2 * trial.MOST_MEMORY_TO_READ)
    return var


def _spinning(described):
    var = _decoded_type(described)
    while max(var.shape, default=0) > 100:
        pass
    return var


def _unguarded(document):
    return pir_json._Decoder().program(document["program"])


FAULTS = {
    "unexplained_error": mock.patch.object(pir_json, "decode", _unguarded),
    "size_on_trust": mock.patch.object(pir_json, "_decoded_type", _allocating),
    "endless_search": mock.patch.object(pir_json, "_decoded_type", _spinning),
    "attribute_on_trust": mock.patch.object(calls, "check_attribute", lambda *_: None),
}

if __name__ == "__main__":
    image = paddle.ones([1, 1, 4, 4])
    files = saved(lambda x: paddle.nn.functional.unfold(x, 2).astype("int32"), [image])
    models = [Model("patches", files, (image.numpy(),))]
    warm_up(models)
    trial.SECONDS[trial.Stage.LOAD] = 0.5
    for name, fault in FAULTS.items():
        tried = search(models, range(3000), {trial.Stage.EAGER_CALL: 1})
        with fault, contextlib.closing(tried):
            print(name, next((x.fault for _, _, x in tried if x.fault), None), flush=True)
