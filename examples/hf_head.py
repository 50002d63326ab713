"""A pooling head for a Hugging Face encoder, trained with Trainer and the penalty in the loss.

python examples/hf_head.py sentence-transformers/all-MiniLM-L6-v2 train.csv test.csv build/head
"""

import argparse

import datasets
import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModel, AutoTokenizer, Trainer, TrainingArguments

from sase_fast import StructuredSelfAttention


class PooledConfig(transformers.PretrainedConfig):
    model_type = "structured-pooling"

    def __init__(self, encoder=None, attention_dim=128, hops=4, penalty=0.01, **others):
        """`encoder` is the encoder's configuration, as a dict. With 0 hops it takes the mean."""
        self.encoder, self.attention_dim = encoder, attention_dim
        self.hops, self.penalty = hops, penalty
        super().__init__(**others)


class PooledClassifier(transformers.PreTrainedModel):
    config_class = PooledConfig

    def __init__(self, config):
        super().__init__(config)
        self.encoder = AutoModel.from_config(AutoConfig.for_model(**config.encoder))
        d, hops = self.encoder.config.hidden_size, config.hops
        self.pool = StructuredSelfAttention(d, config.attention_dim, hops) if hops else None
        self.head = nn.Linear(max(hops, 1) * d, config.num_labels)
        self.post_init()

    @classmethod
    def on_encoder(cls, name, **options):
        encoder = AutoModel.from_pretrained(name)
        model = cls(PooledConfig(encoder.config.to_dict(), **options))
        model.encoder = encoder
        return model

    def forward(self, input_ids, attention_mask, token_type_ids=None, labels=None):
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        h = self.encoder(input_ids, attention_mask=attention_mask, **types).last_hidden_state
        if self.pool is None:
            real = attention_mask[:, :, None]
            m, penalty = (h * real).sum(1) / real.sum(1), h.new_zeros(())
        else:  # attention_mask has our sense: 1 marks a real token
            m, penalty = self.pool(h, attention_mask, return_penalty=True)
        logits = self.head(m.flatten(1))
        if labels is None:
            return {"logits": logits}
        loss = nn.functional.cross_entropy(logits, labels) + self.config.penalty * penalty.mean()
        return {"loss": loss, "logits": logits}


def run(encoder, train, test, out, hops=4, epochs=1, rate=1e-4):
    """Trains, saves and loads again. Returns the loaded model and its test accuracy."""
    tokenizer = AutoTokenizer.from_pretrained(encoder)
    data = datasets.DatasetDict(
        train=datasets.Dataset.from_csv(str(train)), test=datasets.Dataset.from_csv(str(test))
    )
    names = sorted(set(data["train"]["label"]))
    data = data.map(
        lambda row: {
            **tokenizer(row["text"], truncation=True),
            "labels": names.index(row["label"]),
        },
        remove_columns=data["train"].column_names,
    )
    transformers.set_seed(0)
    model = PooledClassifier.on_encoder(encoder, hops=hops, num_labels=len(names))
    arguments = TrainingArguments(
        out,
        num_train_epochs=epochs,
        learning_rate=rate,
        per_device_train_batch_size=32,
        save_strategy="no",
        report_to=[],
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    Trainer(model, arguments, train_dataset=data["train"], processing_class=tokenizer).train()
    model.save_pretrained(out), tokenizer.save_pretrained(out)

    loaded = PooledClassifier.from_pretrained(out)
    found = Trainer(loaded, arguments, processing_class=tokenizer).predict(data["test"])
    return loaded, float((found.predictions.argmax(1) == found.label_ids).mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("encoder", help="a model's name or folder")
    parser.add_argument("train", help="a CSV file with the columns label and text")
    parser.add_argument("test")
    parser.add_argument("out", help="the folder to save in")
    parser.add_argument("--hops", type=int, default=4, help="0 for mean pooling")
    parser.add_argument("--epochs", type=float, default=1)
    print(f"test accuracy {run(**vars(parser.parse_args()))[1]:.1%}")
