"""Which guesses are worth checking in a step: those that raise its expected tokens a second."""

from workers.engine.feed import Feed

_LONGEST_DRAFT = 31
_LEAST_GAIN = 1.05  # the curve is only roughly known, and the best of many guesses tends to be overrated

Guess = tuple[float, Feed, int]  # the chance that a token and all guessed before it hold


def add_drafts(feeds: list[Feed], curve: list[float], room: int, is_recurrent: bool) -> None:
    """`curve` is in proportion to a step's cost, by its size. The step may grow by `room` tokens."""
    size = sum(len(feed.tokens) for feed in feeds)
    rate, reach = len(feeds) / min(curve[size], size * curve[1]), min(room, _LONGEST_DRAFT)
    guesses = _guesses(feeds, least_chance=rate * (curve[size + reach] - curve[size]) / reach / 2)
    guesses.sort(key=lambda guess: -guess[0])  # stable, so each stream's guesses stay in order
    # A recurrent model that guesses wrongly must decode again what it had right.
    rows_per_guess = 2 if is_recurrent else 1
    expected, best_rate, best = float(len(feeds)), rate * _LEAST_GAIN, 0
    for count, (chance, _, _) in enumerate(guesses[: room // rows_per_guess], 1):
        expected += chance
        rate = expected / curve[size + count * rows_per_guess]
        if chance == 1 or rate > best_rate:
            best_rate, best = rate, count
    for _, feed, token in guesses[:best]:
        feed.tokens.append(token)
        feed.drafted += 1


def _guesses(feeds: list[Feed], least_chance: float) -> list[Guess]:
    guesses: list[Guess] = []
    for feed in feeds:
        sequence = feed.sequence
        policy, drafter = sequence.policy, sequence.drafter
        if not (policy.forced or (drafter and len(sequence.tokens) >= drafter.resting_until)):
            continue
        most = min(policy.budget - policy.tokens - 1, _LONGEST_DRAFT)
        if policy.forced and most > 0 and len(feed.tokens) == sequence.pending:
            guesses += [(1.0, feed, token) for token in policy.forced[:most]]
        elif drafter and sequence.pending == 1:
            guesses += [(chance, feed, token) for chance, token in drafter.propose(most, least_chance)]
    return guesses
