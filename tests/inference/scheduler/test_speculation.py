import random

from inference.scheduler.speculation import ON_A_CPU, Guesser

DOCUMENT = list(range(100, 400))


def guess_after(tokens, prompt_length, prediction=(), pending=0):
    guesser = Guesser(list(prediction))
    for length in range(prompt_length, len(tokens) + 1):
        guesser.follow(tokens[:length], prompt_length)
    return guesser.guess(pending, 15, ON_A_CPU.least_chance)[0]


def test_a_guess_continues_the_match_and_grows_with_it():
    guesses = [guess_after([*DOCUMENT, 1, *DOCUMENT[:quoted]], 301) for quoted in (1, 4, 10, 40)]
    assert guesses[0] == [] and 0 < len(guesses[1]) < len(guesses[2]) < len(guesses[3])
    assert guesses[3] == DOCUMENT[40:55]


def test_a_token_that_is_still_on_the_device_is_skipped():
    assert guess_after([*DOCUMENT, 1, *DOCUMENT[:40]], 301, pending=1)[:3] == DOCUMENT[41:44]


def test_a_prediction_is_guessed_from_its_start_to_its_end_and_found_again_after_an_edit():
    assert guess_after([1, 2], 2, DOCUMENT)[:3] == DOCUMENT[:3]
    assert guess_after([1, 2, *DOCUMENT[:20], 7, 8, *DOCUMENT[25:35]], 2, DOCUMENT)[:3] == DOCUMENT[35:38]
    assert guess_after([1, 2, *DOCUMENT[:-2]], 2, DOCUMENT) == DOCUMENT[-2:]


def test_a_repetition_is_guessed_past_the_end_of_the_text():
    assert guess_after([5, 6, 7] * 20, 3)[:7] == [5, 6, 7, 5, 6, 7, 5]


def test_tokens_that_are_surrogates_or_beyond_them_are_guessed_too():
    tokens = list(range(0xD7F0, 0xD810)) + list(range(0xDBF0, 0xDC10)) + list(range(260_000, 260_040))
    assert guess_after(tokens + tokens[:60], len(tokens)) == tokens[60:75]


def test_guessing_stops_when_guesses_miss():
    rng, tokens, guesser, guessed = random.Random(0), list(DOCUMENT), Guesser([]), []
    for number in range(60):  # four tokens of the document, and then always something else
        start = rng.randrange(290)
        for token in [1000 + number, *DOCUMENT[start : start + 4]]:
            tokens.append(token)
            guesser.follow(tokens, len(DOCUMENT))
        guessed.append(bool(guesser.guess(0, 15, ON_A_CPU.least_chance)[0]))
    assert all(guessed[:2]) and not any(guessed[20:])
