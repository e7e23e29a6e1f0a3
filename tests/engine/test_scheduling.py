"""The scheduler's promises, in steps and in order rather than in seconds. The tests step a real engine by hand."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.engine_rig import Rig
from tests.support.oracle import TOLERANCE, Cold, noise
from tests.support.random_models import ARCHITECTURES
from workers.engine.calibration import calibrate
from workers.engine.costs import Costs
from workers.messages import Cancel, Cause, Format, Sampling
from workers.plan import ContextShape
from workers.sampling import sampler

TWO_TOKENS = {97: 50, 98: 50}


@pytest.fixture
def device(paths):
    """Makes a rig that believes in the given seconds for steps of some sizes."""
    return lambda seconds: Rig(paths["llama"], seconds, cache_tokens=4096, speculation=False, stream_interval=0)


@pytest.mark.parametrize(("two_tokens", "seed", "shared"), [(0.015, None, 34), (0.03, None, 2), (0.03, 1, 34)])
def test_streams_take_turns_where_a_step_each_is_cheaper_unless_seeded(device, rng, two_tokens, seed, shared):
    rig = device({1: 0.01, 2: two_tokens, 64: 0.14})
    first, second = rig.submit([noise(rng, 5), noise(rng, 5)], 50, sampling=Sampling(seed=seed))
    rig.run(until=lambda: first.tokens and second.tokens)
    assert rig.step_sizes(34).count(2) == shared
    assert abs(len(first.tokens) - len(second.tokens)) <= 2


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("lengths", [(10, 300), (10, 1000), (700, 40, 700)])
@pytest.mark.thorough
def test_a_seeded_request_with_prompts_of_unequal_length_repeats_exactly(paths, rng, name, lengths):
    rig, prompts = Rig(paths[name], cache_tokens=4096), [noise(rng, length) for length in lengths]
    runs = []
    for _ in range(2):
        choices = rig.submit(prompts, 20, sampling=Sampling(seed=1), logprobs=0)
        rig.run()
        runs.append([choice.logprobs for choice in choices])
    assert runs[0] == runs[1]


def test_a_short_prompt_does_not_wait_in_one_step_with_a_far_longer_one(device, rng):
    rig = device({1: 0.01, 64: 0.07, 256: 0.26})
    rig.submit([noise(rng, 250), noise(rng, 10), noise(rng, 12)], 1)
    assert rig.step_sizes(2) == [22, 250]


@pytest.mark.parametrize(("prompts", "chunk"), [(1, 256), (8, 512)])
def test_chunks_grow_with_the_prompts_that_wait(device, rng, prompts, chunk):
    rig = device({1: 0.01, 64: 0.07, 256: 0.26})
    rig.submit([noise(rng, 400) for _ in range(prompts)], 1)
    assert rig.step_sizes(1) == [chunk]


def test_chunks_shrink_as_a_long_context_slows_them():
    believed = Costs({1: 0.01, 64: 0.07, 256: 0.26}, 512)
    believed.observe(256, 0.52)
    believed.observe(1, 1.0)
    assert (believed.chunk_within(0.3), believed.current_chunk_within(0.3)) == (256, 128)


def test_a_prompt_waits_for_a_caller_who_has_just_left_even_if_it_was_sent_earlier(device, rng):
    rig = device({1: 1, 2: 1, 64: 2})
    rig.ask(noise(rng, 5), 1)
    rig.submit([noise(rng, 10)], 1, waited=10)
    assert rig.step_sizes(2) == [0, 0]
    rig.submit([noise(rng, 10)], 1)
    assert rig.step_sizes(1) == [20]


def test_a_short_request_passes_a_long_prompt(paths, rng):
    rig = Rig(paths["llama"])
    (long,), (short,) = rig.submit([noise(rng, 900)], 1), rig.submit([noise(rng, 10)], 1)
    rig.run()
    assert (short.place, long.place) == (0, 1)


@pytest.mark.parametrize("caller", ["same", "other"])
@pytest.mark.parametrize(("length", "waited", "passes"), [(1000, 0, True), (1000, 300, False), (800, 300, True)])
def test_a_short_request_passes_a_prompt_that_waits_for_room_while_it_leaves_that_room(
    paths, rng, caller, length, waited, passes
):
    rig = Rig(paths["llama"])
    (running,) = rig.submit([noise(rng, 500)], 100, caller="first", waited=400)
    rig.step()
    rig.submit([noise(rng, length)], 1, waited=waited, caller="same")
    (short,) = rig.submit([noise(rng, 10)], 1, caller=caller)
    rig.run()
    assert (short.place < running.place) == passes


def test_a_prompt_that_waits_for_room_gets_it_while_short_requests_keep_coming(paths, rng):
    rig = Rig(paths["llama"])
    rig.submit([noise(rng, 500)], 20, waited=400)
    rig.step()
    (long,) = rig.submit([noise(rng, 800)], 1, waited=300)
    while not long.cause:
        assert len(rig.jobs) < 100
        rig.submit([noise(rng, 60)], 30)
        rig.step()


def test_callers_share_no_cache(paths, rng):
    rig, prompt = Rig(paths["llama"]), noise(rng, 50)
    assert [rig.ask(prompt, 1, caller=name).cached_tokens for name in ("a", "b", "a")] == [0, 0, 49]


def test_a_long_prompt_is_read_while_short_requests_keep_coming(paths, rng):
    rig = Rig(paths["llama"], cache_tokens=2048)
    (long,) = rig.submit([noise(rng, 1000)], 1)
    while not long.cause:
        assert len(rig.jobs) < 500
        rig.submit([noise(rng, 10)], 4)
        rig.step()


def test_a_stream_gets_a_token_between_any_two_chunks_of_prompt(paths, rng):
    rig = Rig(paths["llama"], cache_tokens=8192, stream_interval=0, speculation=False)
    (stream,) = rig.submit([noise(rng, 10)], 1000)
    rig.run(until=lambda: stream.tokens)
    prompts, counts = rig.submit([noise(rng, 1000) for _ in range(4)], 1), []
    while not (stream.cause or all(choice.cause for choice in prompts)):
        rig.step()
        counts.append(len(stream.tokens))
    assert len(counts) >= 8
    assert all(later > earlier for earlier, later in zip(counts, counts[2:], strict=False))


@pytest.mark.parametrize("places", [1, 8])
def test_a_large_batch_lets_its_callers_other_requests_pass(paths, rng, places):
    rig = Rig(paths["llama"], max_running=places)
    batch = rig.submit([noise(rng, 5) for _ in range(100)], 4)
    rig.step()
    (short,) = rig.submit([noise(rng, 5)], 4)
    rig.run()
    assert sum(choice.place <= short.place for choice in batch) <= 3 * places


def test_a_large_batch_is_not_starved_by_the_requests_that_it_lets_pass(paths, rng):
    rig = Rig(paths["llama"], max_running=8)
    batch = rig.submit([noise(rng, 5) for _ in range(40)], 4)
    singles = [rig.submit([noise(rng, 5)], 4)[0] for _ in range(120)]
    rig.run()
    assert sum(choice.place <= batch[-1].place for choice in singles) <= 60


def test_a_higher_priority_takes_the_only_place_and_the_lower_loses_no_work(paths, rng):
    rig = Rig(paths["llama"], max_running=1, speculation=False)
    (low,) = rig.submit([noise(rng, 50)], 100, caller="low")
    rig.run(until=lambda: low.tokens)
    (high,) = rig.submit([noise(rng, 50)], 100, caller="high", priority=1)
    rig.run()
    assert high.place < low.place
    assert (len(low.tokens), rig.load.preemptions, rig.load.decoded_tokens) == (100, 1, 2 * 149)


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_a_prompt_that_nearly_fills_the_cache_is_found_there_again(paths, rng, name):
    rig, prompt = Rig(paths[name]), noise(rng, 1000)
    assert [rig.ask(prompt, 4).cached_tokens for _ in range(2)] == [0, 999]


def test_a_hybrid_is_not_admitted_on_a_prefix_that_it_cannot_resume(paths, rng):
    rig, document = Rig(paths["lfm2"], speculation=False), noise(rng, 600)
    (first,) = rig.submit([[*document, 1, 1, 1]], 200)
    rig.run(until=lambda: first.tokens)
    rig.submit([[*document, 2, 2, 2]], 200)
    rig.run()
    assert (rig.load.preemptions, rig.load.decoded_tokens) == (0, 2 * 802)


def test_a_full_cache_keeps_the_checkpoint_that_waiting_choices_need(paths, rng):
    rig = Rig(paths["lfm2"], speculation=False, max_running=4)
    rig.submit([noise(rng, 900)], 30, n=16)
    rig.run()
    assert rig.load.decoded_tokens == 899 + 16 * 30


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_an_uncached_request_leaves_nothing(paths, rng, name):
    rig = Rig(paths[name])
    rig.ask(noise(rng, 600), 150, n=8, cache_prompt=False)
    assert rig.load.preemptions > 0
    assert rig.load.filled_cache_tokens == 0


def test_prompt_logprobs_that_a_deadline_cuts_short_say_so(paths, rng):
    scored = Rig(paths["llama"]).ask(noise(rng, 100), 0, echo=True, logprobs=0, max_time=0.001)
    assert (len(scored.logprobs), scored.cause) == (1, Cause.DEADLINE)


def test_a_checkpoint_before_forced_tokens_does_not_stall_a_hybrid(paths):
    rig, prompt = Rig(paths["lfm2"], cache_tokens=2048), list(b"Names: forced words, and some more. Again:")
    answer = Format("regex", " forced words[ a-z]{9}", "format")
    (forced,) = rig.submit([prompt], 20, sampling=Sampling(0), format=answer)
    rig.submit([prompt + [1] * 900], 1)  # parts from the first just where its forced tokens begin
    rig.step()
    rig.tell(Cancel(1))
    rig.run(until=lambda: forced.cause or rig.load.steps > 500)
    assert len(forced.tokens) == 20


def test_a_seeded_request_without_max_tokens_does_not_empty_the_cache(paths, rng):
    rig, prompt = Rig(paths["llama"]), noise(rng, 100)
    rig.ask(prompt, 4)
    rig.ask([1], None, caller="other", sampling=Sampling(seed=1), format=Format("regex", "[ab]", "format"))
    assert rig.ask(prompt, 4).cached_tokens == 99


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_with_drafts_each_token_is_what_its_own_draw_picks_from_the_cold_distribution(paths, rng, name, monkeypatch):
    """A lone request's `seed` would turn drafts off, so the draws are fixed from inside."""
    monkeypatch.setattr(sampler, "random", SimpleNamespace(Random=lambda _: random.Random(1)))
    rig, prompt, draws = Rig(paths[name]), noise(rng, 20), random.Random(1)
    draws = np.array([draws.random() for _ in range(300)])
    for _ in range(2):  # the second reply is drafted from the first
        tokens = rig.ask(prompt, 300, sampling=Sampling(logit_bias=TWO_TOKENS)).tokens
    chances = np.exp(Cold(paths[name]).logprobs(prompt, tokens)[:, list(TWO_TOKENS)])
    margins = draws - chances[:, 0] / chances.sum(axis=1)
    is_clear = abs(margins) > TOLERANCE
    assert list(np.array(tokens)[is_clear]) == list(np.where(margins < 0, 97, 98)[is_clear])
    assert 0 < rig.load.accepted_tokens < rig.load.drafted_tokens


