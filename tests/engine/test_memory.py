"""Each kind of memory keeps, shares, saves and restores prefixes, and the logits stay those of a cold run."""

import random

import pytest

from tests.support.engine_rig import Rig
from tests.support.oracle import Cold, noise
from tests.support.random_models import ARCHITECTURES, WINDOW, Shape, write_random_model
from workers.llama.context import NoRoom
from workers.llama.model import Model
from workers.memory import kinds
from workers.messages import Sampling
from workers.model_file import ModelFile

END = 256  # of a turn
every_kind = pytest.mark.parametrize("name", ARCHITECTURES)


def checked(rig, cold, prompt, tokens=6, **fields):
    choice = rig.ask(prompt, tokens, logprobs=0, **fields)
    cold.check(prompt, choice.tokens, choice.logprobs)
    return choice


def push_out(rig, rng):
    """Fill every id and every cell with another caller's prompts."""
    for _ in range(6):
        rig.ask(noise(rng, 400), 1, caller="other")


def test_the_test_models_cover_every_kind(paths):
    every = {kind for kind in vars(kinds).values() if isinstance(kind, type) and issubclass(kind, kinds.Memory)}
    assert {kinds.memory_kind(Model(ModelFile.open(path), measure_only=True)) for path in paths.values()} == every


@every_kind
@pytest.mark.parametrize("repeats_reply", [True, False])
@pytest.mark.thorough
def test_a_conversation_that_was_pushed_out_comes_back_from_host_memory(paths, rng, name, repeats_reply):
    rig, cold, history = Rig(paths[name], max_running=1), Cold(paths[name]), []
    for _ in range(4):
        known, restored = len(history), rig.load.restored_tokens
        history += [*noise(rng, 70), END]
        choice = checked(rig, cold, [*history, 1, 2, 3], 40)
        assert choice.cached_tokens >= known - repeats_reply
        assert rig.load.restored_tokens - restored == choice.cached_tokens
        history += [1, 2, 3, *choice.tokens] if repeats_reply else []
        push_out(rig, rng)


@every_kind
@pytest.mark.thorough
def test_the_host_tier_keeps_scopes_apart_and_uncached_requests_out(paths, rng, name):
    rig, prompt = Rig(paths[name], max_running=1), [*noise(rng, 100), END, 1]
    rig.ask(prompt, 2, cache_prompt=False)
    assert rig.load.host_cache_used_bytes == 0
    for expected in (0, 101):
        for fields in ({"caller": "a"}, {"caller": "b"}, {"caller": "a", "cache_salt": "s"}):
            assert rig.ask(prompt, 2, **fields).cached_tokens == expected
            push_out(rig, rng)


@every_kind
def test_nothing_is_copied_where_reading_it_again_is_cheaper(paths, rng, name):
    rig, prompt = Rig(paths[name], copy_seconds=1, max_running=1), [*noise(rng, 100), END, 1]
    rig.ask(prompt, 2)
    push_out(rig, rng)
    assert (rig.ask(prompt, 2).cached_tokens, rig.load.host_cache_used_bytes) == (0, 0)


@every_kind
@pytest.mark.thorough
def test_the_host_tier_keeps_to_its_bound_and_drops_the_oldest(paths, rng, name):
    bound_mb = 4 if name == "deepseek4" else 1
    rig = Rig(paths[name], max_running=1, host_cache_mb=bound_mb, cache_tokens=512)
    prompts = [[*noise(rng, 200), END, 1] for _ in range(80 if "lfm2" in name or name == "qwen35" else 40)]
    for prompt in prompts:
        rig.ask(prompt, 1)
        assert rig.load.host_cache_used_bytes <= bound_mb << 20
    assert (rig.ask(prompts[-4], 1).cached_tokens, rig.ask(prompts[0], 1).cached_tokens) == (201, 0)


def test_a_growing_conversation_is_copied_to_the_host_once_and_restored_beside_its_shared_beginning(paths, rng):
    rig, cold, system = Rig(paths["llama"]), Cold(paths["llama"]), noise(rng, 300)
    history, saved = system + noise(rng, 100), []
    save = rig.context.save
    rig.context.save = lambda *arguments: saved.append(len(state := save(*arguments))) or state
    for _ in range(3):
        history += checked(rig, cold, history, 40).tokens
        rig.ask(noise(rng, 1000), 1, cache_prompt=False)
    assert max(saved[1:]) < saved[0] / 5
    (running,) = rig.submit([system], 50)
    rig.run(until=lambda: running.tokens)
    (resumed,) = rig.submit([history], 5)
    rig.run(until=lambda: resumed.tokens)
    assert resumed.cached_tokens == len(history) - 1
    assert rig.load.filled_cache_tokens < len(history) + 50


