"""``submit`` refuses the secrets that it can recognise, and lets ordinary jobs through."""

import json
from pathlib import Path

import pytest

import distcore

pytestmark = pytest.mark.usefixtures("queue")
TOKEN = "hf_" + "D" * 34
RANDOM = "0123456789abcdef" * 2 + "01234567"


def refusal(queue, *arguments, **keywords):
    """The one error that keeps the job from being sent."""
    with pytest.raises(distcore.ConfigError) as caught:
        distcore.submit("train.py", *arguments, to="folder", **keywords)
    (error,) = [finding for finding in caught.value.findings if finding.severity == "error"]
    assert error.code == "literal-secret"
    assert "--allow-secrets" in error.hint
    assert not any(secret in str(caught.value) for secret in ("hunter2", TOKEN, RANDOM))
    assert not (queue / "queue").exists()
    return error


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["--hf-token", "hunter2"], "--hf-token"),
        (["--hub_token=hunter2"], "--hub_token"),
        (["--token", "hunter2"], "--token"),
        (["--password", "/hunter2"], "--password"),
        (["+wandb.key=hunter2"], "+wandb.key"),
        (["logger.api_key=hunter2"], "logger.api_key"),
        (["--key", RANDOM], "--key"),
        (["--lr", "1", TOKEN], "argument 3"),
        (["--data", "postgres://me:hunter2@db/x"], "--data"),
        (["--kwargs", '{"api_key": "hunter2"}'], "--kwargs"),
        (["-c", "login --token hunter2 && train"], "-c"),
    ],
)
def test_a_secret_in_an_argument_is_refused(queue, arguments, name):
    assert refusal(queue, *arguments).key == name


@pytest.mark.parametrize("name", ["WANDB_API_KEY", "WANDB_KEY", "MY_SERVICE_TOKEN", "AWS_SECRET_ACCESS_KEY", "DB_PASS"])
def test_a_secret_in_env_is_refused(queue, name):
    assert refusal(queue, config={"env": {name: "hunter2"}}).key == f"env.{name}"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("secrets.py", f"TOKEN = '{TOKEN}'"),
        ("secrets.sh", "export WANDB_API_KEY=hunter2"),
        ("run.sh", "python train.py --hf-token hunter2"),
        ("log.py", f"wandb.login(key='{RANDOM}')"),
        ("setup_env.py", "os.environ['WANDB_API_KEY'] = 'hunter2'"),
        ("data.py", "connect('postgres://me:hunter2@db/x')"),
        ("paddle.yaml", "paddle: {fs_client: {uri: 'hdfs://n:9000', passwd: hunter2}}"),
        ("explore.ipynb", json.dumps({"source": ['connect(password="hunter2")']})),
    ],
)
def test_a_secret_in_a_file_of_the_snapshot_is_refused(queue, name, text):
    Path("train.py").touch()
    Path(name).write_text(f"\n{text}\n")
    assert refusal(queue, snapshot=True).key == f"{name}:2"
    with pytest.warns(distcore.DistcoreWarning, match="literal-secret"):
        distcore.submit("train.py", to="folder", snapshot=True, allow_secrets=True)


def test_a_large_notebook_with_a_token_is_left_out(queue):
    Path("train.py").touch()
    Path("explore.ipynb").write_text(json.dumps({"output": "x" * 70_000, "source": f"# my token:\n{TOKEN}"}))
    with pytest.warns(distcore.DistcoreWarning, match=r"left out of the snapshot: explore\.ipynb"):
        distcore.submit("train.py", to="folder", snapshot=True)
    assert not list((queue / "snapshots").rglob("*.ipynb"))


@pytest.mark.filterwarnings("error")
def test_an_ordinary_job_raises_no_alarm():
    arguments = [
        "--eos_token",
        "<|im_end|>",
        "--pad-token",
        "PAD",
        "--max-tokens",
        "512",
        "--tokenizer",
        "gpt2",
        "--use_auth_token",
        "True",
        "--sort-key",
        "length",
        "--text_key=content",
        "--num-pass",
        "2",
        "--private-key",
        "~/.ssh/id",
        "--use-auth-token",
        "--lr",
        "1",
        "--hf-token",
        "$HF_TOKEN",
        "token=${oc.env:HF_TOKEN}",
        "--revision",
        "0123456789abcdef0123456789abcdef01234567",
    ]
    env = {"TOKENIZERS_PARALLELISM": "false", "GOOGLE_APPLICATION_CREDENTIALS": "/keys/a.json", "HF_TOKEN_PATH": "/t"}
    files = {
        "train.py": "token = 'generation'\npassword = getpass()\nlogin(token=os.environ['HF_TOKEN'])\n"
        "API_KEY = 'OPENAI_API_KEY'\nclient(api_key='your-key-here')\nurl = f'db://{user}:{password}@host'",
        "data.py": "'''Open hdfs://username:pwd@node/data, with {\"HF_TOKEN\": \"hf_***\"}.'''",
        "run.sh": 'export HF_TOKEN="$(cat ~/.token)"\n# the secret ingredient\nexport WANDB_API_KEY=$KEY',
        "vocab.json": '{"password": 123456, "secret": 654321, "pad_token": "<|endoftext|>"}',
        "job.yaml": "hub_token: ${env:HF_TOKEN}\nkey: input_ids\n",
        "README.md": f"export HF_TOKEN=hf_{'x' * 34}",
    }
    for name, text in files.items():
        Path(name).write_text(text)
    assert distcore.submit("train.py", *arguments, to="folder", config={"env": env}, snapshot=True).id
