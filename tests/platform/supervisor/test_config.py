"""Reading the file of `reins serve --config`."""

import pytest

from reins.supervisor import config

CHAT = 'upstream = "http://127.0.0.1:1"\nupstream_api = "chat"\n'


@pytest.fixture
def read(tmp_path):
    def read(*entries, saved=str.encode):
        (path := tmp_path / "models.toml").write_bytes(saved("".join(f"[[models]]\n{each}\n" for each in entries)))
        return config.read(path)

    return read


def test_a_file_with_a_byte_order_mark_and_crlf_gives_the_same_engines(read):
    entries = 'model = "a/b"\nquantize = "int8"\naliases = ["é"]', 'model = "c"\non_demand = true\nidle_unload = "10m"'
    first, second = read(*entries)
    assert [first, second] == read(*entries, saved=lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert "--quantize=int8" in first.arguments and first.assignment.aliases == ["é"]
    assert (second.assignment.on_demand, second.assignment.idle_seconds) == (True, 600)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        (['model = "a"\nquantise = "int8"'], "model 1: there is no key 'quantise'. Did you mean 'quantize'?"),
        (['model = "a"', 'model = "b"\naliases = ["a"]'], "model 2: the name 'a' is already taken, by model 1"),
        (['model = "a"', 'model = "b"\nserved_model_name = "a"'], "the name 'a' is already taken"),
        ([f'model = "a"\n{CHAT}upstream_key_env = "NO_SUCH_KEY"'], "variable NO_SUCH_KEY"),
        ([f'model = "a"\n{CHAT}on_demand = true'], "no meaning with `upstream`"),
        ([f'model = "a"\n{CHAT}dtype = "float32"'], "--dtype has no meaning"),
        (['model = "a"\nupstream = ["http://a", "http://b"]\nupstream_model = ["x"]'], "a value for each upstream"),
        ([f'model = "a"\n{CHAT}upstream_order = "last"'], "must be spread or first"),
        ([f'model = "a"\n{CHAT}extra_body = {{ stream = false }}'], "cannot have `stream`"),
        ([f'model = "a"\n{CHAT}extra_body = "store"'], "`extra_body` must be an object"),
        (['model = "a"\nextra_body = {}'], "--extra-body needs --upstream"),
        (['model = "a"\nupstream = "https://a/v1?api_key=b"'], "no password or key"),
        (['model = "a"\nidle_unload = 10'], "`idle_unload` must be a time"),
        (['model = "a"\non_demand = "false"'], "true or false"),
        (['model = "a"\naliases = "b"'], "must be a list"),
        (['model = "a"\nmax_sequences = 0'], "`max_sequences` must be a whole number"),
        (['model = "a"\ndtype = "int3"'], "`dtype` must be one of"),
        (['model = "a"\ngpu_memory_share = 1', 'model = "b"'], "leave too little"),
        (['quantize = "int8"'], "`model` is missing"),
        (["model = a"], "line 2"),
        (['model = "a"\n[[model]]'], "unknown key 'model'"),
        ([], "lists no models"),
    ],
)
def test_a_mistake_is_named(read, entries, cause):
    with pytest.raises(config.ConfigError) as raised:
        read(*entries)
    assert cause in str(raised.value)


def test_a_key_that_is_given_in_place_of_its_variable_is_not_repeated(read):
    with pytest.raises(config.ConfigError, match="not the key itself") as raised:
        read(f'model = "a"\n{CHAT}upstream_key_env = "sk-secret"')
    assert "sk-secret" not in str(raised.value)


def test_each_upstream_has_its_rank_and_its_extra_fields(read):
    urls = 'upstream = ["http://a", "http://b?api-version=1"]\nupstream_order = "first"'
    engines = read(f'model = "a"\n{urls}\nextra_body = [{{}}, {{ provider = {{ zdr = true }} }}]')
    found = [(each.options.upstream_rank, each.options.extra_body) for each in engines]
    assert found == [(0, {}), (1, {"provider": {"zdr": True}})]
    assert engines[1].arguments[-2:] == ["--upstream-rank=1", '--extra-body={"provider": {"zdr": true}}']


def test_the_models_on_a_gpu_divide_what_is_left_of_its_memory(read):
    extras = "gpu_memory_share = 0.2", "", 'device = "cuda"', 'device = "cuda:1"', 'device = "cpu"', CHAT
    engines = read(*(f'model = "m{number}"\n{extra}' for number, extra in enumerate(extras)))
    assert [each.flags["gpu_memory_share"] for each in engines] == [0.2, 0.4, 0.4, 1, None, None]


def test_a_path_is_found_beside_the_file(read, tmp_path):
    (tmp_path / "mine").mkdir()
    [engine] = read('model = "./mine"')
    assert (engine.options.model, engine.options.name) == (str(tmp_path / "mine"), "mine")
