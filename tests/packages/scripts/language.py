"""PaddleNLP's Trainer and `export_model`, and `GenerationMixin.to_static`, on tiny models."""

import aistudio_sdk.hub
import numpy as np
import paddle
from checks import deploys_alike, seed, trains_alike, weights

aistudio_sdk.hub.download = None  # PaddleNLP imports this name, which that package has dropped.

from paddlenlp import trainer, transformers  # noqa: E402

SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
    "initializer_range": 0.5,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}


def classifier():
    return transformers.ErnieForSequenceClassification(transformers.ErnieConfig(**SIZES))


class Sentences(paddle.io.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return {"input_ids": np.arange(index + 1, index + 8), "labels": np.array(index % 2)}


def train(to_static):
    model = classifier()
    before = weights(model)
    arguments = trainer.TrainingArguments(
        "output",
        device="cpu",
        do_train=True,
        max_steps=6,
        per_device_train_batch_size=2,
        adam_epsilon=1e-3,
        report_to=[],
        to_static=to_static,
    )
    trainer.Trainer(model, args=arguments, train_dataset=Sentences()).train()
    return before, weights(model)


def generates_alike(name, model):
    """One candidate is left to sample from, so the tokens are not random. Top-p needs a GPU."""
    model.eval()
    ids = np.random.randint(3, 50, (2, 5))
    inputs = [ids, np.ones_like(ids), np.tile(np.arange(5), (2, 1)), np.array([4]), np.array([1])]
    tensors = [paddle.to_tensor(x) for x in inputs]
    model.generation_config.pad_token_id, model.generation_config.eos_token_id = 1, 2
    expected = model.sample_d2s(*tensors[:3], None, tensors[3], 1, 2, tensors[4], 1.0, 1.0)
    model.to_static(f"{name}/model", {"use_top_p": False})
    deploys_alike(name, f"{name}/model", inputs, expected)


trains_alike("ERNIE", train)

model, ids = classifier(), np.random.randint(1, 50, (3, 9))
model.eval()
expected = model(paddle.to_tensor(ids))
spec = [paddle.static.InputSpec([None, None], "int64", "input_ids")]
transformers.export_model(model, spec, "exported")
deploys_alike("ERNIE", "exported/model", [ids], expected)

seed()
generates_alike("GPT", transformers.GPTForCausalLM(transformers.GPTConfig(**SIZES)))
generates_alike("Llama", transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)))
