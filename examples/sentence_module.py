"""A sentence-transformers module in place of mean pooling, trained on labelled sentences.

python examples/sentence_module.py sentence-transformers/all-MiniLM-L6-v2 train.csv test.csv out
"""

import argparse

import datasets
import torch
import transformers
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer import losses, modules

from sase_fast import StructuredSelfAttention


class StructuredPooling(modules.Module):
    """A sentence's embedding is its hops' rows, end to end."""

    config_keys = ("input_dim", "attention_dim", "hops")

    def __init__(self, input_dim, attention_dim=128, hops=4):
        super().__init__()
        self.input_dim, self.attention_dim, self.hops = input_dim, attention_dim, hops
        self.pool = StructuredSelfAttention(input_dim, attention_dim, hops)

    def forward(self, features, **_):
        m = self.pool(features["token_embeddings"], features["attention_mask"])
        features["sentence_embedding"] = m.flatten(1)
        return features

    def get_embedding_dimension(self):
        return self.hops * self.input_dim

    def save(self, output_path, *_, safe_serialization=True, **__):
        self.save_config(output_path)
        self.save_torch_weights(output_path, safe_serialization=safe_serialization)

    @classmethod
    def load(
        cls,
        model_name_or_path,
        subfolder="",
        token=None,
        cache_folder=None,
        revision=None,
        local_files_only=False,
        **_,
    ):
        place = model_name_or_path, subfolder
        hub = {
            "token": token,
            "cache_folder": cache_folder,
            "revision": revision,
            "local_files_only": local_files_only,
        }
        return cls.load_torch_weights(*place, model=cls(**cls.load_config(*place, **hub)), **hub)


def run(encoder, train, test, out, hops=4, epochs=1, rate=1e-4):
    """Trains, saves and loads again. Returns both models, and the loaded one's test accuracy.

    The loss draws sentences of one label together, so the nearest mean of a label is the answer.
    """
    train, test = (datasets.Dataset.from_csv(str(path)) for path in (train, test))
    train = train.select_columns(["text", "label"]).class_encode_column("label")
    transformers.set_seed(0)
    words = modules.Transformer(str(encoder))
    d = words.get_embedding_dimension()
    pooling = StructuredPooling(d, hops=hops) if hops else modules.Pooling(d, "mean")
    model = SentenceTransformer(modules=[words, pooling])
    arguments = SentenceTransformerTrainingArguments(
        out,
        num_train_epochs=epochs,
        learning_rate=rate,
        per_device_train_batch_size=32,
        save_strategy="no",
        report_to=[],
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    loss = losses.BatchAllTripletLoss(model)
    SentenceTransformerTrainer(model, arguments, train_dataset=train, loss=loss).train()
    model.save_pretrained(str(out), create_model_card=False)

    # The folder names this module's class, which has to be importable where it is loaded.
    loaded = SentenceTransformer(str(out), trust_remote_code=True)
    known, new = (
        loaded.encode(list(d["text"]), convert_to_tensor=True).cpu() for d in (train, test)
    )
    labels, names = torch.tensor(list(train["label"])), train.features["label"].names
    means = torch.stack([known[labels == label].mean(0) for label in range(len(names))])
    answers = [names[i] for i in torch.cdist(new, means).argmin(1)]
    right = sum(answer == str(label) for answer, label in zip(answers, test["label"], strict=True))
    return model, loaded, right / len(test)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("encoder", help="a model's name or folder")
    parser.add_argument("train", help="a CSV file with the columns label and text")
    parser.add_argument("test")
    parser.add_argument("out", help="the folder to save in")
    parser.add_argument("--hops", type=int, default=4, help="0 for mean pooling")
    parser.add_argument("--epochs", type=float, default=1)
    print(f"test accuracy {run(**vars(parser.parse_args()))[2]:.1%}")
