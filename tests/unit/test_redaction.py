"""Secrets are taken out of commands and scripts, and the rest stays readable."""

import shlex

import pytest

from harvester.formatting.redaction import COMMAND_LENGTH_MAX, redact, redact_command
from harvester_agent.doctor import checks

WITH_SECRETS = [
    "train --password hunter2 --epochs 3",
    "train --password 'two hunter2 words'",
    "train --token=hunter2",
    'train --api-key="two hunter2 words"',
    "train --apiKey hunter2",
    "train --db.password=hunter2",
    "train --client-secret -hunter2",
    "train auth_token=hunter2",
    "env API_KEY=hunter2 train",
    "env 'API_KEY=two hunter2' train",
    "env PGPASSWORD=hunter2 ANYTHING=hunter2 psql",
    "docker run -e lower=hunter2 image",
    "srun --export=ALL,X=hunter2 train",
    "git clone https://ada:hunter2@example.org/x.git",
    "git clone https://hunter2@example.org/x.git",
    "psql postgresql://ada:a/b@hunter2@example.org/x",
    "curl 'https://example.org/x?a=1&access_token=hunter2&b=2'",
    "curl -H 'Authorization: Bearer hunter2' example.org",
    "curl -H 'X-Api-Key: hunter2' example.org",
    "curl -u ada:hunter2 example.org",
    """curl -d '{"password": "two hunter2"}' example.org""",
    "curl https://hooks.slack.com/services/T0/B0/hunter2",
    "/usr/bin/mysql -u root -phunter2",
    "sshpass -p hunter2 ssh example.org",
    "harvester join hv1_hunter2hunter2hunter2",
    "remote-run --notify json://example.org/hunter2 true",
    """python -c 'connect(user="ada", password="two hunter2")'""",
    """python -c 'os.environ["API_KEY"] = "hunter2"'""",
    """python -c 'run(["train", "--password", "hunter2"])'""",
]
HARMLESS = [
    "python train.py --epochs 3 --max-tokens 100 --tokenizer bert lr=0.1",
    "python hf_download_the_whole_model.py --author ada --keywords a,b --passes 2",
    "curl 'https://example.org:8080/a?page=2'",
    "serve --use-auth --port 80 --no-auth site",
    "sh -c 'mkdir -p out && sort -u data > out/sorted'",
]


@pytest.mark.parametrize("command", WITH_SECRETS)
def test_a_secret_is_hidden_in_words_and_in_a_shells_text(command):
    in_a_script = ["sh", "-c", f"cd data; {command} && echo done"]
    for words in (shlex.split(command), in_a_script, ["bash", "-lc", shlex.join(in_a_script)]):
        shown = shlex.join(redact_command(words))
        assert "hunter2" not in shown
        assert "REDACTED" in shown and command.split()[0] in shown


@pytest.mark.parametrize("command", HARMLESS)
def test_a_command_without_secrets_is_unchanged(command):
    assert redact_command(shlex.split(command)) == shlex.split(command)
    assert redact(command) == command


def test_what_follows_a_secret_in_a_script_stays():
    script = "API_KEY=abc python train.py --token 'a b' --lr 3; export x=1 && echo done"
    assert redact_command(["sh", "-c", script])[2] == (
        "API_KEY=REDACTED python train.py --token REDACTED --lr 3; export x=REDACTED && echo done"
    )


def test_a_known_secret_is_hidden_wherever_it_stands():
    assert redact_command(["login", "x/hunter2", "1"], ["hunter2", "1"]) == ["login", "x/REDACTED", "1"]


def test_a_long_command_is_not_cut_inside_a_secret():
    script = f"echo {'x' * (COMMAND_LENGTH_MAX - 36)} https://ada:hunter2hunter2hunter2@example.org"
    shown = redact_command(["sh", "-c", script, "more"])
    assert len(shown) == 3 and shown[2].endswith("x...")


def test_a_checkup_hides_the_login_of_a_package_source():
    findings = checks.sources({"conda": "failed to fetch https://lab:hunter2@mirror.example/"})
    assert "https://REDACTED@mirror.example/" in findings[-1].detail
