import random

from inference.scheduler.speculation import ON_A_CPU, Drafter

DOCUMENT = list(range(100, 400))


def draft_after(tokens, prompt_length, prediction=(), pending=0):
    drafter = Drafter(list(prediction))
    for length in range(prompt_length, len(tokens) + 1):
        drafter.follow(tokens[:length], prompt_length)
    return drafter.draft(pending, 15, ON_A_CPU.least_chance)[0]


def test_a_draft_continues_the_match_and_grows_with_it():
    drafts = [draft_after([*DOCUMENT, 1, *DOCUMENT[:quoted]], 301) for quoted in (1, 4, 10, 40)]
    assert drafts[0] == [] and 0 < len(drafts[1]) < len(drafts[2]) < len(drafts[3])
    assert drafts[3] == DOCUMENT[40:55]


def test_a_token_that_is_still_on_the_device_is_skipped():
    assert draft_after([*DOCUMENT, 1, *DOCUMENT[:40]], 301, pending=1)[:3] == DOCUMENT[41:44]


def test_a_prediction_is_drafted_from_its_start_to_its_end_and_found_again_after_an_edit():
    assert draft_after([1, 2], 2, DOCUMENT)[:3] == DOCUMENT[:3]
    assert draft_after([1, 2, *DOCUMENT[:20], 7, 8, *DOCUMENT[25:35]], 2, DOCUMENT)[:3] == DOCUMENT[35:38]
    assert draft_after([1, 2, *DOCUMENT[:-2]], 2, DOCUMENT) == DOCUMENT[-2:]


def test_a_repetition_is_drafted_past_the_end_of_the_text():
    assert draft_after([5, 6, 7] * 20, 3)[:7] == [5, 6, 7, 5, 6, 7, 5]


def test_tokens_that_are_surrogates_or_beyond_them_are_drafted_too():
    tokens = list(range(0xD7F0, 0xD810)) + list(range(0xDBF0, 0xDC10)) + list(range(260_000, 260_040))
    assert draft_after(tokens + tokens[:60], len(tokens)) == tokens[60:75]


def test_drafting_stops_when_drafts_miss():
    rng, tokens, drafter, drafted = random.Random(0), list(DOCUMENT), Drafter([]), []
    for number in range(60):  # four tokens of the document, and then always something else
        start = rng.randrange(290)
        for token in [1000 + number, *DOCUMENT[start : start + 4]]:
            tokens.append(token)
            drafter.follow(tokens, len(DOCUMENT))
        drafted.append(bool(drafter.draft(0, 15, ON_A_CPU.least_chance)[0]))
    assert all(drafted[:2]) and not any(drafted[20:])
