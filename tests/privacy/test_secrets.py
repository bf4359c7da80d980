"""What counts as a secret, and what does not."""

import pytest

from recordkit._secrets import without_places, without_secrets

RANDOM = "0123456789abcdef0123456789abcdef01234567"


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ({"api_key": "pw", "max_tokens": 5}, {"api_key": "***", "max_tokens": 5}),
        (
            {"llm": {"apiKey": "pw", "HF_TOKEN": "pw"}},
            {"llm": {"apiKey": "***", "HF_TOKEN": "***"}},
        ),
        ({"db.password": 1234, "wandb_key": RANDOM}, {"db.password": "***", "wandb_key": "***"}),
        ({"auth": ("bob", "pw")}, {"auth": ("***", "***")}),
        ({"credentials": {"a": "pw", "retries": 3}}, {"credentials": {"a": "***", "retries": 3}}),
        ({"headers": [("X-Api-Key", "pw")]}, {"headers": [("X-Api-Key", "***")]}),
        (["a.py", "--token", "pw", "--lr", "1"], ["a.py", "--token", "***", "--lr", "1"]),
        ({"https://bob:pw@host": 1}, {"https://bob:***@host": 1}),
        ("https://bob:pw@host:80/a", "https://bob:***@host:80/a"),
        ("postgresql+psycopg://bob:p@/w@host/db", "postgresql+psycopg://bob:***@host/db"),
        ("redis://:pw@a,redis://:pw@b", "redis://:***@a,redis://:***@b"),
        ("https://pw@host/repo.git", "https://***@host/repo.git"),
        ("https://bob@corp.com:p'w@host/a", "https://bob@corp.com:***@host/a"),
        ("bob:pw@[::1]:5", "bob:***@[::1]:5"),
        ({"api_key": 123456789, "a": "password = pw"}, {"api_key": "***", "a": "password = ***"}),
        ("bob:pw@host:5000", "bob:***@host:5000"),
        ("https://host/?a=1&token=pw&sig=pw&key=pw", "https://host/?a=1&token=***&sig=***&key=***"),
        ("Env(api_key='p w', size=3)", "Env(api_key='***', size=3)"),
        ("Env(auth=('bob', 'pw'), size=3)", "Env(auth=(***), size=3)"),
        ("Env(token=Secret('pw'), size=3)", "Env(token=***, size=3)"),
        ('{"password": "p\\"w", "a": 1}', '{"password": "***", "a": 1}'),
        ("a.py --api-key pw --lr 1 db.password=12", "a.py --api-key *** --lr 1 db.password=***"),
        ("Env(api_key='cut sho", "Env(api_key='***"),
        ("Authorization: Basic cHc=", "Authorization: ***"),
        ("Server=a;Pwd=pw;Port=1", "Server=a;Pwd=***;Port=1"),
        ("llm:\n  api_key: pw\n  top_k: 5", "llm:\n  api_key: ***\n  top_k: 5"),
        ("|lr|0.1|\n|hf_token|pw|", "|lr|0.1|\n|hf_token|***|"),
        ("curl -H 'X-Api-Key: pw'", "curl -H 'X-Api-Key: ***'"),
        (f"401 for sk-{RANDOM}.", "401 for ***."),
    ],
)
def test_a_secret_is_hidden_and_the_rest_stays(given, written):
    assert without_secrets(given) == written
    assert without_secrets(written) == written


@pytest.mark.parametrize(
    "value",
    [
        {"max_tokens": 5, "eos_token": "</s>", "pad_token_id": 0, "tokenizer": "gpt2", "token": 7},
        {"reward_key": "reward", "key": "observation_of_camera_12", "keys": ["a", "b"]},
        {"api_key": None, "password": "", "use_auth_token": True, "secret_length": 4},
        {"commit": RANDOM, "author": "bob", "forward_pass": "fused", "id": "MiniGrid-DoorKey-v0"},
        {"secret_word": "apple", "pass": "yes", "entry_point": "my.secret:Env"},
        "I have guessed the secret: apple",
        '["http://host:80","bob@example.org"] http://host:80?to=bob@example.org',
        "Pass api_key= or token= to it.",
        ["--use-auth", "--lr", "1"],
        "https://host:8080/@bob ssh://git@host git@host:a/b bob@example.org",
        "gymnasium.envs.classic_control:CartPoleEnv image:1@sha256:00",
        "Env(max_tokens=5, api_key=None, key='a', token=3)",
    ],
)
def test_what_is_no_secret_stays(value):
    assert without_secrets(value) == value


@pytest.mark.parametrize(
    ("given", "shared"),
    [
        ("/home/bob/models/ant.xml", "***/ant.xml"),
        ("/home/bob", "***"),
        ("/Users/Bob Smith/My Runs/a.pt", "***/a.pt"),
        ("C:\\Users\\bob\\a.pt", "***/a.pt"),
        ("Env(path=PosixPath('/home/b b/a.xml'))", "Env(path=PosixPath('***/a.xml'))"),
        ("/usr/bin/python /home/bob/a.py --out=/data/b/c", "***/python ***/a.py --out=***/c"),
        ("sqlite:////home/bob/a.db file:///home/bob/b", "sqlite://***/a.db file://***/b"),
        ("/a/b/c:/d/e/f", "***/c:***/f"),
        ("node7.lab.org:12:Main Dec30_node7 node70", "***:12:Main Dec30_*** node70"),
        (
            {"hostname": "other", "/a/b/c": ["https://b:pw@a"]},
            {"hostname": "***", "***/c": ["https://b:***@a"]},
        ),
        ("next/reward 1 / 2 ./a https://example.org/a/b/c </s>", None),
    ],
)
def test_what_is_shared_names_no_place(given, shared):
    assert without_places(given, ["node7.lab.org"]) == (shared or given)
    assert without_places(shared) == shared