@pytest.mark.parametrize("name", ["llama", "gemma3", "lfm2"])
@pytest.mark.parametrize("is_one_conversation", [True, False])
@pytest.mark.thorough
def test_small_turns_do_not_take_a_large_prompts_id(paths, rng, name, is_one_conversation):
    rig = Rig(paths[name], cache_tokens=8192, context_length=4096, host_cache_mb=0, max_running=4)
    large, history = noise(rng, 900), []
    large += rig.ask(large, 1).tokens
    for _ in range(300):
        history = history * is_one_conversation + noise(rng, 9)
        history += rig.ask(history, 1).tokens
    assert rig.ask(large, 1).cached_tokens == 900


def test_a_sliding_window_is_shared_without_a_copy_and_forgotten_when_passed(tmp_path, rng):
    path = write_random_model(tmp_path / "m.gguf", "gemma3", Shape(layers=2, context=4096))
    rig, cold = Rig(path, cache_tokens=16_384, max_running=8, host_cache_mb=0), Cold(path, 4096)
    prompt = noise(rng, 3000)  # far more than the windows' cells, which are 16 for each id and a batch
    choices = rig.submit([prompt], 3 * WINDOW, n=8, logprobs=0)
    rig.run()
    for choice in choices[::3]:
        cold.check(prompt, choice.tokens, choice.logprobs)
    assert rig.load.decoded_tokens < 3000 + 8 * 2 * 3 * WINDOW
    assert checked(rig, cold, [*prompt[:1500], 0]).cached_tokens == 0


def test_shared_windows_that_fill_their_cache_slow_the_engine_and_fail_nothing(tmp_path, rng, caplog):
    path = write_random_model(tmp_path / "m.gguf", "gemma3", Shape(layers=2, window=256, context=2048))
    rig, cold = Rig(path, cache_tokens=8192, max_running=3, speculation=False), Cold(path, 2048)
    asked = []
    for _ in range(3):
        prompt = noise(rng, 300)
        asked += [(prompt, choice) for choice in rig.submit([prompt], 250, n=2, logprobs=0)]
        rig.run()
    prompt = noise(rng, 1500)
    asked.append((prompt, rig.ask(prompt, 4, logprobs=0)))
    assert "failed to find a memory slot" in caplog.text
    for prompt, choice in asked:
        cold.check(prompt, choice.tokens, choice.logprobs)


@every_kind
def test_steps_and_restores_that_find_no_room_are_tried_again(paths, rng, name):
    rig, cold, luck = Rig(paths[name], max_running=3, cache_tokens=512), Cold(paths[name]), random.Random(1)
    launch, restore = rig.context.launch, rig.context.restore

    def fussy_launch(batch):
        if len(batch.tokens) > 1 and luck.random() < 0.2:
            raise NoRoom
        launch(batch)

    def fussy_restore(*arguments, **options):
        if luck.random() < 0.2:
            raise NoRoom
        restore(*arguments, **options)

    rig.context.launch, rig.context.restore = fussy_launch, fussy_restore
    stems = [[*noise(rng, 80), END] for _ in range(3)]
    prompts = [rng.choice(stems) + noise(rng, 10) for _ in range(16)]
    jobs = [
        rig.submit([prompt], 25, logprobs=0, sampling=Sampling(0, logit_bias={97: 50, 98: 50})) for prompt in prompts
    ]
    rig.run()
    for prompt, (choice,) in zip(prompts, jobs, strict=True):
        assert len(choice.tokens) == 25
        cold.check(prompt, choice.tokens, choice.logprobs)
    assert rig.load.drafted_tokens > 0


