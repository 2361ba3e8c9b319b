"""Hugging Face's Trainer, with a tiny BERT that notes the rows it is given."""

import pytest

from tests.helpers import run_on

pytest.importorskip("transformers")

SCRIPT = """
    import os, sys, warnings
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    import numpy as np, torch, transformers
    import gpuloader
    from gpuloader.torch import Loader
    from gpuloader.transformers import Trainer

    warnings.filterwarnings("error", "a DataLoader hides")
    ROWS = 21
    tokens = [[row + 1] * (1 + row % 3) for row in range(ROWS)]
    columns = {"input_ids": tokens, "attention_mask": [[1] * len(each) for each in tokens]}
    data = gpuloader.Dataset({**columns, "y": np.arange(ROWS) % 2}, targets="y")

    def trainer_of(name, steps=None, kind=Trainer, **options):
        torch.manual_seed(0)
        config = transformers.BertConfig(
            vocab_size=32, hidden_size=4, num_hidden_layers=1, num_attention_heads=1,
            intermediate_size=4, initializer_range=0.5,
        )
        model, seen = transformers.BertForSequenceClassification(config), []
        model.register_forward_pre_hook(
            lambda model, _, inputs: seen.append(inputs["input_ids"][:, 0].tolist()),
            with_kwargs=True,
        )
        arguments = transformers.TrainingArguments(
            f"{sys.argv[1]}/{name}", use_cpu=True, num_train_epochs=2, save_steps=1, report_to=[],
            disable_tqdm=True, ddp_find_unused_parameters=False, **options,
        )
        training = Loader(data, 4, shuffle=True, steps=steps, lists="padded")
        held_out = Loader(data, 5, lists="padded")
        return kind(model, arguments, train_dataset=training, eval_dataset=held_out), seen

    for steps, accumulated in [(None, 1), (4, 2)]:
        options = {"steps": steps, "gradient_accumulation_steps": accumulated}
        trainer, whole = trainer_of(f"whole{steps}", **options)
        trainer.train()
        plain = Loader(data, 4, shuffle=True, steps=steps, lists="padded")
        assert whole == [x["input_ids"][:, 0].tolist() for _ in range(2) for x, _ in plain]
        for step in range(1, trainer.state.global_step):
            again, rest = trainer_of("again", save_strategy="no", **options)
            again.train(f"{sys.argv[1]}/whole{steps}/checkpoint-{step}")
            assert rest == whole[step * accumulated :], (steps, step, rest)
            assert torch.allclose(again.model.classifier.weight, trainer.model.classifier.weight)

    model = trainer.model.eval()
    with torch.no_grad():
        logits = torch.cat([model(input_ids=torch.tensor([each])).logits for each in tokens])
    labels = torch.arange(ROWS) % 2
    loss = torch.nn.functional.cross_entropy(logits, labels).item()
    trainer.compute_metrics = lambda result: {"rows": len(result.label_ids)}
    metrics = trainer.evaluate()
    assert metrics["eval_rows"] == ROWS and abs(metrics["eval_loss"] - loss) < 1e-5, metrics
    for ranks in ({}, {"world_size": 1}):
        output = trainer.predict(Loader(data, 5, lists="padded", **ranks))
        assert np.allclose(output.predictions, logits, atol=1e-5)
        assert output.label_ids.tolist() == labels.tolist()
"""


def test_it_trains_resumes_and_evaluates(tmp_path):
    hidden = """
    class Wrapping(transformers.Trainer):
        def get_train_dataloader(self):
            batches = self.train_dataset.map(lambda x, y: {**x, "labels": y})
            return torch.utils.data.DataLoader(batches, batch_size=None)

    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer_of("wrapped", kind=Wrapping, save_strategy="no")[0].train()
    assert any("gpuloader.transformers.Trainer" in str(each.message) for each in caught)
    """
    run_on(1, tmp_path, SCRIPT + hidden)


def test_on_two_processes(tmp_path):
    run_on(2, tmp_path, SCRIPT)
