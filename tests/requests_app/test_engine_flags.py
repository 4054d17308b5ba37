from argparse import ArgumentParser

import pytest

from inference.interface.errors import ModelError
from requests_app.management.engine_flags import add_engine_flags, engine_arguments, engine_options


def parse(*arguments):
    parser = ArgumentParser()
    add_engine_flags(parser)
    return vars(parser.parse_args(arguments))


def test_serve_passes_a_quantization_on_to_its_engine():
    assert engine_options(parse(*engine_arguments(parse("--quantize=int4")))).quantize == "int4"


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("--quantize=int8", "--quantize has no meaning"), ("--model=team/model:Q4_0", "the original checkpoint")],
)
def test_quantized_weights_are_refused_with_an_upstream(flag, cause):
    with pytest.raises(ModelError, match=cause):
        engine_options(parse("--upstream=http://127.0.0.1:1", flag))