@every_kind
@pytest.mark.thorough
def test_a_seeded_request_repeats_to_the_last_bit_however_the_cache_was_used(paths, rng, name):
    rig = Rig(paths[name], cache_tokens=2048, max_running=4)
    for seed in range(5):
        prompt = noise(rng, rng.randrange(1, 300))
        rig.submit([prompt[: len(prompt) // 2 + 1], noise(rng, rng.randrange(1, 700))], 30)
        rig.run()
        runs = []
        for _ in range(3):
            choices = rig.submit([prompt], 90, sampling=Sampling(seed=seed), logprobs=0, n=1 + seed % 3)
            rig.run()
            runs.append([choice.logprobs for choice in choices])
        assert runs[0] == runs[1] == runs[2]


@every_kind
def test_drafts_that_hit_and_miss_leave_the_logits_right(paths, rng, name):
    rig, cold = Rig(paths[name], max_running=4), Cold(paths[name])
    prompts = [noise(rng, 20) + rng.choices([97, 98], k=30) for _ in range(3)]
    jobs = [
        rig.submit([p], 80, logprobs=0, sampling=Sampling(9 * i, logit_bias={97: 99, 98: 99}))
        for i, p in enumerate(prompts)
    ]
    rig.run()
    for prompt, (choice,) in zip(prompts, jobs, strict=True):
        cold.check(prompt, choice.tokens, choice.logprobs)
    assert 0 < rig.load.accepted_tokens < rig.load.drafted_tokens


def test_a_sequence_whose_window_may_have_been_purged_in_a_split_step_is_read_again(tmp_path, rng):
    path = write_random_model(tmp_path / "m.gguf", "gemma3", Shape(layers=2, window=256, context=2048))
    rig = Rig(path, cache_tokens=8192, max_running=2, speculation=False)
    histories = [noise(rng, 500), noise(rng, 500)]
    for history, choice in zip(histories, rig.submit(histories, 20), strict=True):
        rig.run()
        history += choice.tokens
    rig.ask(noise(rng, 270), 250, n=2)  # these share one window, and then nearly fill one each
    prompts, before = [histories[0] + noise(rng, 110), histories[1] + noise(rng, 220)], rig.load.decoded_tokens
    choices = rig.submit(prompts, 3, logprobs=0)
    rig.run()
    assert rig.load.decoded_tokens - before > 110 + 220 + 110
    for prompt, choice in zip(prompts, choices, strict=True):
        Cold(path, 2048).check(prompt, choice.tokens, choice.logprobs)


@every_kind
def test_seeded_choices_that_together_outgrow_the_cache_all_end(paths, rng, name):
    rig = Rig(paths[name])
    choices = rig.submit([noise(rng, 600)], 4, n=3, sampling=Sampling(seed=1))
    for _ in range(60):
        if not rig.engine.is_idle:
            rig.step()
    assert [len(choice.tokens) for choice in choices] == [4] * 3


def test_a_history_that_is_rewritten_from_some_turns_back_resumes_there_though_the_host_tier_is_full(paths, rng):
    rig = Rig(paths["qwen35"], host_cache_mb=1, max_running=4)
    for _ in range(60):
        rig.ask([*noise(rng, 100), END, 1], 1)
    question = prompt = [*noise(rng, 500), END, 1, 2]
    for _ in range(5):
        prompt = [*prompt, *rig.ask(prompt, 10).tokens, END, *noise(rng, 40), END, 1, 2]
    assert checked(rig, Cold(paths["qwen35"]), [*question, *noise(rng, 50)]).cached_tokens == 501


@pytest.mark.parametrize("name", ["qwen35", "gemma3"])
def test_a_second_question_about_a_long_document_resumes_near_its_end(tmp_path, rng, name):
    rig = Rig(write_random_model(tmp_path / "m.gguf", name, Shape(layers=4, context=4096)), cache_tokens=4096)
    document = noise(rng, 2200)
    cached = [rig.ask([*document, *noise(rng, 99), END, 1], 20).cached_tokens for _ in range(2)]
    assert cached[0] == 0 < 2300 - 256 <= cached[1]


def test_the_beginning_of_a_conversation_that_is_too_long_for_the_host_tier_is_kept(tmp_path, rng):
    path = write_random_model(tmp_path / "m.gguf", "llama", Shape(width=256, layers=4, heads=1))
    rig, prompt = Rig(path, host_cache_mb=2), noise(rng, 900)  # which takes 3.5 MiB
    rig.ask(prompt, 1)
    rig.ask(noise(rng, 900), 1, cache_prompt=False)
    assert 400 < checked(rig, Cold(path), prompt).cached_tokens < 512


def test_a_model_whose_graph_cannot_pick_outputs_answers_from_its_prompts_last_token(tmp_path, rng):
    rig, prompt = Rig(write_random_model(tmp_path / "m.gguf", "cogvlm")), noise(rng, 300)
    cold, warm = (rig.ask(prompt, 3, logprobs=0, sampling=Sampling(temperature=0)) for _ in range(2))
    assert (warm.cached_tokens, warm.tokens) == (299, cold.tokens)
    assert warm.logprobs == pytest.approx(cold.logprobs, abs=0.02)