@pytest.mark.parametrize("size", [8, 200])
@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.thorough
def test_any_mix_of_jobs_in_a_tiny_cache_ends_with_the_cold_logprobs(paths, rng, name, size):
    rig, cold = Rig(paths[name], cache_tokens=size, max_running=6), Cold(paths[name])
    stems, asked = [noise(rng, size) for _ in range(2)], {}
    for job in range(40):
        prompt = rng.choice(stems)[: rng.choice([1, size - 1, rng.randrange(1, size), rng.randrange(1, size // 3)])]
        priority, echo, tokens = rng.choice([0, 0, 1]), rng.random() < 0.2, rng.choice([1, 10, 80])
        rig.submit(
            [prompt],
            tokens,
            caller=f"{priority}{rng.choice('ab')}",
            priority=priority,
            n=rng.choice([1, 1, 3]),
            echo=echo,
            logprobs=0,
            cache_prompt=rng.random() < 0.8,
            sampling=Sampling(rng.choice([0, 1]), logit_bias=TWO_TOKENS, seed=rng.choice([None, None, 1])),
            format=Format("regex", "(forced words[ab]{3})+c", "format") if rng.random() < 0.2 else None,
        )
        asked[job] = prompt, echo, min(tokens, size - len(prompt))
        for _ in range(rng.randrange(8)):
            rig.step()
        if rng.random() < 0.15:
            rig.tell(Cancel(cancelled := rng.choice(list(asked))))
            del asked[cancelled]
    rig.run()
    for job, (prompt, echo, tokens) in asked.items():
        for choice in rig.jobs[job]:
            assert choice.cause
            assert len(choice.tokens) == tokens
            given, scored = (prompt[:1], prompt[1:] + choice.tokens) if echo else (prompt, choice.tokens)
            cold.check(given, scored, choice.logprobs[echo:])
    assert rig.load.preemptions > 0
    assert rig.load.active_cache_tokens == 0


def stand_in_context(seconds, clock, batches):
    def launch(batch):
        clock[0] += seconds(len(batch.tokens))
        batches.append(batch)

    calls = {"collect": lambda: None, "remove": lambda _: None, "save": lambda _: b"state", "restore": lambda *_: None}
    model, shape = SimpleNamespace(vocabulary_size=50_000), ContextShape(4096, 2, 512, 256)
    return SimpleNamespace(model=model, shape=shape, launch=launch, **calls)


def test_a_slow_device_is_timed_until_larger_steps_stop_paying():
    clock = [0.0]
    context = stand_in_context(lambda tokens: 0.2 + 0.01 * tokens, clock, [])
    assert calibrate(context, 4096, lambda: clock[0]).efficient_tokens == 64
    assert clock[0] < 10


def test_calibration_varies_its_tokens_and_stays_inside_the_context():
    clock, batches = [0.0], []
    calibrate(stand_in_context(lambda tokens: 0.001 + 1e-5 * tokens, clock, batches), 100, lambda: clock[0])
    assert max(max(batch.positions) for batch in batches) < 100
    assert all(len(set(batch.tokens)) > 0.9 * len(batch.tokens) for batch in batches)


def test_a_lone_prompts_chunks_shrink_below_the_efficient_size_once_steps_take_many_seconds():
    costs = Costs({1: 0.5, 64: 1.0, 256: 3.9}, 512)
    assert costs.current_chunk_within(1.5) == costs.efficient_tokens == 64
    costs.observe(64, 16)
    assert costs.current_chunk_within(1.5) == 8
    costs.observe(8, 0.55)
    assert costs.current_chunk_within(1.5) == 64


def test_forced_text_is_taken_a_little_at_a_time_while_other_streams_go_on(paths, rng):
    rig = Rig(paths["llama"], cache_tokens=65_536, context_length=4096, speculation=False, stream_interval=0)
    (stream,) = rig.submit([noise(rng, 5)], 1000, caller="neighbour")
    forced = rig.submit([[1]], 4000, n=16, format=Format("choice", ["0123456789" * 100], "format"))
    while not all(choice.cause for choice in forced):
        before = sum(len(choice.tokens) for choice in forced)
        rig.step()
        assert sum(len(choice.tokens) for choice in forced) - before <= 2048
    assert {len(choice.tokens) for choice in forced} == {1000}
    assert len(stream.tokens) >= 16 * 1000 // 2048 - 1


def test_a_reply_says_how_long_it_was_in_prefill_and_preempted(paths, rng):
    rig = Rig(paths["llama"], max_running=1, speculation=False)
    (low,) = rig.submit([noise(rng, 600)], 10, caller="low")
    rig.run(until=lambda: low.tokens)
    (high,) = rig.submit([noise(rng, 5)], 50, caller="high", priority=1)
    rig.run()
    assert (low.last.prefill_seconds, high.last.preempted_seconds) == (pytest.approx(2 * 0.02), 0)
    assert low.last.preempted_seconds == pytest.approx(50 * 0.02)


@pytest.mark.parametrize("name", ["llama", "gemma3", "lfm2"])
def test_an_echoed_prompt_is_scored_once_for_all_its_choices(paths, rng, name):
    rig, prompt = Rig(paths[name], cache_tokens=4096, max_running=8, speculation=False), noise(rng, 600)
    choices = rig.submit([prompt], 2, n=20, echo=True, logprobs=0)
    rig.run()
    for choice in choices[::6]:
        Cold(paths[name]).check(prompt[:1], prompt[1:] + choice.tokens, choice.logprobs[1:])
    assert rig.load.decoded_tokens < 600 + 20 * 3


def test_a_request_of_many_long_choices_gives_up_to_half_of_its_places_to_its_callers_other_requests(paths, rng):
    rig = Rig(paths["llama"], cache_tokens=8192, max_running=8, speculation=False)
    hog = rig.submit([noise(rng, 5)], 200, n=16)
    rig.run(until=lambda: hog[7].tokens)
    others = [rig.submit([noise(rng, 5)], 50)[0] for _ in range(6)]
    rig.step_sizes(10)
    assert [bool(choice.tokens) for choice in others] == [True] * 4 + [False] * 2
    rig.run()
    assert {len(choice.tokens) for choice in hog} == {200}
