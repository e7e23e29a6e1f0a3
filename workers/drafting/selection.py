"""Which guesses are worth checking in a step: those that raise its expected tokens a second."""

from workers.engine.step import Entry

_LONGEST_DRAFT = 31
_LEAST_GAIN = 1.05  # the curve is only roughly known, and the best of many guesses tends to be overrated

Guess = tuple[float, int, int]  # the chance that it and all before it hold, its entry's index, and the token


def choose_drafts(
    entries: list[Entry], curve: list[float], room: int, most_drafting: int, redoes_drafts: bool, may_guess: bool
) -> dict[int, list[int]]:
    """Drafts by the index of their entry. `curve` is in proportion to a step's cost, by its size."""
    size = sum([len(entry.tokens) for entry in entries])
    rate, reach = len(entries) / min(curve[size], size * curve[1]), min(room, _LONGEST_DRAFT)
    guesses = _guesses(entries, rate * (curve[size + reach] - curve[size]) / reach / 2, may_guess)
    guesses.sort(key=lambda guess: -guess[0])  # stable, so each stream's guesses stay in order
    if most_drafting < len(entries):
        likeliest = list(dict.fromkeys(index for _, index, _ in guesses))[:most_drafting]
        guesses = [guess for guess in guesses if guess[1] in likeliest]
    rows_per_guess = 1 + redoes_drafts
    expected, best_rate, best = float(len(entries)), rate * _LEAST_GAIN, 0
    for count, (chance, _, _) in enumerate(guesses[: room // rows_per_guess], 1):
        expected += chance
        rate = expected / curve[size + count * rows_per_guess]
        if chance == 1 or rate > best_rate:
            best_rate, best = rate, count
    drafts: dict[int, list[int]] = {}
    for _, index, token in guesses[:best]:
        drafts.setdefault(index, []).append(token)
    return drafts


def _guesses(entries: list[Entry], least_chance: float, may_guess: bool) -> list[Guess]:
    guesses: list[Guess] = []
    for index, entry in enumerate(entries):
        sequence = entry.sequence
        policy, drafter = sequence.policy, sequence.drafter if may_guess else None
        if not (policy.forced or (drafter and len(sequence.tokens) >= drafter.resting_until)):
            continue
        most = min(policy.budget - policy.tokens - 1, _LONGEST_DRAFT)
        if policy.forced and most > 0 and len(entry.tokens) == sequence.pending:
            guesses += [(1.0, index, token) for token in policy.forced[:most]]
        elif drafter and sequence.pending == 1:
            guesses += [(chance, index, token) for chance, token in drafter.propose(most, least_chance)]
    return guesses
