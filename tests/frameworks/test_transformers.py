"""Hugging Face's Trainer trains, resumes and evaluates a tiny BERT from the torch loader.

The functions that are not tests run in other processes, and only those import Transformers.
"""

import warnings
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from gpuloader import Dataset
from gpuloader.torch import Loader

pytestmark = pytest.mark.skipif(
    not find_spec("transformers"), reason="transformers is not installed"
)

ROWS = 21
EPOCHS = 2
TOKENS = [[row + 1] * (1 + row % 3) for row in range(ROWS)]  # the first token tells the row
LABELS = np.arange(ROWS) % 2


def make_loader(batch_size, **options):
    masks = [[1] * len(tokens) for tokens in TOKENS]
    dataset = Dataset({"input_ids": TOKENS, "attention_mask": masks, "y": LABELS}, targets="y")
    return Loader(dataset, batch_size, lists="padded", **options)


def first_tokens(features):
    return features["input_ids"][:, 0].tolist()


def make_trainer(folder, steps=None, trainer_class=None, **options):
    """Return a trainer, and a list to which its model adds the first tokens of each batch."""
    import transformers

    from gpuloader.transformers import Trainer

    warnings.filterwarnings("error", "a DataLoader hides")
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=32,
        hidden_size=4,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=4,
        initializer_range=0.5,
    )
    model = transformers.BertForSequenceClassification(config)
    batches = []
    model.register_forward_pre_hook(
        lambda model, _, inputs: batches.append(first_tokens(inputs)), with_kwargs=True
    )
    arguments = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        num_train_epochs=EPOCHS,
        save_steps=1,
        report_to=[],
        disable_tqdm=True,
        ddp_find_unused_parameters=False,
        **options,
    )
    training = make_loader(4, shuffle=True, steps=steps)
    trainer_class = trainer_class or Trainer
    trainer = trainer_class(model, arguments, train_dataset=training, eval_dataset=make_loader(5))
    return trainer, batches


def check_resuming_from_every_step(folder, steps, batches_per_step):
    options = {"steps": steps, "gradient_accumulation_steps": batches_per_step}
    trainer, whole = make_trainer(folder / "whole", **options)
    trainer.train()
    loader = make_loader(4, shuffle=True, steps=steps)
    expected = [first_tokens(features) for _ in range(EPOCHS) for features, _ in loader]
    assert whole == expected, whole

    for step in range(1, trainer.state.global_step):
        resumed, rest = make_trainer(folder / "resumed", save_strategy="no", **options)
        resumed.train(str(folder / "whole" / f"checkpoint-{step}"))
        assert rest == whole[step * batches_per_step :], (step, rest)
        weight = resumed.model.classifier.weight
        assert torch.allclose(weight, trainer.model.classifier.weight), step


@pytest.mark.parametrize(("steps", "batches_per_step"), [(None, 1), (4, 2)])
def test_training_resumes_from_every_step(run_check, tmp_path, steps, batches_per_step):
    run_check(check_resuming_from_every_step, tmp_path, steps, batches_per_step)


def check_evaluating_and_predicting(folder):
    trainer, _ = make_trainer(folder, steps=4, gradient_accumulation_steps=2, save_strategy="no")
    trainer.train()
    model = trainer.model.eval()
    with torch.no_grad():
        logits = torch.cat([model(input_ids=torch.tensor([tokens])).logits for tokens in TOKENS])
    loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(LABELS)).item()

    trainer.compute_metrics = lambda result: {"rows": len(result.label_ids)}
    metrics = trainer.evaluate()
    assert metrics["eval_rows"] == ROWS, metrics
    assert abs(metrics["eval_loss"] - loss) < 1e-5, metrics

    for sharding in ({}, {"world_size": 1}):
        output = trainer.predict(make_loader(5, **sharding))
        assert np.allclose(output.predictions, logits, atol=1e-5), sharding
        assert output.label_ids.tolist() == LABELS.tolist(), sharding


def test_evaluating_and_predicting_take_every_row_once(run_check, tmp_path):
    run_check(check_evaluating_and_predicting, tmp_path)


def warnings_on_training_through_a_dataloader(folder):
    import transformers

    class WrappingTrainer(transformers.Trainer):
        def get_train_dataloader(self):
            batches = self.train_dataset.map(lambda features, y: {**features, "labels": y})
            return torch.utils.data.DataLoader(batches, batch_size=None)

    trainer, _ = make_trainer(folder, trainer_class=WrappingTrainer, save_strategy="no")
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer.train()
    return [str(warning.message) for warning in caught]


def test_a_dataloader_in_the_original_trainer_gets_a_warning_that_names_ours(processes, tmp_path):
    messages = processes.run_alone(warnings_on_training_through_a_dataloader, tmp_path)
    assert any("gpuloader.transformers.Trainer" in message for message in messages)
