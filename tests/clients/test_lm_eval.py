import json
import subprocess
import sys

from tests.support.harness import clean_environment

QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Berlin", "Paris", "Madrid"], "answer": 1},
    {"text": "The opposite of hot is", "choices": ["cold", "loud", "green"], "answer": 0},
    {"text": "Monday, Tuesday, Wednesday,", "choices": ["March", "a large dog", "Thursday"], "answer": 2},
]
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def test_a_log_likelihood_task(smol, tmp_path):
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = {
        "task": "facts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "facts.yaml").write_text(json.dumps(task))
    name = smol.get("/v1/models").json()["data"][0]["id"]
    command = [sys.executable, "-m", "lm_eval", "--model", "local-completions", "--batch_size", "4"]
    command += ["--model_args", f"model={name},base_url={smol.url}/v1/completions,tokenizer_backend=remote"]
    command += ["--include_path", ".", "--tasks", "facts", "--output_path", "out", "--log_samples"]
    environment = clean_environment(OFFLINE | {"HF_HOME": str(tmp_path)})
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr
    (path,) = tmp_path.glob("out/*/samples_*.jsonl")
    samples = [json.loads(line) for line in path.read_text().splitlines()]
    assert [sample["acc"] for sample in samples] == [1, 1, 1]
    logprob, is_greedy = samples[0]["filtered_resps"][1]
    assert -0.9 < float(logprob) < -0.6  # Transformers gives " Paris" a probability of 0.469
    assert str(is_greedy) == "True"
