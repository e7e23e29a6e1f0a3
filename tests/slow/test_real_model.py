"""SmolLM2-135M-Instruct through the clients that people use."""

import json
import subprocess

import openai
import pytest

from workers.settings import DEFAULT_MODEL

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = {"messages": [{"role": "user", "content": "Write a story about a lighthouse."}], "max_tokens": 32}


@pytest.fixture
def client(smol):
    with openai.OpenAI(base_url=f"{smol.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK says so of /v1/completions
def test_the_openai_client_whole_and_streamed(client):
    assert [model.id for model in client.models.list()] == [DEFAULT_MODEL]
    request = {"model": DEFAULT_MODEL, "messages": QUESTION, "temperature": 0, "max_tokens": 12, "seed": 0}
    whole = client.chat.completions.create(**request).choices[0].message.content
    streamed = "".join(c.choices[0].delta.content or "" for c in client.chat.completions.create(**request, stream=True))
    assert whole == streamed
    assert whole.startswith("The capital of France is Paris.")
    counted = client.completions.create(model=DEFAULT_MODEL, prompt="1, 2, 3,", temperature=0, stop="7")
    assert counted.choices[0].text == " 4, 5, 6, "


def test_the_openai_client_gets_its_own_errors(client):
    with pytest.raises(openai.NotFoundError, match=DEFAULT_MODEL):
        client.chat.completions.create(model="another", messages=QUESTION)
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model=DEFAULT_MODEL, messages=QUESTION, top_p=7)
    assert refusal.value.param == "top_p"


def test_curl_needs_no_content_type_and_no_model(smol):
    body = json.dumps({"messages": QUESTION, "temperature": 0, "max_tokens": 12})
    output = subprocess.check_output(["curl", "-sSf", f"{smol.url}/v1/chat/completions", "-d", body])
    assert "Paris" in json.loads(output)["choices"][0]["message"]["content"]


def test_a_seed_repeats_and_no_seed_does_not(smol):
    smol.ask(STORY | {"messages": [{"role": "user", "content": "Write a story about a ship."}]})
    first, second = smol.ask_all(body := STORY | {"seed": 7, "n": 2, "logprobs": True})
    assert smol.ask_all(body, stream=True) == [first, second]
    assert len({first.content, second.content, smol.ask(STORY).content, smol.ask(STORY).content}) == 4


def test_a_final_assistant_message_is_continued(smol):
    messages = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    smol.both({"messages": messages, "temperature": 0, "max_tokens": 1}, content=" Paris")
